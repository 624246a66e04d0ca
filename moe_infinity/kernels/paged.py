"""The binding to the C core's attention over paged KV memory."""

import ctypes
import struct
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from moe_infinity.kernels.matrix import FLOAT_ENCODINGS, WeightBuffer
from moe_infinity.kernels.native import allocated, core, floats, require


class Pages:
    """One layer's keys or values, [pages, heads, page size, D], as the C core sees them."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        _, self.heads, _, self.width = tensor.shape
        require(tensor[0, 0].is_contiguous(), "each head's page in one piece")

    @cached_property
    def described(self) -> bytes:
        x = self.tensor
        strides = [stride * x.element_size() for stride in x.stride()[:2]]
        return struct.pack("7q", x.data_ptr(), FLOAT_ENCODINGS[x.dtype], *x.shape[1:], *strides)


@dataclass(frozen=True)
class Decoding:
    """S sequences that each add one token."""

    tables: Tensor  # int64 [S, pages]: each one's pages, in order
    lengths: Tensor  # int64 [S], with the new token

    @cached_property
    def arguments(self) -> tuple[int, int, int, int]:
        sequences, width = self.tables.shape
        return self.tables.data_ptr(), width, self.lengths.data_ptr(), sequences


Place = tuple[Pages, Pages, Decoding, int]  # keys, values, their sequences, and a window or 0


def _heads(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 and x.stride(3) == 1 else floats(x)


def store(pages: Pages, x: Tensor, slots: Tensor) -> None:
    """Write x[1, heads, T, D] to the int64 `slots`, each a page times its size plus a position."""
    x, tokens = _heads(x), slots.numel()
    require(x.shape == (1, pages.heads, tokens, pages.width), "one slot per token")
    core().moe_store(pages.described, x.data_ptr(), *x.stride()[1:3], slots.data_ptr(), tokens)


def attend(
    query: Tensor,  # [1, heads, T, D]; its first S tokens are used
    keys: Pages,
    values: Pages,
    decoding: Decoding,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,  # [heads]
) -> Tensor:
    """Attention for S sequences that each add one token: [1, S, heads, D]."""
    query, sequences = _heads(query), len(decoding.lengths)
    _, heads, tokens, width = query.shape
    require(width == keys.width and tokens >= sequences, "a query per sequence, as wide as a key")
    require(keys.heads == values.heads and heads % keys.heads == 0, "whole groups of heads")
    if sinks is not None:
        sinks = floats(sinks)
        require(sinks.numel() == heads, "one sink per head")
    out = query.new_empty(1, sequences, heads, values.width)
    status = core().moe_attend(
        keys.described, values.described, query.data_ptr(), heads, *query.stride()[1:3],
        *decoding.arguments, window, scale,
        None if sinks is None else sinks.data_ptr(), out.data_ptr(), torch.get_num_threads(),
    )  # fmt: skip
    allocated(status)
    return out


@dataclass(frozen=True)
class AttentionBlock:
    """The first half of a Llama-style layer, as one call. Its tensors are contiguous float32."""

    qkv: WeightBuffer
    output: WeightBuffer
    input_norm: Tensor
    output_norm: Tensor
    qkv_bias: Tensor | None
    output_bias: Tensor | None
    q_norm: Tensor | None  # of each head
    k_norm: Tensor | None
    heads: int
    eps: float
    scale: float
    residual_scale: float
    input_scale: float  # of x in the sum: 1, or 0 on all ranks but one

    @cached_property
    def _described(self) -> bytes:
        norms = self.input_norm, self.output_norm
        vectors = *norms, self.qkv_bias, self.output_bias, self.q_norm, self.k_norm
        return struct.pack(
            "12q4f",
            *(ctypes.cast(w.described, ctypes.c_void_p).value for w in (self.qkv, self.output)),  # type: ignore[arg-type]
            *(0 if vector is None else vector.data_ptr() for vector in vectors),
            len(self.qkv.placed), len(self.output.placed), self.qkv.inputs, self.heads,
            self.eps, self.scale, self.residual_scale, self.input_scale,
        )  # fmt: skip

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, keys: Pages, values: Pages, decoding: Decoding,
        window: int,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """For x of [S, H] in any shape: x plus its attention, and that sum's norm."""
        sequences, width = decoding.arguments[3], keys.width
        if cos.numel() != sequences * width:  # all rows are at one position
            cos, sin = cos.expand(sequences, 1, width), sin.expand(sequences, 1, width)
        x, cos, sin = floats(x), floats(cos), floats(sin)
        require(x.numel() == sequences * self.qkv.inputs, "one token for each sequence")
        require((self.heads + 2 * keys.heads) * width == self.qkv.outputs, "pages of its own")
        total, normed = torch.empty_like(x), torch.empty_like(x)
        status = core().moe_attention_block(
            self._described, x.data_ptr(), cos.data_ptr(), sin.data_ptr(), keys.described,
            values.described, *decoding.arguments, window, total.data_ptr(), normed.data_ptr(),
            torch.get_num_threads(),
        )  # fmt: skip
        allocated(status)
        return total, normed
