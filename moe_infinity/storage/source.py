"""Where the cache gets its bytes: here, the checkpoint itself; in store.py, the packed store."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from torch import Tensor

from moe_infinity.checkpoint.matrices import DiskMatrix
from moe_infinity.checkpoint.tensors import Span
from moe_infinity.errors import StorageError
from moe_infinity.kernels.encode import encoded_size
from moe_infinity.kernels.encodings import Encoding
from moe_infinity.kernels.matrix import BufferMatrix, MatrixFormat
from moe_infinity.memory.arena import Arena
from moe_infinity.memory.units import round_up
from moe_infinity.storage.reader import ALIGNMENT, FileReader


@dataclass(frozen=True, slots=True)
class LoadUnit:
    """Matrices that are loaded together: an expert, or a piece of a linear layer."""

    name: str
    matrices: tuple[DiskMatrix, ...]
    stored_as: Encoding = Encoding.PACKED  # what a store would make of them
    columns: range | None = None  # only these, of one plain matrix

    @property
    def shapes(self) -> list[MatrixFormat]:
        """The matrices as they are once read."""
        whole = [stored.matrix for stored in self.matrices]
        return whole if self.columns is None else [replace(whole[0], cols=len(self.columns))]

    @property
    def size(self) -> int:
        return sum(sum(matrix.part_sizes()) for matrix in self.shapes)

    @property
    def stored_size(self) -> int:
        """About what it takes in a store."""
        return sum(encoded_size(m, self.stored_as) or sum(m.part_sizes()) for m in self.shapes)


@dataclass(frozen=True, slots=True)
class Layout:
    """What a unit's buffer holds once it is read."""

    size: int  # a multiple of ALIGNMENT
    placed: tuple[BufferMatrix, ...]


class Source(Protocol):
    def layout(self, unit: LoadUnit) -> Layout: ...

    def read(self, unit: LoadUnit, buffer: Tensor) -> None:
        """Fill an aligned uint8 buffer as `layout` says, or raise StorageError. Thread-safe."""


def _blocks(span: Span) -> tuple[int, int]:
    """The offset and size of the aligned blocks that cover a span."""
    begin = span.offset - span.offset % ALIGNMENT
    return begin, round_up(span.offset + span.size, ALIGNMENT) - begin


def layout_in_place(unit: LoadUnit) -> Layout:
    if unit.columns is not None:
        return Layout(
            round_up(unit.size, ALIGNMENT), (BufferMatrix(unit.shapes[0], (0,), (unit.size,)),)
        )
    at, placed = 0, []
    for stored in unit.matrices:
        offsets = []
        for span in stored.parts:
            offsets.append(at + span.offset % ALIGNMENT)
            at += _blocks(span)[1]
        placed.append(
            BufferMatrix(stored.matrix, tuple(offsets), tuple(p.size for p in stored.parts))
        )
    return Layout(at, tuple(placed))


class CheckpointSource:
    """Reads weights where they lie, and notices a file that changes underneath it."""

    def __init__(self, files: Iterable[Path]) -> None:
        paths = list(files)
        self.reader = FileReader(paths)
        self._stamps = {path: self.reader.stamp(path) for path in paths}

    def layout(self, unit: LoadUnit) -> Layout:
        return layout_in_place(unit)

    def read(self, unit: LoadUnit, buffer: Tensor) -> None:
        if unit.columns is not None:
            self._read_columns(replace(unit, columns=None), unit.columns, buffer[: unit.size])
            return
        view, at = buffer.numpy().data, 0
        spans = [span for stored in unit.matrices for span in stored.parts]
        for span in spans:
            begin, size = _blocks(span)
            self.reader.read(
                span.path, begin, view[at : at + size], span.offset + span.size - begin
            )
            at += size
        for path in {span.path for span in spans}:
            self._check_unchanged(path)
        if any(stored.shuffle for stored in unit.matrices):
            for stored, placed in zip(unit.matrices, layout_in_place(unit).placed, strict=True):
                stored.put_in_order(placed.parts(buffer)[0])

    def _read_columns(self, whole: LoadUnit, columns: range, buffer: Tensor) -> None:
        layout = layout_in_place(whole)
        scratch, (placed,) = Arena(layout.size).bytes, layout.placed
        self.read(whole, scratch)
        values = placed.parts(scratch)[0].view(placed.matrix.rows, placed.matrix.cols, -1)
        buffer.copy_(values[:, columns.start : columns.stop].flatten())

    def read_rows(self, table: Span, rows: Sequence[int], buffer: Tensor) -> None:
        """Some rows of a table, into a uint8 [rows, bytes per row]."""
        for row in rows[1:]:  # so that the disk has them all to do at once
            self.reader.announce(table.path, table.offset + row * buffer.shape[1], buffer.shape[1])
        for row, into in zip(rows, buffer.numpy(), strict=True):
            self.reader.read_small(table.path, table.offset + row * len(into), into.data)
        self._check_unchanged(table.path)

    def _check_unchanged(self, path: Path) -> None:
        if self.reader.stamp(path) != self._stamps[path]:
            raise StorageError(f"{path} was modified after the model was loaded; load it again")

    def close(self) -> None:
        self.reader.close()
