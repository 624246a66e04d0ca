"""What one server keeps in the temporary folder and in shared memory, and its removal."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import lock_descriptor

_PREFIX, _LOCK = "moe-serve-", "lock"


def regions_of(folder: Path) -> str:
    """How the names of its regions in /dev/shm start."""
    return f"{folder.name.replace('-', '_')}_"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """It is locked while its server lives, so the next start can tell what a killed one left.
    The lock holds the folder's name, which no folder of a user's would."""
    _clear_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    try:
        with (folder / "unlocked").open("w") as lock:
            lock_descriptor(lock.fileno())
            print(folder.name, end="", file=lock, flush=True)
            os.rename(lock.name, folder / _LOCK)
            yield folder
    finally:
        _remove(folder)


def _clear_abandoned() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError):
            if path.parent.lstat().st_uid == os.getuid():
                with path.open("rb") as lock:
                    is_abandoned = lock_descriptor(lock.fileno(), blocking=False)
                    if is_abandoned and lock.read(256) == os.fsencode(path.parent.name):
                        _remove(path.parent)


def _remove(folder: Path) -> None:
    for region in Path("/dev/shm").glob(f"{regions_of(folder)}*"):
        region.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
