"""Latent attention's matrices for each head, cut from the rows of one layer."""

import bisect
from collections.abc import Sequence
from typing import Any

from moe_infinity.kernels.abi import Structs, ffi
from moe_infinity.kernels.matrix import BufferMatrix, WeightBuffer
from moe_infinity.kernels.native import core, require

_CHUNK, _FAR = 128, 1 << 20  # tokens


Part = tuple[BufferMatrix, range | None]  # a matrix, and some of its rows if not all


def _find(weights: WeightBuffer, outputs: range) -> Part | None:
    at = bisect.bisect(weights.firsts, outputs.start) - 1
    placed, first = weights.placed[at], weights.firsts[at]
    rows = range(outputs.start - first, outputs.stop - first)
    if rows == range(placed.matrix.outputs):
        return placed, None
    return (placed, rows) if not placed.matrix.transposed and placed.can_cut(rows) else None


def head_matrices(
    weights: WeightBuffer, heads: int, key_size: int
) -> tuple[list[Part], list[Part]] | None:
    """Each head's keys, and each one's values, if all are matrices by themselves."""
    each = weights.outputs // heads
    starts = range(0, weights.outputs, each)
    keys, values = (
        [found for at in starts if (found := _find(weights, range(at + a, at + b)))]
        for a, b in ((0, key_size), (key_size, each))
    )
    return (keys, values) if len(keys) == len(values) == heads else None


def can_cut(weights: WeightBuffer, heads: int, key_size: int) -> bool:
    return head_matrices(weights, heads, key_size) is not None


class LatentHeads:
    """`key_size` is without the rotary part. `can_cut` must allow it."""

    def __init__(self, weights: WeightBuffer, heads: int, key_size: int) -> None:
        found = head_matrices(weights, heads, key_size)
        require(found is not None, "rows that are a matrix by themselves")
        self._weights, self._structs = weights, Structs()
        self.heads, self.key_size = heads, key_size
        self.rank, self.value_size = weights.inputs, weights.outputs // heads - key_size
        keys, values = found or ([], [])
        # Of the C core's `latent_heads`.
        self.fields = {
            "heads": heads,
            "keys": self._matrices(keys),
            "absorb": self._matrices(keys, flip=True),
            "values": self._matrices(values),
        }

    def scratch_bytes(self, rotary_size: int) -> tuple[int, int]:
        """That attention takes: a base, and bytes for each position of a prefill."""
        described = ffi.new("latent_heads *", self.fields | {"rotary_size": rotary_size})
        base, far = (core().moe_plan_latent(described, (_CHUNK, 1, n, n)) for n in (0, _FAR))
        return base, far // _FAR

    def _matrices(self, parts: Sequence[Part], flip: bool = False) -> Any:
        start = self._weights.buffer.data_ptr()
        return self._structs.new("matrix[]", [x.describe(start, rows, flip) for x, rows in parts])
