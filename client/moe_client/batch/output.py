"""The file of records, which is also all that a run needs to resume."""

import contextlib
import json
import os
import re
import sys
import time
from array import array
from pathlib import Path

import xxhash

from moe_client.apis.base import Json
from moe_client.errors import ClientError

_SYNC_SECONDS = 5
_MARK = re.compile(r"(?:batch_req_)?([1-9][0-9]{0,7})-([0-9a-f]{8})")


def digest_of(asked: object) -> int:
    """Never 0."""
    return xxhash.xxh32_intdigest(json.dumps(asked, sort_keys=True).encode()) or 1


def mark_of(number: int, digest: int) -> str:
    return f"{number}-{digest:08x}"


class Output:
    """Opening changes nothing, so that the records can be checked against the input first."""

    def __init__(self, path: Path) -> None:
        self._path, self._synced = path, time.monotonic()
        self._digests = array("I")  # by row; 0 for one that has no record
        self.count = self.failed = 0
        self._whole = 0  # bytes
        try:
            self._file = path.open("a+b")
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._read()
        except BlockingIOError:
            raise ClientError(f"another moe-client is writing {path}") from None
        except OSError as error:
            raise ClientError(f"cannot write {path}: {error.strerror}") from None

    def _read(self) -> None:
        self._file.seek(0)
        for at, line in enumerate(self._file, 1):
            is_cut = not line.endswith(b"\n") and b'{"id": '.startswith(line[:7])
            if not is_cut and line.strip():
                self._note(line, at)
            self._whole += 0 if is_cut else len(line)

    def _note(self, line: bytes, at: int) -> None:
        try:
            record = json.loads(line)
            marks = (_MARK.fullmatch(str(record.get(key))) for key in ("row", "id"))
            mark = next(filter(None, marks), None)
        except (ValueError, AttributeError):
            mark = None
        if mark is None:
            raise ClientError(
                f"{self._path}, line {at}, is not a record of moe-client's; choose another --output"
            )
        number = int(mark[1])
        self._digests.frombytes(bytes(4 * max(0, number + 1 - len(self._digests))))
        self._digests[number] = int(mark[2], 16)
        self.count += 1
        self.failed += bool(record.get("error"))

    def has(self, number: int) -> bool:
        return number < len(self._digests) and bool(self._digests[number])

    def check(self, number: int, digest: int | None) -> None:
        """`None` says that the input has ended before this row."""
        differs = self.has(number) and self._digests[number] != digest
        if differs or (digest is None and number < len(self._digests)):
            raise ClientError(
                f"{self._path} belongs to another input or other options: row {number} is not "
                "what it was. Choose another --output, or remove that row's record"
            )

    def write(self, record: Json) -> None:
        line = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        try:
            self._file.truncate(self._whole)  # what a killed run left of a line
            self._file.write(line)
            self._file.flush()
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise ClientError(f"cannot write {self._path}: {error.strerror}") from None
        self._whole += len(line)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `write` has said so
            self._file.close()
