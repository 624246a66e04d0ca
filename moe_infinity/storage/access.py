"""Who may read a checkpoint, and so what we derive from it."""

import contextlib
import logging
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

log = logging.getLogger(__name__)

_READ, _SEARCH = stat.S_IROTH, stat.S_IXOTH


@dataclass(frozen=True)
class Readers:
    """Beside ourselves."""

    everyone: bool = False
    group: int | None = None

    @classmethod
    def of(cls, files: Iterable[Path]) -> Self:
        """Those who get through every folder above the files, and may read them all."""
        needs = {file.resolve(): _READ for file in files}
        needs |= {folder: _SEARCH for file in needs for folder in file.parents}
        gates = set[int | None]()  # the one group that each lets through, if any
        for path, bit in needs.items():
            found = path.stat()
            if _has_acl(path) or not found.st_mode >> 3 & bit:
                gates.add(None)
            elif not found.st_mode & bit:
                gates.add(found.st_gid)
        return cls(everyone=not gates, group=gates.pop() if len(gates) == 1 else None)

    def _widest(self, group: int) -> int:
        return 0o777 if self.everyone else 0o770 if group == self.group else 0o700

    def create(self, path: Path, mode: int = 0o666) -> BinaryIO:
        """A new file, which is never too readable: a descriptor would outlast a later chmod."""
        folder = path.parent.stat()
        mode &= self._widest(folder.st_gid if folder.st_mode & stat.S_ISGID else os.getegid())
        file = open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        self.restrict(path)  # some mounts choose the group themselves
        return file

    def restrict(self, path: Path) -> None:
        """Of a file of ours, if it is there."""
        try:
            found = path.stat()
            if (mode := found.st_mode & 0o777) & ~(widest := self._widest(found.st_gid)):
                path.chmod(mode & widest)
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("warning: %s is more readable than its source: %s", path, error.strerror)


PRIVATE = Readers()


def _has_acl(path: Path) -> bool:
    """With one, the mode no longer says who is let in."""
    with contextlib.suppress(OSError, AttributeError):
        return "system.posix_acl_access" in os.listxattr(path)
    return False
