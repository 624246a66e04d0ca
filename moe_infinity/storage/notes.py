"""What has been proved by reading, kept so that no later start reads it again."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from moe_infinity.config import cache_folder
from moe_infinity.storage.access import PRIVATE, Readers
from moe_infinity.storage.reader import Stamp
from moe_infinity.storage.writing import claim, replacing

SIGNATURE = rb'{"version": ?1, ?"checkpoints"'


class Notes(BaseModel):
    version: Literal[1] = 1
    checkpoints: dict[str, list[str]] = {}  # that have opened a store: each folder's files
    digests: list[tuple[Stamp, str]] = []  # of files, for as long as they have that stamp
    proved: dict[str, str] = {}  # a store's index checksum -> the identity that it was matched with

    def digest_of(self, stamp: Stamp) -> str | None:
        return next((digest for noted, digest in self.digests if noted == stamp), None)

    def __or__(self, newer: "Notes") -> "Notes":
        by_file = {(x.device, x.inode): (x, digest) for x, digest in self.digests + newer.digests}
        return Notes(
            checkpoints=self.checkpoints | newer.checkpoints,
            digests=list(by_file.values()),
            proved=self.proved | newer.proved,
        )


def _fallback() -> Path:
    """For proofs about a folder that cannot be written to."""
    return cache_folder() / "digests.json"


def read_notes(path: Path) -> Notes:
    """None of them is needed, so a file that cannot be used has none."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if path.is_file():
            return Notes.model_validate(json.loads(path.read_bytes()))
    return Notes()


def read_proofs(paths: Iterable[Path]) -> Notes:
    found = [read_notes(path) for path in (_fallback(), *paths)]
    return Notes(
        digests=[each for notes in found for each in notes.digests],
        proved={key: value for notes in found for key, value in notes.proved.items()},
    )


def add_notes(path: Path, new: Notes, readers: Readers) -> None:
    try:
        _add(path, new, readers)
    except OSError:
        with contextlib.suppress(OSError):
            _add(_fallback(), Notes(digests=new.digests, proved=new.proved), PRIVATE)


def _add(path: Path, new: Notes, readers: Readers) -> None:
    claim(path, SIGNATURE)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, readers) as file:
        file.write(json.dumps((read_notes(path) | new).model_dump()).encode())
