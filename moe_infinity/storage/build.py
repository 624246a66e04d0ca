"""Write a store: on several threads, in order, and from where an earlier build was cut off."""

import contextlib
import logging
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from moe_infinity.errors import StoppedError, StorageError
from moe_infinity.kernels import native
from moe_infinity.memory.arena import Arena
from moe_infinity.memory.units import MIB, mib
from moe_infinity.storage.reader import ALIGNMENT, advise
from moe_infinity.storage.records import encode_into, encoding_bytes, most_record_bytes
from moe_infinity.storage.source import CheckpointSource, Layout, LoadUnit
from moe_infinity.storage.store_format import (
    Index,
    Record,
    checksum,
    identity_of,
    usable_index,
    write_index,
)

log = logging.getLogger(__name__)

_MOST_DIRTY_BYTES = 32 * MIB  # unwritten pages count against a cgroup's limit
_REST = 9  # times as long as it has worked, while the model is busy


def worker_bytes(units: Sequence[LoadUnit]) -> int:
    return encoding_bytes(units) + max(map(most_record_bytes, units))


@dataclass
class Build:
    """Each of `paths` gets the whole store."""

    paths: Sequence[Path]
    identity: str
    units: Sequence[LoadUnit]
    origin: CheckpointSource
    workers: int = 1
    is_busy: Callable[[], bool] = field(default=lambda: False)
    is_stopped: bool = False  # any thread may set it
    share_done: float = 0

    def is_done(self) -> bool:
        return all(path.exists() and identity_of(path) == self.identity for path in self.paths)

    def check_room(self) -> None:
        for path in self.paths:
            with _explained(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                held = sum(x.stat().st_size for x in (path, _partial(path)) if x.exists())
                free = shutil.disk_usage(path.parent).free
            if (needed := sum(unit.stored_size for unit in self.units)) > free + held:
                raise StorageError(
                    f"the store needs about {mib(needed)} in {path.parent}, "
                    f"which has {mib(free)} free"
                )

    def run(self) -> list[Index]:
        """Each path's index. What is there already and good is left as it is."""
        indexes = []
        for path in self.paths:
            with _explained(path):
                indexes.append(usable_index(path, self.identity, self.units) or self._build(path))
        self.share_done = 1
        return indexes

    def _build(self, path: Path) -> Index:
        self.check_room()
        with self._locked(path):
            if index := usable_index(path, self.identity, self.units):
                return index  # another process built it while we waited
            log.info("Building the store %s", path)
            partial, journal = _partial(path), path.with_suffix(".journal")
            try:
                path.unlink(missing_ok=True)
                index = self._write(partial, journal)
                partial.replace(path)
            except OSError:
                partial.unlink(missing_ok=True)  # a full disk gets its room back
                raise
            finally:
                if not partial.exists():
                    journal.unlink(missing_ok=True)
            return index

    def _locked(self, path: Path) -> contextlib.AbstractContextManager[object]:
        lock = FileLock(path.with_suffix(".lock"))
        while not self.is_stopped:
            with contextlib.suppress(Timeout):
                return lock.acquire(timeout=0.5)
        raise StoppedError("the build was stopped")

    def _write(self, partial: Path, journal: Path) -> Index:
        records, fresh = self._resumed(partial, journal), dict[str, Record]()
        left = [unit for unit in self.units if unit.name not in records]
        synced = max((x.offset + x.layout.size for x in records.values()), default=ALIGNMENT)
        partial.touch()
        with (
            partial.open("r+b") as file,
            journal.open("w") as notes,
            Progress(console=Console(stderr=True)) as bar,
            contextlib.closing(self._encoded(left)) as encoded,
        ):
            task = bar.add_task("Packing weights", total=len(self.units), completed=len(records))
            print(self._index(records).model_dump_json(), file=notes, flush=True)
            file.truncate(synced)
            file.seek(synced)
            for unit, (layout, data, digest) in zip(left, encoded, strict=True):
                records[unit.name] = fresh[unit.name] = Record(file.tell(), digest, layout)
                file.write(data.numpy().data)
                if file.tell() - synced > _MOST_DIRTY_BYTES:
                    _sync(file)
                    print(self._index(fresh).model_dump_json(), file=notes, flush=True)
                    synced, fresh = file.tell(), {}
                bar.advance(task)
                self.share_done = len(records) / (len(self.units) + 1)
            write_index(file, index := self._index(records))
            _sync(file)
        return index

    def _index(self, records: dict[str, Record]) -> Index:
        return Index(identity=self.identity, records=records)

    def _resumed(self, partial: Path, journal: Path) -> dict[str, Record]:
        """Each line of the journal lists records that had reached the disk."""
        records: dict[str, Record] = {}
        with contextlib.suppress(OSError, ValueError), journal.open("rb") as lines:
            size = partial.stat().st_size
            for index in map(Index.model_validate_json, lines):
                ends = (x.offset + x.layout.size for x in index.records.values())
                if index.identity != self.identity or max(ends, default=0) > size:
                    break
                records |= index.records
        return records

    def _encoded(
        self, units: Sequence[LoadUnit]
    ) -> Generator[tuple[Layout, Tensor, int], None, None]:
        def encode(unit: LoadUnit) -> tuple[Layout, Tensor, int]:
            target = Arena(most_record_bytes(unit)).bytes
            layout = encode_into(target, unit, self.origin)
            return layout, target[: layout.size], checksum(target.numpy().data[: layout.size])

        pending = deque[Future[tuple[Layout, Tensor, int]]]()
        with ThreadPoolExecutor(self.workers, "moe-build", native.compute_alone) as pool:
            for unit in units:
                if self.is_stopped:
                    raise StoppedError("the build was stopped")
                start, is_busy = time.monotonic(), self.is_busy()
                pending.append(pool.submit(encode, unit))
                while len(pending) >= (1 if is_busy else self.workers):
                    yield pending.popleft().result()
                time.sleep(is_busy * min(_REST * (time.monotonic() - start), 2))
            while pending:
                yield pending.popleft().result()


def _partial(path: Path) -> Path:
    return path.with_suffix(".partial")


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
    advise(file.fileno(), "DONTNEED")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"cannot write the store in {path.parent}: {error.strerror}. "
            "Choose another offload_path, or none to read the checkpoint in place"
        ) from error
