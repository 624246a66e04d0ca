"""Read files into our own memory, past the page cache, which would hold every byte twice."""

import errno
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from moe_infinity.errors import StorageError

log = logging.getLogger(__name__)

ALIGNMENT = 4096  # of a direct read's offset, size and buffer, on any device
_READ_AHEAD = 128 << 10  # the most that Linux is sure to fetch for one piece of advice


class Stamp(NamedTuple):
    """Changes when a file is written to. A program can set `mtime_ns` back, but not `ctime_ns`."""

    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, stat: os.stat_result) -> Self:
        return cls(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class OpenFile(NamedTuple):
    """For the C core's readers."""

    direct: int  # a descriptor, or -1
    buffered: int
    stamp: Stamp  # at which they may read it
    wants_digests: bool = False  # of what they read first


class FileReader:
    """Safe from any thread. Files stay open, so renaming another over one changes nothing."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._buffered: dict[Path, int] = {}
        self._direct: dict[Path, int] = {}
        try:
            for path in paths:
                self._open(path)
        except OSError as error:
            self.close()
            raise StorageError(f"cannot open {error.filename}: {error.strerror}") from None

    def _open(self, path: Path) -> None:
        self._buffered[path] = os.open(path, os.O_RDONLY)
        advise(self._buffered[path], "RANDOM")
        try:
            self._direct[path] = os.open(path, os.O_RDONLY | os.O_DIRECT)
        except (OSError, AttributeError):
            log.info("No direct reads for %s: reading through the page cache", path)

    def stamp(self, path: Path) -> Stamp:
        return Stamp.of(os.fstat(self._buffered[path]))

    def open_file(self, path: Path) -> OpenFile:
        return OpenFile(self._direct.get(path, -1), self._buffered[path], self.stamp(path))

    def has_open(self, path: Path, descriptor: int) -> bool:
        """Whether `descriptor` is the file that we read, and not one that has replaced it."""
        return os.path.sameopenfile(descriptor, self._buffered[path])

    def read(self, path: Path, offset: int, buffer: memoryview, needed: int) -> None:
        """Fill at least `needed` bytes of `buffer`. It and `offset` are aligned."""
        if path in self._direct:
            try:
                return _fill(self._direct[path], path, offset, buffer, needed)
            except StorageError as error:
                # Some file systems accept O_DIRECT and then refuse the read, and all of them refuse
                # to go on from the middle of a block after a short one.
                if getattr(error.__cause__, "errno", None) != errno.EINVAL:
                    raise
        _fill(self._buffered[path], path, offset, buffer, needed)
        return advise(self._buffered[path], "DONTNEED", offset, len(buffer))

    def read_small(self, path: Path, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` through the page cache, from any offset."""
        _fill(self._buffered[path], path, offset, buffer, len(buffer))

    def announce(self, path: Path, offset: int, size: int) -> None:
        """Have the page cache fetch what small reads will ask for."""
        for at in range(offset, offset + size, _READ_AHEAD):
            advise(self._buffered[path], "WILLNEED", at, min(_READ_AHEAD, offset + size - at))

    def drop_cached_pages(self) -> None:
        for descriptor in self._buffered.values():
            advise(descriptor, "DONTNEED")

    def close(self) -> None:
        for descriptors in (self._buffered, self._direct):
            while descriptors:
                os.close(descriptors.popitem()[1])


def _fill(descriptor: int, path: Path, offset: int, buffer: memoryview, needed: int) -> None:
    done = 0
    while done < needed:
        try:
            count = os.preadv(descriptor, [buffer[done:]], offset + done)
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}") from error
        if not count:
            raise StorageError(f"{path} is truncated: it ends before byte {offset + needed}")
        done += count


def advise(descriptor: int, advice: str, offset: int = 0, size: int = 0) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size, getattr(os, f"POSIX_FADV_{advice}"))
