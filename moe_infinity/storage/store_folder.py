"""A folder of stores: which one is a checkpoint's, who uses each, and which can go."""

import contextlib
import glob
import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.errors import ConfigError, StorageError
from moe_infinity.memory.units import MIB
from moe_infinity.storage import identity, notes, store_format
from moe_infinity.storage.access import Readers
from moe_infinity.storage.notes import Notes, add_notes, read_notes, read_proofs
from moe_infinity.storage.source import CheckpointSource
from moe_infinity.storage.store_format import read_label
from moe_infinity.storage.writing import LOCK, claim, is_ours

# A store's files, and how each begins.
SIGNATURES = {
    ".store": store_format.SIGNATURE,
    ".partial": store_format.SIGNATURE,
    ".journal": rb'{"identity":"\w+","records":',
    ".users": notes.SIGNATURE,
    ".lock": LOCK,
}


def own_path(folder: Path, checkpoint: Checkpoint, variant: str) -> Path:
    """Models can share a folder: a new store is named for where its checkpoint is."""
    home = checkpoint.folder.resolve()
    place = hashlib.sha256(os.fsencode(home / checkpoint.files[0].name))
    name = home.parents[1].name if home.parent.name == "snapshots" else home.name  # the hub's cache
    label = re.sub(r"[^A-Za-z0-9.-]+", "_", name.rpartition("--")[2])[:60]
    return folder / f"{label}-{place.hexdigest()[:12]}.{variant}.store"


def variant_of(path: Path) -> str:
    return path.stem.rpartition(".")[2]


def stores_like(path: Path) -> list[Path]:
    """Those of its folder and variant, with itself first."""
    found = dict.fromkeys([path, *sorted(path.parent.glob(f"*.{variant_of(path)}.store"))])
    return [each for each in found if read_label(each)]


def proofs_in(folder: Path) -> Notes:
    return read_proofs(folder.glob("*.users"))


def identity_of(path: Path) -> str | None:
    """Of the checkpoint that a store is known to be made from."""
    if (label := read_label(path)) is None:
        return None
    if label.identity.startswith(identity.PREFIX):
        return label.identity
    return read_proofs([path.with_suffix(".users")]).proved.get(label.checksum)


def store_path(folder: Path, checkpoint: Checkpoint, variant: str) -> Path:
    """Where the checkpoint's store most likely is, or will be. It takes a `Build` to be sure."""
    if folder.resolve() == checkpoint.folder.resolve() and not checkpoint.is_gguf:
        raise ConfigError(f"offload_path is the checkpoint's own folder, {folder}; choose another")
    own = own_path(folder, checkpoint, variant)
    if checkpoint.missing or not (stores := stores_like(own)):
        return own
    noted = identity.noted_identity(checkpoint, proofs_in(folder))
    proved = (path for path in stores if noted and identity_of(path) == noted)
    likely = (x for x in stores if not (noted and identity_of(x)) and _resembles(x, checkpoint))
    return next(proved, None) or next(likely, own)


def _resembles(path: Path, checkpoint: Checkpoint) -> bool:
    """As the store of a checkpoint that has been touched or moved does, and a twin's too."""
    if (label := read_label(path)) and not identity_of(path):
        return label.identity == checkpoint.fingerprint()
    noted = [stamp for stamp, _ in read_notes(path.with_suffix(".users")).digests]
    return all(
        any(
            x.size == now.st_size and (x.inode == now.st_ino or x.mtime_ns == now.st_mtime_ns)
            for x in noted
        )
        for now in map(Path.stat, checkpoint.files)
    )


def has_room(path: Path, size: int) -> bool:
    """Whether a store is there, or one could be built without nearly filling the disk."""
    folder, partial = next(x for x in path.parents if x.exists()), path.with_suffix(".partial")
    left = size - (partial.stat().st_size if partial.exists() else 0)
    return path.exists() or (
        os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > 1.2 * left + 1024 * MIB
    )


def note_use(path: Path, origin: CheckpointSource, proved: dict[str, str]) -> None:
    checkpoint = origin.checkpoint
    user = {str(checkpoint.folder): [checkpoint.on_hub(x) for x in checkpoint.files]}
    new = origin.identity.notes() | Notes(checkpoints=user, proved=proved)
    add_notes(path.with_suffix(".users"), new, origin.readers)


def restrict(path: Path, readers: Readers) -> None:
    """A store's files, and those of its other variants, which hold the same weights."""
    for file in path.parent.glob(glob.escape(path.stem.rpartition(".")[0]) + ".*"):
        with contextlib.suppress(OSError):
            if file.suffix in SIGNATURES and is_store_file(file):
                readers.restrict(file)


def _signature(file: Path) -> bytes:
    """Some unfinished stores have a blank header, and only their journal speaks for them."""
    journal = file.with_suffix(".journal")
    if file.suffix == ".partial" and journal.exists() and is_store_file(journal):
        return SIGNATURES[".partial"] + rb"|\0{4096}"
    return SIGNATURES[file.suffix]


def is_store_file(file: Path) -> bool:
    return is_ours(file, _signature(file))


def claim_store_file(file: Path) -> None:
    claim(file, _signature(file))


@dataclass(frozen=True)
class Entry:
    path: Path  # of the store, whether it is finished or not

    @property
    def file(self) -> Path:
        return self.path if self.path.exists() else self.path.with_suffix(".partial")

    @property
    def last_used(self) -> float:
        files = self.file, self.path.with_suffix(".users")
        return max(x.stat().st_mtime for x in files if x.exists())

    def checkpoints(self, *, read: bool = False) -> list[Checkpoint] | None:
        """Those that may still hold the weights that it was built from; None if unknown. With
        `read`, one whose files' stamps have changed is hashed."""
        if not (users := read_notes(self.path.with_suffix(".users")).checkpoints):
            return None
        noted = (
            Checkpoint(folder, Path(folder), tuple(Path(folder, x) for x in names))
            for folder, names in users.items()
        )
        return [checkpoint for checkpoint in noted if self._may_be_of(checkpoint, read)]

    def _may_be_of(self, checkpoint: Checkpoint, read: bool) -> bool:
        try:
            found = identity.noted_identity(checkpoint, proofs_in(self.path.parent))
            if (built_from := identity_of(self.file)) is None:
                label = read_label(self.file)
                return label is None or label.identity == checkpoint.fingerprint()
            if found is None and read:
                with contextlib.closing(CheckpointSource(checkpoint)) as source:
                    found = source.identity.learn()
            return found in (built_from, None)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # such as another user's, which is not gone
            return True

    def remove(self) -> None:
        """A model that has it open goes on reading it."""
        files = map(self.path.with_suffix, (".store", ".partial", ".journal", ".users"))
        claim_store_file(lock := self.path.with_suffix(".lock"))
        try:
            with FileLock(lock, timeout=0):
                for file in list(filter(is_store_file, files)):
                    file.unlink(missing_ok=True)
        except Timeout:
            raise StorageError(f"{self.path.name} is being built") from None
        except OSError as error:
            raise StorageError(f"cannot remove {self.path}: {error.strerror}") from None


def entries(folder: Path) -> list[Entry]:
    """But for those that this release did not write, or may not read."""
    files, found = (*folder.glob("*.store"), *folder.glob("*.partial")), []
    named = (path for path in files if re.search(r"-[0-9a-f]{12}\.[\w-]+$", path.stem))
    for entry in map(Entry, sorted({path.with_suffix(".store") for path in named})):
        with contextlib.suppress(PermissionError):
            found += [entry] * is_store_file(entry.file)
    return found
