"""What a GPU's kernels offer. This can be imported without their compiler."""

import abc
from typing import NamedTuple

import torch
from torch import Tensor

from moe_infinity.kernels.device.tables import MatrixTable, View
from moe_infinity.kernels.heads import head_matrices
from moe_infinity.kernels.matrix import BufferMatrix, WeightBuffer, ceil_div
from moe_infinity.kernels.native import is_narrowing, require
from moe_infinity.kernels.reference import Kernels
from moe_infinity.model import ops

LINE = 64  # bytes: a cache line, at which a page's fields begin, and the unit of addresses
MOST_SPLITS = 64
_MOST_EXACT_VECTORS = 32  # tokens; the trials at load have fewer, and so compile less
_BUSY = 256  # programs, which a large GPU needs to keep its multiprocessors busy


class KVPages(NamedTuple):
    """Where one layer's keys and values lie in a page, each as [heads, page size, D]."""

    key_field: int  # in lines
    value_field: int
    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    is_latent: bool = False  # a key is both fields side by side, and a value is the first

    @property
    def result_size(self) -> int:
        return self.key_size if self.is_latent else self.value_size


class PageTables(NamedTuple):
    """What the T tokens of S sequences see of one pool. Positions count from a table's start."""

    pages: Tensor  # int64: every table, as addresses
    tables: Tensor  # int64 [T]: where its sequence's table begins in `pages`
    bounds: Tensor  # int64 [S + 1]: where each sequence's tokens begin
    starts: Tensor  # int64 [T]: the first position that a token sees
    ends: Tensor  # int64 [T]: one past its own
    singles: int  # first sequences, which have one token
    most_tokens: int  # of a sequence


class ScanTables(NamedTuple):
    """Where the recurrent states of S sequences are, as addresses."""

    bounds: Tensor  # int64 [S + 1]: where each one's tokens begin
    slots: Tensor  # int64 [S]
    begins: Tensor  # int64 [S]: its first token's position; at 0 it has no state yet
    snapshots: Tensor  # int64 [T]: a slot that also gets the state after this token, or 0
    in_prompt: Tensor  # int64 [T]: whether it is its sequence's first, or one of several


def tokens_at_once(tokens: int) -> int:
    """In a job, if a matrix has about so many. Only tensor cores make sharing the decoded weights
    pay for a few."""
    if not is_narrowing():
        return 1 if tokens <= _MOST_EXACT_VECTORS else 32
    return 1 if tokens <= 2 else 32 if tokens <= 64 else 128


def splits_for(heads: int) -> int:
    """The parts that each context is cut into, where so many KV heads attend for one token each."""
    return min(MOST_SPLITS, 1 + ceil_div(_BUSY, heads))


