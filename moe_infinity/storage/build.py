"""Write a store: on several threads, in order, and from where an earlier build was cut off."""

import contextlib
import logging
import shutil
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from torch import Tensor

from moe_infinity.errors import StoppedError, StorageError
from moe_infinity.kernels import native
from moe_infinity.memory.arena import Arena
from moe_infinity.memory.units import MIB, mib
from moe_infinity.progress import tracking
from moe_infinity.storage import store_folder
from moe_infinity.storage.identity import rest
from moe_infinity.storage.reader import ALIGNMENT
from moe_infinity.storage.records import encode_into, encoding_bytes, most_record_bytes
from moe_infinity.storage.source import CheckpointSource, Layout, LoadUnit
from moe_infinity.storage.store_folder import claim_store_file, identity_of, note_use
from moe_infinity.storage.store_format import (
    Index,
    Record,
    checksum,
    read_label,
    usable_index,
    write_header,
    write_index,
)
from moe_infinity.storage.writing import sync

log = logging.getLogger(__name__)

_MOST_DIRTY_BYTES = 32 * MIB  # unwritten pages count against a cgroup's limit


def worker_bytes(units: Sequence[LoadUnit]) -> int:
    return encoding_bytes(units) + max(map(most_record_bytes, units))


@dataclass
class Build:
    """Each folder of `paths` gets the whole store. `run` moves them to where it turns out to be."""

    paths: Sequence[Path]
    units: Sequence[LoadUnit]
    origin: CheckpointSource
    workers: int = 1
    is_busy: Callable[[], bool] = field(default=lambda: False)
    is_stopped: bool = False  # any thread may set it
    share_done: float = 0
    _identity: str = field(default="", init=False)
    _proved: dict[str, str] = field(default_factory=dict, init=False)  # if no note can be kept

    def __post_init__(self) -> None:
        for path in self.paths:
            self.origin.identity.recall(store_folder.proofs_in(path.parent))
            store_folder.restrict(self._own(path), self.origin.readers)

    def _own(self, path: Path) -> Path:
        variant = store_folder.variant_of(path)
        return store_folder.own_path(path.parent, self.origin.checkpoint, variant)

    def is_done(self) -> bool:
        known = self.origin.identity.known
        return known is not None and all(identity_of(path) == known for path in self.paths)

    def check_room(self) -> None:
        for path in (path for path in self.paths if not read_label(path)):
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
        self._identity, indexes = self.origin.identity.learn(self._must_rest), []
        self.paths = [self._find(guess) for guess in self.paths]
        for path in self.paths:
            with _explained(path):
                note_use(path, self.origin, {})
                store_folder.restrict(path, self.origin.readers)
                indexes.append(self._usable(path) or self._build(path))
        self.share_done = 1
        return indexes

    def _must_rest(self) -> bool:
        if self.is_stopped:
            raise StoppedError("the build was stopped")
        return self.is_busy()

    def _find(self, guess: Path) -> Path:
        stores = {path: identity_of(path) for path in store_folder.stores_like(guess)}
        named = (path for path, identity in stores.items() if identity == self._identity)
        proved = (path for path, identity in stores.items() if not identity and self._prove(path))
        return next(named, None) or next(proved, None) or self._own(guess)

    def _prove(self, path: Path) -> bool:
        """A store that names no content is ours if encoding gives every record's checksum."""
        if not store_folder.is_store_file(path) or (label := read_label(path)) is None:
            return False
        if (index := usable_index(path, self.units)) is None:
            return False
        log.info("Comparing the store %s with the checkpoint, once", path)
        with contextlib.closing(self._encoded(self.units)) as encoded:
            for unit, (layout, _, digest) in zip(self.units, encoded, strict=True):
                if (record := index.records[unit.name]) != Record(record.offset, digest, layout):
                    return False
        self._proved[label.checksum] = self._identity
        note_use(path, self.origin, self._proved)
        return True

    def _usable(self, path: Path) -> Index | None:
        index, label = usable_index(path, self.units), read_label(path)
        is_ours = identity_of(path) == self._identity or (label and label.checksum in self._proved)
        return index if is_ours else None

    def _build(self, path: Path) -> Index:
        path.parent.mkdir(parents=True, exist_ok=True)
        for suffix in (".store", ".partial", ".journal", ".lock"):
            claim_store_file(path.with_suffix(suffix))
        with self._locked(path):
            self.origin.readers.restrict(path.with_suffix(".lock"))
            if index := self._usable(path):
                return index  # another process built it while we waited
            log.info("Building the store %s", path)
            partial, journal = _partial(path), path.with_suffix(".journal")
            try:
                path.unlink(missing_ok=True)
                self.check_room()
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
        if not records:
            partial.unlink(missing_ok=True)
        journal.unlink(missing_ok=True)
        with (
            partial.open("r+b") if records else self.origin.readers.create(partial) as file,
            self.origin.readers.create(journal) as notes,
            tracking("Packing weights", len(self.units)) as show,
            contextlib.closing(self._encoded(left)) as encoded,
        ):
            write_header(file)
            self._note(notes, records)
            file.truncate(synced)
            file.seek(synced)
            for unit, (layout, data, digest) in zip(left, encoded, strict=True):
                records[unit.name] = fresh[unit.name] = Record(file.tell(), digest, layout)
                file.write(data.numpy().data)
                if file.tell() - synced > _MOST_DIRTY_BYTES:
                    sync(file)
                    self._note(notes, fresh)
                    synced, fresh = file.tell(), {}
                show(len(records))
                self.share_done = len(records) / (len(self.units) + 1)
            write_index(file, index := self._index(records))
            sync(file)
        return index

    def _note(self, journal: BinaryIO, records: dict[str, Record]) -> None:
        journal.write(self._index(records).model_dump_json().encode() + b"\n")
        journal.flush()

    def _index(self, records: dict[str, Record]) -> Index:
        return Index(identity=self._identity, records=records)

    def _resumed(self, partial: Path, journal: Path) -> dict[str, Record]:
        """Each line of the journal lists records that had reached the disk."""
        records: dict[str, Record] = {}
        with contextlib.suppress(OSError, ValueError), journal.open("rb") as lines:
            size = partial.stat().st_size
            for index in map(Index.model_validate_json, lines):
                ends = (x.offset + x.layout.size for x in index.records.values())
                if index.identity != self._identity or max(ends, default=0) > size:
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
                start, is_busy = time.monotonic(), self._must_rest()
                pending.append(pool.submit(encode, unit))
                while len(pending) >= (1 if is_busy else self.workers):
                    yield pending.popleft().result()
                if is_busy:
                    rest(start)
            while pending:
                yield pending.popleft().result()


def _partial(path: Path) -> Path:
    return path.with_suffix(".partial")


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
