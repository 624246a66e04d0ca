"""Launch the kernels. Nothing here waits for the device, or uploads anything a second time."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_infinity.kernels.device import attention, products, routing, scan
from moe_infinity.kernels.device.interface import (
    MOST_SPLITS,
    DeviceKernels,
    KVPages,
    PageTables,
    ScanTables,
    splits_for,
)
from moe_infinity.kernels.device.tables import RUN, Launch, MatrixTable, Variant
from moe_infinity.kernels.encodings import Encoding
from moe_infinity.kernels.matrix import ceil_div
from moe_infinity.kernels.native import floats, is_narrowing, rows_of
from moe_infinity.model import ops

_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Tile(NamedTuple):
    """Of a matrix product."""

    tokens: int
    outputs: int
    depth: int  # inputs at a time
    warps: int
    stages: int = 2

    @property
    def options(self) -> dict[str, int]:
        """Without `maxnreg`, ptxas may spill a little so that more programs run at once."""
        options = {"num_warps": self.warps, "num_stages": self.stages}
        return options | {"maxnreg": 255} if self.tokens > 1 else options


def _tile(launch: Launch, tokens: int, inputs: int) -> Tile:
    """Tuned on an H200, among those that spill on no architecture."""
    variant = launch.variant
    is_plain = variant.alignment == 16 and not (variant.is_ragged or variant.transposed)
    is_packed = variant.encoding == Encoding.PACKED  # whose decoding takes the most registers
    if tokens == 1 and variant.transposed:
        return Tile(1, 32, 64, 4, 1)
    if tokens == 1:
        return Tile(1, 1, 1024, 2, 1) if inputs >= 4096 else Tile(1, 4, 256, 1, 1)
    if not is_narrowing():
        return Tile(tokens, 64, 16, 4)
    if not is_plain:
        return Tile(tokens, 32, 64, 4) if tokens <= 32 else Tile(tokens, 64, 32, 8)
    if tokens <= 32:
        return Tile(tokens, 16, 128 if is_packed else 256, 4)
    stages = 1 if variant.encoding == Encoding.BF16 else 2
    return Tile(tokens, 32 if is_packed else 64, 64, 4, stages)


class TritonKernels(DeviceKernels):
    name = "Triton-language kernels"

    def __init__(self, architecture: int = 86) -> None:
        super().__init__()
        self._is_hopper = architecture == 90  # whose tensor cores read shared memory

    def _launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **named: Any) -> None:
        kernel[grid](*args, **named)

    def _multiply(
        self,
        x: Tensor,
        y: Tensor,
        table: MatrixTable,
        base: Tensor,
        jobs: Tensor | None,
        tokens: int,
    ) -> None:
        each = 0 if jobs is not None else len(y) // len(table.units)
        count = len(table.units) * ceil_div(each, tokens) if jobs is None else len(jobs)
        for launch in table.launches:
            tile, entries = _tile(launch, tokens, table.inputs), launch.entries
            grid = ceil_div(launch.widest, tile.outputs), count, entries.shape[1]
            given = x, y, base, launch.grid, entries, entries if jobs is None else jobs, each
            variant = Variant(*map(tl.constexpr, launch.variant))
            shape = table.inputs, table.outputs, variant
            if tokens == 1:
                rows, cols = (tile.depth, tile.outputs) if launch.variant.transposed else tile[1:3]
                rest = len(y) // len(x), *shape, rows, cols // RUN
                self._launch(products.multiply_vector, grid, *given, *rest, **tile.options)
            else:
                self._launch(products.multiply, grid, *given, *shape, *tile[:3], **tile.options)

    def rotate(
        self, x: Tensor, norm: tuple[Tensor, float] | None, rope: ops.Rope, cos: Tensor, sin: Tensor
    ) -> Tensor:
        x, (tokens, heads, size), pairs = rows_of(x), x.shape, cos.shape[-1]
        y, (weight, eps), at_once = x.new_empty(x.shape), norm or (None, 0.0), 4
        shape = size, (size - 2 * pairs) * rope.trailing, pairs, rope.pairing.value, at_once
        given = x, y, weight, cos, sin, *x.stride()[:2], heads, eps
        self._launch(attention.rotate, (tokens, ceil_div(heads, at_once)), *given, *shape)
        return y

    def store(self, keys: Tensor, values: Tensor, kv: KVPages, seen: PageTables) -> None:
        keys, values = rows_of(keys), rows_of(values)
        self._launch(
            attention.store,
            (keys.shape[1], kv.heads),
            *(keys, values, keys.stride()[:2], values.stride()[:2]),
            *(seen.pages, seen.tables, seen.ends, kv.key_field, kv.value_field),
            *(kv.key_size, kv.value_size, _TYPES[kv.dtype]),
            num_warps=1,
        )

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
        queries, (tokens, heads, _) = floats(queries), queries.shape
        out, sequences = queries.new_empty(tokens, heads, kv.result_size), len(seen.bounds) - 1
        math, group = kv.dtype if is_narrowing() else torch.float32, heads // kv.heads
        width = triton.next_power_of_2(max(kv.key_size, kv.value_size))
        marks = None if chosen is None else chosen.view(torch.uint8).expand(kv.heads, -1, -1)
        strides = (0, 0) if marks is None else marks.stride()[:2]

        def launch(out: Tensor, logs: Tensor, own: range, most_tokens: int, splits: int) -> None:
            tile = _attention_tile(width, math, most_tokens, self._is_hopper)
            self._launch(
                attention.attend,
                (ceil_div(most_tokens * group, tile.tokens) * splits, len(own), kv.heads),
                *(queries, out, logs, None if sinks is None else floats(sinks), marks),
                *(seen.pages, seen.tables, seen.bounds, seen.starts, seen.ends),
                *(kv.key_field, kv.value_field, *strides, own.start, splits, float(scale)),
                float(softcap) if softcap else None,
                *(group, kv.key_size, kv.value_size, kv.is_latent, _TYPES[kv.dtype], _TYPES[math]),
                *(tile.tokens, tile.depth),
                **tile.options,
            )

        if singles := seen.singles:
            splits = splits_for(singles * kv.heads)
            parts = out.new_empty(singles * heads, splits, kv.result_size)
            logs, step = out.new_empty(singles * heads, splits), 32
            launch(parts, logs, range(singles), 1, splits)
            grid, shape = (len(parts), ceil_div(kv.result_size, step)), (MOST_SPLITS, step)
            self._launch(
                attention.join_splits, grid, parts, logs, out, splits, kv.result_size, *shape
            )
        if singles < sequences:
            launch(out, out, range(singles, sequences), seen.most_tokens, 1)
        return out

    def convolve(
        self, x: Tensor, weights: Tensor, bias: Tensor, field: int, states: ScanTables
    ) -> Tensor:
        y, (taps, channels), step = x.new_empty(x.shape), weights.shape, 32
        given = floats(x), weights, bias, y, *states[:4], field, channels
        grid = len(states.slots), ceil_div(channels, step)
        self._launch(scan.convolve, grid, *given, taps, 16, step)
        return y

    def scan(
        self, op: ops.Scan, x: Tensor, decays: Tensor, gains: Tensor, field: int, states: ScanTables
    ) -> Tensor:
        y, step = x.new_empty(len(x), op.heads, op.value_width), 8
        given = *map(floats, (x, decays, gains)), y, *states[:4], field
        shape = op.groups, op.key_width, op.value_width, decays.shape[2]
        grid = len(states.slots), op.heads, ceil_div(op.value_width, step)
        is_delta = op.rule is not ops.Rule.MAMBA_2
        self._launch(scan.scan, grid, *given, *shape, is_delta, step, num_warps=1)
        return y

    def choose(
        self, router: ops.Router, logits: Tensor, correction: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        weights = logits.new_empty(len(logits), router.top_k)
        routes = torch.empty_like(weights, dtype=torch.int64)
        given = floats(logits), correction, routes, weights, float(router.scale)
        is_softmax = router.scoring is ops.Function.SOFTMAX
        kind = router.experts, router.top_k, is_softmax, router.normalise
        self._launch(routing.choose, (len(logits),), *given, *kind, num_warps=1)
        return routes, weights

    def mix(
        self, results: Tensor, weights: Tensor | None, done: Tensor, rest: Tensor | None
    ) -> Tensor:
        (tokens, top_k, hidden), step = results.shape, 512
        weights = None if weights is None else rows_of(weights)
        out = results.new_empty(tokens, hidden)
        given = floats(results), weights, done, rest, out
        strides = 0 if weights is None else weights.stride(0), done.stride(0)
        grid = tokens, ceil_div(hidden, step)
        self._launch(routing.mix, grid, *given, *strides, hidden, top_k, step)
        return out

    def move(self, source: Tensor, target: Tensor) -> None:
        source, target = (x.view(torch.int32) for x in (source.contiguous(), target))
        size, step = source.numel(), 512
        self._launch(routing.move, (ceil_div(size, step),), source, target, size, step)


def _attention_tile(width: int, math: torch.dtype, tokens: int, is_hopper: bool) -> Tile:
    """Its tokens are rows of queries, and its depth is positions."""
    if math is torch.float32:
        return Tile(16, width, 16, 4 if width <= 128 else 8, 1)
    if width > 256:
        return Tile(16, width, 16, 8, 1)
    if tokens == 1:
        return Tile(16, width, 32, 4 if width <= 128 else 8)
    if width > 128:
        return Tile(32, width, 16, 8)
    return Tile(64, width, 64, 4) if is_hopper else Tile(128, width, 16, 8)
