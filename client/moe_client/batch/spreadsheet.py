"""An output that is a table. It is made from the input and the records, which lie beside it."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from moe_client.batch.columns import Columns
from moe_client.batch.job import Job, Survey
from moe_client.batch.output import RECORD_START, Output
from moe_client.batch.writers import MOST_COLUMNS, MOST_ROWS, WRITERS
from moe_client.errors import ClientError, writing
from moe_client.structure import fields_of
from moe_client.terminal import note

_NOT_WRITTEN = ".xls", ".xlsm", ".xlsb", ".ods", ".numbers"
_LEAST_SECONDS = 30  # between two writes of a running batch's table
_REST = 50  # times as long as the last write took, if that is more


def is_spreadsheet(path: Path) -> bool:
    if (suffix := path.suffix.lower()) in _NOT_WRITTEN:
        raise ClientError(f"{suffix} is not written; choose an --output in .xlsx, .csv or .tsv")
    return suffix in WRITERS


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class Spreadsheet:
    """The table is replaced whole, by a rename, and only while it is what we last wrote.

    Its folder has the records, and the digests of the table before and after the last rename.
    """

    def __init__(self, path: Path, job: Job) -> None:
        if job.is_openai:
            raise ClientError(f"{job.name} is answered in OpenAI's format; choose a .jsonl output")
        self.path, self._job, self._suffix = path, job, path.suffix.lower()
        self._folder = Path(f"{path.resolve()}.resume")
        self._journal, self._digests = self._folder / "records.jsonl", self._folder / "written"
        self._columns: Columns | None = None
        self._due_at = time.monotonic() + _LEAST_SECONDS
        with writing(path):
            if self._holds_records():
                self.records = Output(path)
                return
            self._check_ours()
            self._folder.mkdir(exist_ok=True)
        again = f"remove {path.name} and {self._folder.name} to start again"
        self.records = Output(self._journal, again)

    def _holds_records(self) -> bool:
        """Release 0.2 wrote JSON Lines whatever the suffix."""
        if self._journal.exists() or not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            return file.read(len(RECORD_START)) == RECORD_START

    def _check_ours(self) -> list[str]:
        """Returns the table's digest, if there is a table."""
        if self.path.exists() and not self.path.is_file():
            raise ClientError(f"{self.path} is not a regular file; choose another --output")
        if not (self.path.exists() and self.path.stat().st_size):
            return []
        if not self._digests.exists():
            raise ClientError(f"{self.path} is in the way; move it, or choose another --output")
        if (digest := _digest(self.path)) not in self._digests.read_text().split():
            raise ClientError(
                f"{self.path} was edited after moe-client wrote it. Rename it, and the same "
                "command writes a new one; no answer is lost"
            )
        return [digest]

    def plan(self, survey: Survey) -> None:
        """Once the input and the records have been checked."""
        columns = Columns(survey.columns, fields_of(self._job.recipe.options.get("guided_json")))
        if len(columns.names) > MOST_COLUMNS:
            raise ClientError(f"a spreadsheet has up to {MOST_COLUMNS} columns; choose .jsonl")
        if self._suffix == ".xlsx" and survey.rows > MOST_ROWS:
            raise ClientError(f"a workbook has up to {MOST_ROWS} rows; choose .csv")
        if self._suffix != ".xlsx" and survey.has_leading_zeros:
            note(f"note: Excel drops the zeros of 007 when it opens {self._suffix}, but not .xlsx")
        self._columns = columns

    def begin(self) -> None:
        """The first change."""
        if self.records.path != self._journal:
            with writing(self.path):
                self._folder.mkdir(exist_ok=True)
                self.records.move_to(self._journal)

    def write_if_due(self) -> None:
        """Trouble with the table does not stop the rows."""
        if (start := time.monotonic()) > self._due_at:
            try:
                self.write()
            except ClientError as error:
                note(f"note: {error}")
            now = time.monotonic()
            self._due_at = now + max(_LEAST_SECONDS, _REST * (now - start))

    def write(self) -> None:
        if self.records.path != self._journal or not self.records.count:
            return
        new, target = self._folder / f"table{self._suffix}", self.path.resolve()
        with writing(self.path):
            try:
                WRITERS[self._suffix](new, self._rows())
                if before := self._check_ours():
                    shutil.copymode(target, new)
                (noted := self._digests.with_suffix(".new")).write_text(
                    "\n".join([*before, _digest(new)])
                )
                _replace(noted, self._digests)
                _replace(new, target)
            finally:
                new.unlink(missing_ok=True)

    def _rows(self) -> Iterator[list[Any]]:
        assert self._columns
        yield self._columns.names
        last = max(self._job.limit, self.records.last) if self._job.limit else None
        with self.records.reading() as record_of:
            for item in self._job.items(most=last):
                self._job.check(item, self.records)
                yield self._columns.row(item.row.cells, record_of(item.number))

    def close(self) -> None:
        """A run that has recorded nothing leaves nothing."""
        with contextlib.suppress(OSError):
            if not self._journal.stat().st_size:
                self._journal.unlink()
                self._folder.rmdir()
        self.records.close()


def _replace(new: Path, target: Path) -> None:
    """What a power cut leaves is the old file or the new one."""
    with new.open("rb") as file:
        os.fsync(file.fileno())
    os.replace(new, target)
