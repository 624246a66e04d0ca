"""Notice when an open checkpoint is rewritten, and tell that from a touch, a chmod or a move.

All of those change a file's stamp, and only its bytes tell them apart. So a file whose stamp has
changed is read again: whole if its digest is known, and else the parts that the model has read,
with a sample of the rest. If those are the same, the model still holds nothing but that file.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from moe_infinity.checkpoint.tensors import Span
from moe_infinity.errors import CheckpointChangedError, StoppedError, StorageError
from moe_infinity.memory.arena import Arena
from moe_infinity.memory.units import MIB, round_up
from moe_infinity.storage.reader import ALIGNMENT, FileReader, OpenFile, Stamp

_CHUNK = 4 * MIB
_SAMPLES, _LEAST_SAMPLES, _SAMPLE_SIZE = 256, 4, 32 << 10  # in all, for each file, and of each
_TICK = 0.02  # seconds; a write within one tick of the last leaves the stamp as it is
_LEAST_CHECKSUMMED = 256  # bytes: the C core pads what is shorter with zeros

# For a file: the offset, size and 64-bit XXH3 of each part that has been read.
Digests = Callable[[Path], Iterable[tuple[int, int, int]]]


@dataclass
class _File:
    path: Path
    stamp: Stamp  # at which it is known to hold what the model has
    digest: str | None = None  # of all of it
    # Until that is known: for each table's offset and size of row, the rows that have been read.
    seen: dict[tuple[int, int], bytearray] = field(default_factory=dict)
    seen_digest: int = 0  # all of theirs, XORed


class Watch:
    """Safe from any thread."""

    def __init__(self, reader: FileReader, paths: Sequence[Path]) -> None:
        self.bytes_checked = 0
        self.also_read: list[Digests] = []  # by others than `read`
        self._reader, self._failure = reader, ""
        self._lock, self._hashing = threading.Lock(), threading.Lock()
        self._files = {path: _File(path, self._settled_stamp(path)) for path in paths}
        self._steps, self._is_closed = self._hash_all(), False
        self._sample()

    def _settled_stamp(self, path: Path) -> Stamp:
        stamp = self._reader.stamp(path)
        if abs(time.time() - stamp.ctime_ns / 1e9) < _TICK:
            time.sleep(_TICK)
        return stamp

    def _sample(self) -> None:
        each, samples = max(_LEAST_SAMPLES, _SAMPLES // len(self._files)), []
        for path, file in self._files.items():
            size = file.stamp.size
            for offset in range(0, size, max(_SAMPLE_SIZE, round_up(size // each, ALIGNMENT))):
                samples.append(Span(path, offset, min(_SAMPLE_SIZE, size - offset)))
                self._reader.announce(path, offset, _SAMPLE_SIZE)
        for sample in samples:
            self.read_rows(sample, {0: memoryview(bytearray(sample.size))})

    def open_files(self) -> dict[Path, OpenFile]:
        return {
            path: self._reader.open_file(path)._replace(stamp=x.stamp, wants_digests=not x.digest)
            for path, x in self._files.items()
        }

    def size_of(self, path: Path) -> int:
        return self._files[path].stamp.size

    def read_rows(self, table: Span, rows: Mapping[int, memoryview]) -> None:
        """Fill each numbered row, through the page cache."""

        def fill() -> None:
            for row, data in rows.items():
                self._reader.read_small(table.path, table.offset + row * len(data), data)

        self.read(table, rows, fill)

    def read(self, table: Span, rows: Mapping[int, memoryview], fill: Callable[[], None]) -> None:
        """Have `fill` read the rows, from a file that is as it was."""
        file = self._files[table.path]
        while True:
            stamp = file.stamp
            try:
                fill()
            except StorageError:
                if self._reader.stamp(file.path) == stamp:
                    raise
            else:
                if self._note(file, stamp, table, rows):
                    return
            self.check()

    def _note(self, file: _File, stamp: Stamp, table: Span, rows: Mapping[int, memoryview]) -> bool:
        """False if the file may have changed since it had that stamp."""
        digests, seen = {}, bytearray()
        if file.digest is None and (size := max(map(len, rows.values()), default=0)):
            with self._lock:
                if (table.offset, size) not in file.seen:
                    file.seen[table.offset, size] = bytearray(table.size // size)
                seen = file.seen[table.offset, size]
            new = ((row, data) for row, data in rows.items() if not seen[row])
            digests = {row: _hasher(table.offset + row * size, data) for row, data in new}
        with self._lock:
            if self._failure or self._reader.stamp(file.path) != stamp:
                return False
            for row, digest in digests.items():
                file.seen_digest ^= 0 if seen[row] else digest.intdigest()
                seen[row] = True
        return True

    def check(self) -> None:
        """Raise if a file has been rewritten. While none is touched, it costs a stat for each."""
        with self._lock:
            for file in self._files.values():
                while not self._failure and self._reader.stamp(file.path) != file.stamp:
                    self._prove(file)
            if self._failure:
                raise CheckpointChangedError(self._failure)

    def _prove(self, file: _File) -> None:
        stamp = self._settled_stamp(file.path)
        try:
            is_same = stamp.size == file.stamp.size and self._is_same(file)
        except StorageError:
            if self._reader.stamp(file.path) == stamp:
                raise
            return
        if not is_same:
            self._failure = f"{file.path} was modified after the model was loaded; load it again"
        elif self._reader.stamp(file.path) == stamp:
            file.stamp = stamp

    def _is_same(self, file: _File) -> bool:
        buffer = Arena(_CHUNK).bytes.numpy().data

        def digest(offset: int, size: int) -> xxhash.xxh3_128:
            hasher = _hasher(offset)
            for chunk in self._chunks(Span(file.path, offset, size), buffer):
                hasher.update(chunk)
            return hasher

        def checksum(offset: int, size: int) -> int:
            hasher = xxhash.xxh3_64()
            for chunk in self._chunks(Span(file.path, offset, size), buffer):
                hasher.update(chunk)
            hasher.update(bytes(max(0, _LEAST_CHECKSUMMED - size)))
            return hasher.intdigest()

        if file.digest is not None:
            return digest(0, file.stamp.size).hexdigest() == file.digest
        left = file.seen_digest
        for (offset, size), seen in sorted(file.seen.items()):
            for row in (row for row, was_read in enumerate(seen) if was_read):
                left ^= digest(offset + row * size, size).intdigest()
        others = (part for digests in self.also_read for part in digests(file.path))
        return not left and all(checksum(offset, size) == known for offset, size, known in others)

    def _chunks(self, span: Span, buffer: memoryview) -> Iterator[memoryview]:
        end = span.offset + span.size
        for at in range(span.offset - span.offset % ALIGNMENT, end, len(buffer)):
            if self._is_closed:
                raise StoppedError("the model is closed")
            needed = min(len(buffer), end - at)
            self._reader.read(span.path, at, buffer[: round_up(needed, ALIGNMENT)], needed)
            self.bytes_checked += needed
            yield buffer[max(0, span.offset - at) : needed]

    def digests(self) -> list[tuple[Stamp, str]] | None:
        """Each file's, once they are all known."""
        with self._lock:
            known = [(file.stamp, file.digest) for file in self._files.values() if file.digest]
        return known if len(known) == len(self._files) else None

    def recall(self, digest_of: Callable[[Stamp], str | None]) -> None:
        """Take over the digests that earlier runs found."""
        with self._lock:
            for file in self._files.values():
                file.digest = file.digest or digest_of(file.stamp)

    def hash_more(self) -> None:
        """One more chunk towards `digests`, so that callers set the pace, and share the work."""
        with self._hashing:
            try:
                next(self._steps, None)
            except BaseException:
                self._steps = self._hash_all()
                raise

    def _hash_all(self) -> Iterator[None]:
        buffer = Arena(_CHUNK).bytes.numpy().data
        for file in self._files.values():
            while file.digest is None:
                stamp, hasher = file.stamp, _hasher(0)
                try:
                    for chunk in self._chunks(Span(file.path, 0, stamp.size), buffer):
                        hasher.update(chunk)
                        yield
                except StorageError:
                    self.check()
                    raise
                self.check()
                with self._lock:
                    if file.stamp == stamp:
                        file.digest, file.seen = hasher.hexdigest(), {}

    def close(self) -> None:
        """Afterwards no thread is checking or hashing, and the files may be closed."""
        self._is_closed = True
        with self._hashing, self._lock:
            self._steps = self._hash_all()


def _hasher(offset: int, data: bytes | memoryview = b"") -> xxhash.xxh3_128:
    """Seeded, or equal rows would cancel each other, and swapped ones would pass."""
    return xxhash.xxh3_128(data, seed=offset)
