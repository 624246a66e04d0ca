"""Where the cache gets its bytes: here, the checkpoint itself; in store.py, the packed store."""

import contextlib
import functools
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.checkpoint.matrices import DiskMatrix
from moe_infinity.checkpoint.tensors import Span, opening_with
from moe_infinity.kernels.encode import encoded_size
from moe_infinity.kernels.encodings import Encoding
from moe_infinity.kernels.matrix import BufferMatrix, MatrixFormat
from moe_infinity.memory.arena import Arena
from moe_infinity.memory.units import round_up
from moe_infinity.storage.access import Readers
from moe_infinity.storage.identity import Identity
from moe_infinity.storage.reader import ALIGNMENT, FileReader, OpenFile
from moe_infinity.storage.watch import Digests, Watch

_STREAM_BUFFER = 64 << 10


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


class Extent(NamedTuple):
    """Aligned blocks of a file, whose first `needed` bytes go to `at` in a unit's buffer."""

    path: Path
    offset: int
    size: int
    needed: int
    at: int


class ReadPlan(NamedTuple):
    """How to read a unit while all is well. One that takes more than reading has no extents."""

    extents: Sequence[Extent] = ()
    checksummed: int = 0  # bytes of the buffer
    checksum: int = 0


class Source(Protocol):
    def layout(self, unit: LoadUnit) -> Layout: ...

    def read(self, unit: LoadUnit, buffer: Tensor) -> None:
        """Fill an aligned uint8 buffer as `layout` says, or raise StorageError. Thread-safe."""

    def plan(self, unit: LoadUnit) -> ReadPlan: ...

    def open_files(self) -> dict[Path, OpenFile]:
        """Those of the plans."""

    def also_read(self, digests: Digests) -> None:
        """Take note of someone who follows the plans."""


def _blocks(span: Span) -> tuple[int, int]:
    """The offset and size of the aligned blocks that cover a span."""
    begin = span.offset - span.offset % ALIGNMENT
    return begin, round_up(span.offset + span.size, ALIGNMENT) - begin


def _extents(unit: LoadUnit) -> Iterator[tuple[Span, Extent]]:
    at = 0
    for span in (span for stored in unit.matrices for span in stored.parts):
        begin, size = _blocks(span)
        yield span, Extent(span.path, begin, size, span.offset + span.size - begin, at)
        at += size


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
    """Reads weights where they lie. Once a file is rewritten, it raises CheckpointChangedError."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.reader = checkpoint, FileReader(checkpoint.files)
        try:
            self._watch = Watch(self.reader, checkpoint.files)
            self.identity = Identity(checkpoint, self._watch)
            self.readers = Readers.of(checkpoint.files)
        except BaseException:
            self.reader.close()
            raise

    def check(self) -> None:
        """A stat for each file. One that has been touched is read again, which may take long."""
        self._watch.check()

    @property
    def bytes_checked(self) -> int:
        return self._watch.bytes_checked

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Inside, this thread's headers and `StoredTensor`s come from these open files too."""
        return opening_with(self._stream)

    def _stream(self, path: Path) -> io.BufferedReader:
        return io.BufferedReader(_Stream(self._watch, path), _STREAM_BUFFER)

    def layout(self, unit: LoadUnit) -> Layout:
        return layout_in_place(unit)

    def read(self, unit: LoadUnit, buffer: Tensor) -> None:
        if unit.columns is not None:
            self._read_columns(replace(unit, columns=None), unit.columns, buffer[: unit.size])
            return
        for span, (path, begin, size, end, at) in _extents(unit):
            blocks = buffer.numpy().data[at : at + size]
            fill = functools.partial(self.reader.read, path, begin, blocks, end)
            self._watch.read(span, {0: blocks[end - span.size : end]}, fill)
        if any(stored.shuffle for stored in unit.matrices):
            for stored, placed in zip(unit.matrices, layout_in_place(unit).placed, strict=True):
                stored.put_in_order(placed.parts(buffer)[0])

    def plan(self, unit: LoadUnit) -> ReadPlan:
        if unit.columns is not None or any(stored.shuffle for stored in unit.matrices):
            return ReadPlan()
        return ReadPlan([extent for _, extent in _extents(unit)])

    def open_files(self) -> dict[Path, OpenFile]:
        return self._watch.open_files()

    def also_read(self, digests: Digests) -> None:
        self._watch.also_read.append(digests)

    def _read_columns(self, whole: LoadUnit, columns: range, buffer: Tensor) -> None:
        layout = layout_in_place(whole)
        scratch, (placed,) = Arena(layout.size).bytes, layout.placed
        self.read(whole, scratch)
        values = placed.parts(scratch)[0].view(placed.matrix.rows, placed.matrix.cols, -1)
        buffer.copy_(values[:, columns.start : columns.stop].flatten())

    def read_rows(self, table: Span, rows: Sequence[int], buffer: Tensor) -> None:
        """Some distinct rows of a table, into a uint8 [rows, bytes per row]."""
        for row in rows[1:]:  # so that the disk has them all to do at once
            self.reader.announce(table.path, table.offset + row * buffer.shape[1], buffer.shape[1])
        into = (row.data for row in buffer.numpy())
        self._watch.read_rows(table, dict(zip(rows, into, strict=True)))

    def close(self) -> None:
        self._watch.close()
        self.reader.close()


class _Stream(io.RawIOBase):
    def __init__(self, watch: Watch, path: Path) -> None:
        self._watch, self._path, self._at, self._size = watch, path, 0, watch.size_of(path)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = memoryview(buffer)[: max(0, self._size - self._at)]
        self._watch.read_rows(Span(self._path, self._at, len(data)), {0: data})
        self._at += len(data)
        return len(data)
