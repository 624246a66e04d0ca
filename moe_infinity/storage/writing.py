"""Write and remove files without harming anyone else's."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from moe_infinity.errors import StorageError
from moe_infinity.storage.access import Readers
from moe_infinity.storage.reader import ALIGNMENT, advise

LOCK = rb"\Z"  # the signature of a file that holds nothing


def is_ours(path: Path, signature: bytes) -> bool:
    """Whether nothing is there, or an empty file, or one whose start matches the pattern."""
    if not path.is_file():
        return not os.path.lexists(path)
    try:
        with path.open("rb") as file:
            start = file.read(ALIGNMENT)
    except FileNotFoundError:
        return True
    return not start or re.match(signature, start) is not None


def claim(path: Path, signature: bytes) -> None:
    if not is_ours(path, signature):
        raise StorageError(f"{path} is in the way, and was not written by this release; move it")


def sync(file: BinaryIO) -> None:
    """Unwritten and cached pages count against a cgroup's limit."""
    file.flush()
    os.fsync(file.fileno())
    advise(file.fileno(), "DONTNEED")


@contextlib.contextmanager
def replacing(path: Path, readers: Readers) -> Iterator[BinaryIO]:
    """A file that takes the path's place once it is whole, and is no more readable than the old."""
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    with readers.create(temporary, path.stat().st_mode if path.exists() else 0o666) as file:
        try:
            yield file
            sync(file)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
