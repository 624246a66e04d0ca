"""The packed store: each unit in one aligned, checksummed record, in a smaller encoding."""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock
from rich.console import Console
from rich.progress import track
from torch import Tensor

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.errors import ConfigError, StorageError
from moe_infinity.kernels.encode import encode
from moe_infinity.kernels.matrix import BufferMatrix
from moe_infinity.memory.arena import Arena
from moe_infinity.memory.units import MIB, mib, round_up
from moe_infinity.storage.reader import ALIGNMENT, FileReader, advise
from moe_infinity.storage.source import CheckpointSource, Layout, LoadUnit, layout_in_place
from moe_infinity.storage.store_format import Index, Record, checksum, read_index, write_index

log = logging.getLogger(__name__)

_PART_ALIGNMENT = 64  # a cache line
_MOST_DIRTY_BYTES = 32 * MIB  # unwritten pages count against a cgroup's limit


def store_path(folder: Path, checkpoint: Checkpoint, variant: str) -> Path:
    """Models can share a folder: the name comes from where the checkpoint is."""
    if folder.resolve() == checkpoint.folder.resolve() and not checkpoint.is_gguf:
        raise ConfigError(f"offload_path is the checkpoint's own folder, {folder}; choose another")
    place = hashlib.sha256(os.fsencode(checkpoint.folder.resolve() / checkpoint.files[0].name))
    home = checkpoint.folder.resolve()
    name = home.parents[1].name if home.parent.name == "snapshots" else home.name  # the hub's cache
    label = re.sub(r"[^A-Za-z0-9.-]+", "_", name.rpartition("--")[2])[:60]
    return folder / f"{label}-{place.hexdigest()[:12]}.{variant}.store"


def has_room(path: Path, size: int) -> bool:
    """Whether a store is there, or one could be built without nearly filling the disk."""
    folder = next(parent for parent in path.parents if parent.exists())
    return path.exists() or (
        os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > 1.2 * size + 1024 * MIB
    )


def encoding_bytes(units: Sequence[LoadUnit]) -> int:
    """The most memory that encoding one unit takes: its input, its output, and a copy."""
    return 3 * max(unit.size for unit in units)


class Store:
    """A `Source`. Opening builds the file, unless a good one for this checkpoint is there."""

    def __init__(
        self, path: Path, identity: str, units: Sequence[LoadUnit], origin: CheckpointSource
    ) -> None:
        self.path, self._origin = path, origin
        self._verified: dict[str, tuple[int, int]] = {}  # unit -> the file's stamp at the time
        self._repairing = threading.Lock()
        try:
            index = _usable_index(path, identity, units) or _build(path, identity, units, origin)
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"cannot write the store in {path.parent}: {error.strerror}. "
                "Choose another offload_path, or none to read the checkpoint in place"
            ) from error
        self._records = index.records
        self._reader = FileReader([path])

    def layout(self, unit: LoadUnit) -> Layout:
        return self._records[unit.name].layout

    def read(self, unit: LoadUnit, buffer: Tensor) -> None:
        """A unit is checked on its first read, and again whenever the file has been written to."""
        record = self._records[unit.name]
        view = buffer.numpy().data[: record.layout.size]
        try:
            self._reader.read(self.path, record.offset, view, len(view))
            stamp = self._reader.stamp(self.path)
            if self._verified.get(unit.name) != stamp and checksum(view) != record.checksum:
                raise StorageError(f"{self.path} fails its checksum")
            self._verified[unit.name] = stamp
        except StorageError as damage:
            self._repair(unit, buffer, damage)

    def _repair(self, unit: LoadUnit, buffer: Tensor, damage: StorageError) -> None:
        record = self._records[unit.name]
        with self._repairing:
            try:
                _, data = _encode(unit, self._origin)
            except StorageError as error:
                raise StorageError(f"{unit.name}: {damage}, and {error}") from error
            if checksum(data.numpy().data) != record.checksum:
                raise StorageError(f"{unit.name}: {damage}; delete it and it will be built again")
            log.warning("%s: %s; repaired from the checkpoint", unit.name, damage)
            buffer[: len(data)] = data
            # A store that cannot be written is repaired in memory each time.
            with contextlib.suppress(OSError), self.path.open("r+b") as file:
                if self._reader.has_open(self.path, file.fileno()):
                    os.pwrite(file.fileno(), data.numpy().data, record.offset)

    def close(self) -> None:
        self._reader.close()


def _usable_index(path: Path, identity: str, units: Sequence[LoadUnit]) -> Index | None:
    if not path.exists():
        return None
    try:
        index = read_index(path)
        if index.identity != identity:
            raise ValueError("the checkpoint has changed")
        if not all(_holds(index, unit) for unit in units):
            raise ValueError("it lacks some of the model's weights")
    except StorageError:
        raise
    except ValueError as reason:
        log.info("%s must be built again: %.200s", path, reason)
        return None
    return index


def _holds(index: Index, unit: LoadUnit) -> bool:
    """The kernels trust these shapes, so they must be the model's and not merely the file's."""
    found = index.records[unit.name].layout.placed if unit.name in index.records else ()
    shapes = [(p.matrix.inputs, p.matrix.outputs) for p in found]
    return shapes == [(matrix.inputs, matrix.outputs) for matrix in unit.shapes]


def _build(path: Path, identity: str, units: Sequence[LoadUnit], origin: CheckpointSource) -> Index:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if index := _usable_index(path, identity, units):
            return index  # another process built it while we waited
        partial = path.with_suffix(".partial")
        partial.unlink(missing_ok=True)  # left by a build that was killed
        needed, free = sum(unit.stored_size for unit in units), shutil.disk_usage(path.parent).free
        if needed > free:
            raise StorageError(
                f"the store needs about {mib(needed)} in {path.parent}, which has {mib(free)} free"
            )
        log.info("Building the store %s", path)
        try:
            index = _write(partial, identity, units, origin)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return index


def _write(path: Path, identity: str, units: Sequence[LoadUnit], origin: CheckpointSource) -> Index:
    records, synced = {}, 0
    console = Console(stderr=True)
    with path.open("wb") as file:

        def sync() -> None:
            file.flush()
            os.fsync(file.fileno())
            advise(file.fileno(), "DONTNEED")

        file.seek(ALIGNMENT)
        for unit in track(units, "Packing weights", console=console):
            layout, data = _encode(unit, origin)
            records[unit.name] = Record(file.tell(), checksum(data.numpy().data), layout)
            file.write(data.numpy().data)
            if file.tell() - synced > _MOST_DIRTY_BYTES:
                sync()
                synced = file.tell()
        index = Index(identity=identity, records=records)
        write_index(file, index)
        sync()
    return index


def _encode(unit: LoadUnit, origin: CheckpointSource) -> tuple[Layout, Tensor]:
    """A unit's record. The same input always gives the same bytes, which repair relies on."""
    original = layout_in_place(unit)
    buffer = Arena(original.size).bytes
    origin.read(unit, buffer)
    at, placed, pieces = 0, [], []
    for source in original.placed:
        matrix, parts = encode(source.matrix, source.parts(buffer), unit.stored_as)
        offsets = []
        for part in parts:
            offsets.append(at)
            pieces += [part, torch.zeros(-len(part) % _PART_ALIGNMENT, dtype=torch.uint8)]
            at += round_up(len(part), _PART_ALIGNMENT)
        placed.append(BufferMatrix(matrix, tuple(offsets), tuple(map(len, parts))))
    data = torch.cat([*pieces, torch.zeros(-at % ALIGNMENT, dtype=torch.uint8)])
    return Layout(len(data), tuple(placed)), data