class DeviceKernels(Kernels, abc.ABC):
    """While narrowing is allowed, products of several tokens round both sides to bfloat16, and
    attention rounds to the type of its pages. Everything else is float32."""

    def __init__(self) -> None:
        self._tables: dict[tuple[tuple[BufferMatrix, ...], int], MatrixTable] = {}
        self._heads: dict[WeightBuffer, tuple[MatrixTable, MatrixTable] | None] = {}

    def linear(self, x: Tensor, weights: WeightBuffer, bias: Tensor | None = None) -> Tensor:
        key = weights.placed, weights.buffer.data_ptr() % 16
        if (table := self._tables.get(key)) is None:
            views = [View(placed) for placed in weights.placed]
            table = self._tables[key] = MatrixTable([views], x.device, key[1])
        y = self.multiply(x.reshape(-1, x.shape[-1]), table, weights.buffer)
        y = y.view(*x.shape[:-1], table.outputs)
        return y if bias is None else y.add_(bias)

    def latent_heads(
        self, weights: WeightBuffer, heads: int, key_size: int
    ) -> tuple[MatrixTable, MatrixTable] | None:
        """From the layer that expands a latent: each head's matrix that absorbs a query, and the
        one that makes a value. None if they cannot be told apart where they lie."""
        if weights not in self._heads:
            self._heads[weights] = None
            if found := head_matrices(weights, heads, key_size):
                where = weights.buffer.device, weights.buffer.data_ptr()
                keys, values = (
                    MatrixTable([[View(*head, flip)] for head in each], *where)
                    for each, flip in zip(found, (True, False), strict=True)
                )
                self._heads[weights] = keys, values
        return self._heads[weights]

    def narrowed(self, x: Tensor, tokens: int) -> Tensor:
        """As jobs of so many tokens take it."""
        return x.to(torch.bfloat16 if tokens > 1 and is_narrowing() else torch.float32)

    def multiply(
        self,
        x: Tensor,
        table: MatrixTable,
        base: Tensor,
        jobs: Tensor | None = None,
        tokens: int = 0,
        repeats: int = 1,
    ) -> Tensor:
        """[T, inputs] -> [T * repeats, outputs], by matrices in the bytes of `base`.

        `jobs` is an int64 [any, a Job], each of up to so many `tokens`, and rows that none names
        are left unwritten. With one token for each, a row of x may stand for several. Without
        jobs, each unit takes an equal share of the rows."""
        require(x.shape[1] == table.inputs, "as many inputs as the matrix has")
        tokens = tokens or tokens_at_once(len(x) // len(table.units))
        x = self.narrowed(x, tokens).contiguous()
        y = x.new_empty(len(x) * repeats, table.outputs, dtype=torch.float32)
        if len(y):
            self._multiply(x, y, table, base, jobs, tokens)
        return y

    @abc.abstractmethod
    def _multiply(
        self,
        x: Tensor,
        y: Tensor,
        table: MatrixTable,
        base: Tensor,
        jobs: Tensor | None,
        tokens: int,
    ) -> None: ...

    @abc.abstractmethod
    def rotate(
        self, x: Tensor, norm: tuple[Tensor, float] | None, rope: ops.Rope, cos: Tensor, sin: Tensor
    ) -> Tensor:
        """RoPE on [T, heads, D], after any RMSNorm of each head: a weight and an epsilon."""

    @abc.abstractmethod
    def store(self, keys: Tensor, values: Tensor, kv: KVPages, seen: PageTables) -> None:
        """Write a step's [heads, T, D] to its pages."""

    @abc.abstractmethod
    def attend(
        self,
        queries: Tensor,
        kv: KVPages,
        seen: PageTables,
        scale: float,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """[T, heads, D] -> [T, heads, D]. A token sees only the positions that are `chosen`, a bool
        [T, positions], or one such for each KV head."""

    @abc.abstractmethod
    def convolve(
        self, x: Tensor, weights: Tensor, bias: Tensor, field: int, states: ScanTables
    ) -> Tensor:
        """[T, channels] by [taps, channels], and then SiLU. It updates the `field` of each slot."""

    @abc.abstractmethod
    def scan(
        self, op: ops.Scan, x: Tensor, decays: Tensor, gains: Tensor, field: int, states: ScanTables
    ) -> Tensor:
        """[T, heads, value_width], from the convolution's result. `decays` is [T, heads, 1 or
        key_width], and `gains` has each head's beta, or its step in Mamba."""

    @abc.abstractmethod
    def choose(
        self, router: ops.Router, logits: Tensor, correction: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """As `router.choose`, by a softmax or a sigmoid, among all experts."""

    @abc.abstractmethod
    def mix(
        self, results: Tensor, weights: Tensor | None, done: Tensor, rest: Tensor | None
    ) -> Tensor:
        """[T, K, H] -> [T, H]: the weighted sum of the results whose `done`, [T * K], is not zero,
        plus the `rest`. That may be in pinned memory."""

    @abc.abstractmethod
    def move(self, source: Tensor, target: Tensor) -> None:
        """A small copy to or from pinned memory, in the order of the kernels."""
