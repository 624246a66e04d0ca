"""Where the cache gets its bytes: here, the checkpoint itself; in store.py, the packed store."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from moe_infinity.checkpoint.matrices import StoredMatrix
from moe_infinity.checkpoint.tensors import Span
from moe_infinity.errors import StorageError
from moe_infinity.kernels.encode import encoded_size
from moe_infinity.kernels.matrix import Encoding, Placed
from moe_infinity.offload.reader import ALIGNMENT, FileReader
from moe_infinity.offload.memory import round_up


@dataclass(frozen=True, slots=True)
class Item:
    """Matrices that are loaded together: an expert, or a piece of a linear layer."""

    name: str
    matrices: tuple[StoredMatrix, ...]
    stored_as: Encoding = Encoding.PACKED  # what a store would make of them

    @property
    def size(self) -> int:
        return sum(matrix.size for matrix in self.matrices)

    @property
    def stored_size(self) -> int:
        """About what it takes in a store."""
        return sum(encoded_size(s.matrix, self.stored_as) or s.size for s in self.matrices)


@dataclass(frozen=True, slots=True)
class Layout:
    """What an item's buffer holds once it is read."""

    size: int  # a multiple of ALIGNMENT
    placed: tuple[Placed, ...]


class Source(Protocol):
    def layout(self, item: Item) -> Layout: ...

    def read(self, item: Item, buffer: Tensor) -> None:
        """Fill an aligned uint8 buffer as `layout` says, or raise StorageError. Thread-safe."""


def _blocks(span: Span) -> tuple[int, int]:
    """The offset and size of the aligned blocks that cover a span."""
    begin = span.offset - span.offset % ALIGNMENT
    return begin, round_up(span.offset + span.size, ALIGNMENT) - begin


def layout_in_place(matrices: Sequence[StoredMatrix]) -> Layout:
    at, placed = 0, []
    for stored in matrices:
        offsets = []
        for span in stored.parts:
            offsets.append(at + span.offset % ALIGNMENT)
            at += _blocks(span)[1]
        placed.append(Placed(stored.matrix, tuple(offsets), tuple(p.size for p in stored.parts)))
    return Layout(at, tuple(placed))


class CheckpointSource:
    """Reads weights where they lie, and notices a file that changes underneath it."""

    def __init__(self, files: Iterable[Path]) -> None:
        paths = list(files)
        self.reader = FileReader(paths)
        self._stamps = {path: self.reader.stamp(path) for path in paths}

    def layout(self, item: Item) -> Layout:
        return layout_in_place(item.matrices)

    def read(self, item: Item, buffer: Tensor) -> None:
        view, at = buffer.numpy().data, 0
        spans = [span for stored in item.matrices for span in stored.parts]
        for span in spans:
            begin, size = _blocks(span)
            self.reader.read(span.path, begin, view[at : at + size], span.offset + span.size - begin)
            at += size
        for path in {span.path for span in spans}:
            self._check_unchanged(path)

    def read_rows(self, table: Span, rows: Sequence[int], buffer: Tensor) -> None:
        """Some rows of a table, into a uint8 [rows, bytes per row]."""
        for row, into in zip(rows, buffer.numpy(), strict=True):
            self.reader.read_small(table.path, table.offset + row * len(into), into.data)
        self._check_unchanged(table.path)

    def _check_unchanged(self, path: Path) -> None:
        if self.reader.stamp(path) != self._stamps[path]:
            raise StorageError(f"{path} was modified after the model was loaded; load it again")

    def close(self) -> None:
        self.reader.close()
