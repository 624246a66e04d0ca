"""Encode a unit as a store's record. The same input always gives the same bytes, which repair
relies on."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from moe_infinity.kernels.encode import encode
from moe_infinity.kernels.matrix import BufferMatrix, MatrixFormat
from moe_infinity.memory.arena import Arena
from moe_infinity.memory.units import round_up
from moe_infinity.storage.reader import ALIGNMENT
from moe_infinity.storage.source import CheckpointSource, Layout, LoadUnit, layout_in_place

_PART_ALIGNMENT = 64  # a cache line


def encoding_bytes(units: Sequence[LoadUnit]) -> int:
    """The most memory that encoding takes beside its target: one matrix, before and after."""
    return 2 * max(sum(matrix.part_sizes()) for unit in units for matrix in unit.shapes)


def most_record_bytes(unit: LoadUnit) -> int:
    parts = sum(len(matrix.parts) + 1 for matrix in unit.matrices)
    return round_up(max(unit.size, unit.stored_size) + parts * _PART_ALIGNMENT, ALIGNMENT)


def encode_into(target: Tensor, unit: LoadUnit, origin: CheckpointSource) -> Layout:
    """Raises ValueError if the record does not fit."""
    at, placed = 0, []
    for matrix, parts in _encoded(unit, origin):
        sizes = tuple(map(len, parts))
        spans = (round_up(size, _PART_ALIGNMENT) for size in sizes)
        *offsets, end = itertools.accumulate(spans, initial=at)
        if end > len(target):
            raise ValueError("the record has grown")
        target[at:end] = 0
        for offset, part in zip(offsets, parts, strict=True):
            target[offset : offset + len(part)] = part
        placed.append(BufferMatrix(matrix, tuple(offsets), sizes))
        at, parts[:] = end, []
    target[at : round_up(at, ALIGNMENT)] = 0
    return Layout(round_up(at, ALIGNMENT), tuple(placed))


def _encoded(
    unit: LoadUnit, origin: CheckpointSource
) -> Iterator[tuple[MatrixFormat, list[Tensor]]]:
    pieces = [replace(unit, matrices=(matrix,)) for matrix in unit.matrices]
    buffer = Arena(max(layout_in_place(piece).size for piece in pieces)).bytes
    for piece in pieces:
        origin.read(piece, buffer)
        (source,) = layout_in_place(piece).placed
        yield encode(source.matrix, source.parts(buffer), unit.stored_as)
