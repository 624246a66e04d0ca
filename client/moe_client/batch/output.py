"""The file of records, which is also all that a run needs to resume."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import time
from array import array
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import xxhash
from filelock import lock_descriptor

from moe_client.apis.base import Json
from moe_client.errors import INVALID, ClientError, writing

VERSION = 2
_SYNC_SECONDS = 5
_MARK = r"([1-9][0-9]{0,7})-([0-9a-f]{8})(?:-([0-9a-f]{8})-v([0-9]{1,4}))?"
RECORD_START = b'{"id": '  # of every record
_MARKED_START = re.compile(rf'{{"id": (?:"batch_req_|.+?, "row": "){_MARK}"')


def digest_of(asked: object) -> int:
    """Never 0."""
    return xxhash.xxh32_intdigest(json.dumps(asked, sort_keys=True).encode()) or 1


@dataclass(frozen=True)
class Mark:
    """What a record answers. As text, it is the record's `row`, or ends its `id`."""

    number: int
    digest: int  # of the row and the options
    model: int  # a digest too; 0 in version 1
    version: int = VERSION

    def __str__(self) -> str:
        return f"{self.number}-{self.digest:08x}-{self.model:08x}-v{self.version}"


def _mark(match: re.Match[str] | None) -> Mark | None:
    if match is None:
        return None
    return Mark(int(match[1]), int(match[2], 16), int(match[3] or "0", 16), int(match[4] or 1))


def _mark_in(record: object) -> Mark | None:
    match record:
        case {"id": str(text), "response": _, "error": None | dict()}:
            return _mark(re.fullmatch(f"batch_req_{_MARK}", text))
        case {"id": _, "row": str(text)}:
            return _mark(re.fullmatch(_MARK, text))
    return None


def _reach(column: "array[int]", index: int) -> None:
    column.frombytes(bytes(column.itemsize * max(0, index + 1 - len(column))))


def error_of(record: Json) -> str | None:
    error = record.get("error")
    return error.get("message") if isinstance(error, dict) else error


