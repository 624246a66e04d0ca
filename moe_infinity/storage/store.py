"""The packed store: each unit in one aligned, checksummed record, in a smaller encoding."""

import contextlib
import itertools
import logging
import os
import threading
from pathlib import Path

from torch import Tensor

from moe_infinity.errors import CheckpointChangedError, StorageError
from moe_infinity.storage.bandwidth import disk_bandwidth
from moe_infinity.storage.build import Build
from moe_infinity.storage.reader import ALIGNMENT, FileReader, OpenFile
from moe_infinity.storage.records import encode_into
from moe_infinity.storage.source import Extent, Layout, LoadUnit, ReadPlan
from moe_infinity.storage.store_format import checksum
from moe_infinity.storage.watch import Digests

log = logging.getLogger(__name__)


class Store:
    """A `Source`. Opening builds the files, unless good ones for this checkpoint are there.

    With several disks each holds all of it, and gives a share of every record by its speed.
    """

    def __init__(self, build: Build) -> None:
        self._repairing = threading.Lock()
        index, *others = build.run()
        self._paths, self._origin = build.paths, build.origin
        if any(other.records != index.records for other in others):
            raise StorageError(f"{', '.join(map(str, self._paths))} differ; remove all but one")
        self._records = index.records
        speeds = [disk_bandwidth(path, seconds=0.5) for path in self._paths] if others else [1.0]
        self._cuts = [x / sum(speeds) for x in itertools.accumulate(speeds, initial=0.0)]
        self._reader = FileReader(self._paths)

    def layout(self, unit: LoadUnit) -> Layout:
        return self._records[unit.name].layout

    def plan(self, unit: LoadUnit) -> ReadPlan:
        """The C core checks a unit on its first read, and again once a file has been written to."""
        record = self._records[unit.name]
        cuts = [round(cut * record.layout.size / ALIGNMENT) * ALIGNMENT for cut in self._cuts]
        extents = [
            Extent(path, record.offset + begin, end - begin, end - begin, begin)
            for path, (begin, end) in zip(self._paths, itertools.pairwise(cuts), strict=True)
            if begin < end
        ]
        return ReadPlan(extents, record.layout.size, record.checksum)

    def open_files(self) -> dict[Path, OpenFile]:
        return {path: self._reader.open_file(path) for path in self._paths}

    def also_read(self, digests: Digests) -> None:
        """Records have checksums, so there is nothing to learn."""

    def read(self, unit: LoadUnit, buffer: Tensor) -> None:
        plan = self.plan(unit)
        view = buffer.numpy().data[: plan.checksummed]
        try:
            for path, offset, size, needed, at in plan.extents:
                self._reader.read(path, offset, view[at : at + size], needed)
            if checksum(view) != plan.checksum:
                raise StorageError(f"{' or '.join(map(str, self._paths))} fails its checksum")
        except StorageError as damage:
            self._repair(unit, buffer[: len(view)], damage)

    def _repair(self, unit: LoadUnit, buffer: Tensor, damage: StorageError) -> None:
        record, data = self._records[unit.name], buffer.numpy().data
        with self._repairing:
            try:
                encode_into(buffer, unit, self._origin)
            except CheckpointChangedError:
                raise
            except (StorageError, ValueError) as error:
                raise StorageError(f"{unit.name}: {damage}, and {error}") from error
            if checksum(data) != record.checksum:
                raise StorageError(f"{unit.name}: {damage}; delete it and it will be built again")
            log.warning("%s: %s; repaired from the checkpoint", unit.name, damage)
            for path in self._paths:
                # A store that cannot be written is repaired in memory each time.
                with contextlib.suppress(OSError), path.open("r+b") as file:
                    if self._reader.has_open(path, file.fileno()):
                        os.pwrite(file.fileno(), data, record.offset)

    def close(self) -> None:
        self._reader.close()
