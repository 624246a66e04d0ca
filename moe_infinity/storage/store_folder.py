"""A folder of stores: which one is a checkpoint's, who uses each, and which can go."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.errors import ConfigError, StorageError
from moe_infinity.memory.units import MIB
from moe_infinity.storage.store_format import identity_of

_USERS = ".users"  # beside a store: the checkpoints that have opened it


def store_path(folder: Path, checkpoint: Checkpoint, variant: str) -> Path:
    """Models can share a folder: a new store is named for where its checkpoint is. One that was
    built from the same files in another place does as well."""
    if folder.resolve() == checkpoint.folder.resolve() and not checkpoint.is_gguf:
        raise ConfigError(f"offload_path is the checkpoint's own folder, {folder}; choose another")
    place = hashlib.sha256(os.fsencode(checkpoint.folder.resolve() / checkpoint.files[0].name))
    home = checkpoint.folder.resolve()
    name = home.parents[1].name if home.parent.name == "snapshots" else home.name  # the hub's cache
    label = re.sub(r"[^A-Za-z0-9.-]+", "_", name.rpartition("--")[2])[:60]
    own = folder / f"{label}-{place.hexdigest()[:12]}.{variant}.store"
    if not checkpoint.missing:
        identity = checkpoint.identity()
        for path in (own, *sorted(folder.glob(f"*.{variant}.store"))):
            with contextlib.suppress(OSError):
                if identity_of(path) == identity:
                    return path
    return own


def has_room(path: Path, size: int) -> bool:
    """Whether a store is there, or one could be built without nearly filling the disk."""
    folder, partial = next(x for x in path.parents if x.exists()), path.with_suffix(".partial")
    left = size - (partial.stat().st_size if partial.exists() else 0)
    return path.exists() or (
        os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > 1.2 * left + 1024 * MIB
    )


def note_use(path: Path, checkpoint: Checkpoint) -> None:
    users = _users(path) | {
        str(checkpoint.folder): [checkpoint.on_hub(x) for x in checkpoint.files]
    }
    with contextlib.suppress(OSError):  # a read-only folder
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(_USERS).write_text(json.dumps({"version": 1, "checkpoints": users}))


def _users(path: Path) -> dict[str, list[str]]:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return dict(json.loads(path.with_suffix(_USERS).read_bytes())["checkpoints"])
    return {}


@dataclass(frozen=True)
class Entry:
    path: Path  # of the store, whether it is finished or not

    @property
    def file(self) -> Path:
        return self.path if self.path.exists() else self.path.with_suffix(".partial")

    @property
    def last_used(self) -> float:
        return max(
            x.stat().st_mtime for x in (self.file, self.path.with_suffix(_USERS)) if x.exists()
        )

    def checkpoints(self) -> list[Path] | None:
        """The folders that still hold the weights that it was built from; None if unknown."""
        if not (users := _users(self.path)):
            return None
        identity, found = identity_of(self.file), []
        for folder, names in users.items():
            checkpoint = Checkpoint(folder, Path(folder), tuple(Path(folder, x) for x in names))
            with contextlib.suppress(OSError):
                if identity in (checkpoint.identity(), None):
                    found.append(checkpoint.folder)
        return found

    def remove(self) -> None:
        """A model that has it open goes on reading it."""
        try:
            with FileLock(self.path.with_suffix(".lock"), timeout=0):
                for suffix in (".store", ".partial", ".journal", _USERS):
                    self.path.with_suffix(suffix).unlink(missing_ok=True)
        except Timeout:
            raise StorageError(f"{self.path.name} is being built") from None
        except OSError as error:
            raise StorageError(f"cannot remove {self.path}: {error.strerror}") from None


def entries(folder: Path) -> list[Entry]:
    files = (*folder.glob("*.store"), *folder.glob("*.partial"))
    ours = (path for path in files if re.search(r"-[0-9a-f]{12}\.[\w-]+$", path.stem))
    return [Entry(path) for path in sorted({path.with_suffix(".store") for path in ours})]