class Output:
    """Opening changes nothing, so that the records can be checked against the input first."""

    def __init__(self, path: Path, way_out: str = "remove that row's record") -> None:
        """`way_out` is what to do if it belongs to another input."""
        self.path, self._way_out, self._synced = path, way_out, time.monotonic()
        self.count = self.failed = 0
        self.models = set[int]()
        self.maybe_faults = set[int]()  # version 1 recorded some of a server's faults as errors
        self._digests, self._versions = array("I"), array("B")  # by row; 0 without a record
        self._cut: Mark | None = None  # of a last line that a kill cut short
        self._whole, self._is_ended = 0, True  # the bytes before that line; a newline ends them
        with writing(self.path):
            if path.exists() and not path.is_file():
                raise ClientError(f"{path} is not a regular file; choose another --output")
            self._file: IO[bytes] = path.open("a+b")
            if not lock_descriptor(self._file.fileno(), blocking=False):
                raise ClientError(f"another moe-client is writing {path}")
            self._read()

    def _read(self) -> None:
        self._file.seek(0)
        for at, line in enumerate(self._file, 1):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                if self._is_cut(line):
                    return
                record = None
            if line.strip():
                self._note(record, at)
            self._whole, self._is_ended = self._whole + len(line), line.endswith(b"\n")

    def _is_cut(self, line: bytes) -> bool:
        """Its own mark shows that it is ours, or else the records before it do."""
        if line.endswith(b"\n") or not RECORD_START.startswith(line[: len(RECORD_START)]):
            return False
        mark = _mark(_MARKED_START.match(line.decode(errors="replace")))
        self._cut = mark if mark and mark.version == VERSION else None
        return bool(self._cut or self.count)

    def _note(self, record: Json, at: int) -> None:
        where = f"{self.path}, line {at},"
        if (mark := _mark_in(record)) is None:
            raise ClientError(f"{where} is not a record of moe-client's; choose another --output")
        if mark.version > VERSION:
            raise ClientError(f"{where} has version {mark.version}; upgrade moe-client to resume")
        if self.version(mark.number):
            raise ClientError(f"{where} is a second record of row {mark.number}; remove one")
        for column in (self._digests, self._versions):
            _reach(column, mark.number)
        self._digests[mark.number], self._versions[mark.number] = mark.digest, mark.version
        self.models |= {mark.model} - {0}
        self.count += 1
        if error := error_of(record):
            self.failed += 1
            if mark.version == 1 and not re.match(rf"line \d+: {INVALID}", str(error)):
                self.maybe_faults.add(mark.number)

    def version(self, number: int) -> int:
        """Of a row's record, or 0 if it has none."""
        return self._versions[number] if number < len(self._versions) else 0

    @property
    def last(self) -> int:
        """The last row that had a record when it was opened."""
        return len(self._versions) - 1

    def check(self, number: int, digest: int) -> None:
        """That a row's record, if it has one, was made of the same row with the same options."""
        if self.version(number) and self._digests[number] != digest:
            raise self._foreign(number)
        cut = self._cut
        if cut and cut.number == number and cut.digest != digest:
            raise self._foreign(number)

    def check_end(self, rows: int) -> None:
        if (last := max(self.last, self._cut.number if self._cut else 0)) > rows:
            raise self._foreign(last)

    def _foreign(self, number: int) -> ClientError:
        return ClientError(
            f"{self.path} belongs to another input or other options: row {number} is not "
            f"what it was. Choose another --output, or {self._way_out}"
        )

    def begin(self, again: Collection[int]) -> None:
        """The first change, once all has been checked: a cut line goes, and so do the errors of
        the rows that are to be tried `again`."""
        with writing(self.path):
            if os.fstat(self._file.fileno()).st_size > self._whole:
                self._file.truncate(self._whole)
            if not self._is_ended:
                self._file.write(b"\n")
            if again:
                self._rewrite_without(again)
        for number in again:
            self._versions[number] = 0
        self.count, self.failed = self.count - len(again), self.failed - len(again)

    def _rewrite_without(self, numbers: Collection[int]) -> None:
        target = self.path.resolve()
        with tempfile.TemporaryDirectory(prefix=f".{target.name:.99}", dir=target.parent) as aside:
            new = Path(aside, "records").open("a+b")  # noqa: SIM115 (it becomes the output)
            lock_descriptor(new.fileno())
            self._file.seek(0)
            for line in filter(bytes.strip, self._file):
                if not (mark := _mark_in(json.loads(line))) or mark.number not in numbers:
                    new.write(line)
            new.flush()
            os.fsync(new.fileno())
            shutil.copymode(target, new.name)
            os.replace(new.name, target)
        self._file.close()
        self._file = new

    def write(self, record: Json) -> None:
        line = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        with writing(self.path):
            if not os.fstat(self._file.fileno()).st_nlink:
                raise ClientError(f"{self.path} was removed or replaced during the run")
            self._file.write(line)
            self._file.flush()
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        self.count, self.failed = self.count + 1, self.failed + bool(error_of(record))

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[int], Json | None]]:
        """Gives a function from a row's number to its record. Only their offsets are in memory."""

        def record_of(number: int) -> Json | None:
            if number >= len(starts) or not starts[number]:
                return None
            file.seek(starts[number] - 1)
            record: Json = json.loads(file.readline())
            return record

        with self.path.open("rb") as file:
            starts, start = array("Q"), 1  # from 1, so that 0 is no record
            for line in file:
                with contextlib.suppress(ValueError):  # an empty line, or a cut one
                    if mark := _mark_in(json.loads(line)):
                        _reach(starts, mark.number)
                        starts[mark.number] = start
                start += len(line)
            yield record_of

    def move_to(self, path: Path) -> None:
        os.replace(self.path, path)
        self.path = path

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `write` has said so
            self._file.close()
