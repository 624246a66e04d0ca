"""Read a file's rows one at a time, so that its size does not matter."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, TextIO

from moe_client.batch.header import TableError
from moe_client.batch.tables import Table
from moe_client.batch.workbooks import WorkbookError, read_sheet
from moe_client.errors import ClientError

MOST_ROW_CHARACTERS = 16 << 20
_CHUNK = 1 << 16
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"  # JSON Lines, or an array
    CSV = "csv"  # with commas, semicolons or tabs


_TSV = ".tsv", ".tab"
_SUFFIXES = dict.fromkeys((".jsonl", ".ndjson", ".json"), Format.JSON)
_SUFFIXES |= dict.fromkeys((".csv", *_TSV), Format.CSV)


@dataclass(frozen=True)
class Row:
    line: int
    value: Any = None  # text, or what JSON holds; a table's row is an object of texts
    error: str | None = None
    is_cells: bool = False
    remains: dict[str, str] | None = None  # the cells of a row that has an error

    @property
    def cells(self) -> dict[str, Any]:
        """As a spreadsheet shows it."""
        if self.error:
            return self.remains or {}
        return self.value if isinstance(self.value, dict) else {"prompt": self.value}


@dataclass(frozen=True)
class RowFile:
    """It can be read any number of times."""

    path: Path
    name: str
    format: Format | None = None
    encoding: str | None = None
    headings: Collection[str] = ()  # a table's header has one of these
    quotes: bool | None = None  # whether they enclose a table's cells, if the user has said
    sheet: str | None = None  # of a workbook

    def __iter__(self) -> Iterator[Row]:
        try:
            with self.path.open("rb") as raw:
                start = raw.read(4)
            if start == _OLD_OFFICE:
                raise ClientError(
                    f"{self.name} is an .xls workbook, or has a password; save it as plain .xlsx"
                )
            if start == _ZIP:
                for line, cells in read_sheet(self.path, self.headings, self.sheet):
                    yield Row(line, cells, is_cells=True)
                return
            if self.sheet is not None or self.path.suffix.lower() == ".xlsx":
                raise ClientError(f"{self.name} is not an .xlsx workbook")
            with self.path.open(encoding=self.encoding or json.detect_encoding(start)) as file:
                yield from self._rows(file)
        except TableError as error:
            raise self._refusal(error.line, error.reason) from None
        except WorkbookError as error:
            raise ClientError(f"{self.name} {error}") from None
        except OSError as error:
            raise ClientError(f"cannot read {self.name}: {error.strerror}") from None
        except (UnicodeError, LookupError):
            raise ClientError(
                f"{self.name} is not {self.encoding or 'UTF-8'} text; save it as UTF-8, or name "
                "its encoding, such as --encoding cp1252"
            ) from None

    def _rows(self, file: TextIO) -> Iterator[Row]:
        start = file.read(_CHUNK).lstrip()
        file.seek(0)
        guessed = Format.JSON if re.match(r'(\[\s*)?\{\s*"|\[\s*"', start) else Format.TEXT
        by_name = _SUFFIXES.get(self.path.suffix.lower(), Format.TEXT if self.path.suffix else None)
        format = self.format or by_name or guessed
        if format is Format.CSV:
            return self._table(file)
        if format is Format.JSON and re.match(r"\[|\{\s*\n", start):
            return self._document(file)
        lines = ((at, line.strip()) for at, line in enumerate(self._lines(file), 1))
        make = _json_row if format is Format.JSON else Row
        return (make(at, line) for at, line in lines if line)

    def _lines(self, file: TextIO) -> Iterator[str]:
        for at, line in enumerate(iter(lambda: file.readline(MOST_ROW_CHARACTERS), ""), 1):
            if len(line) == MOST_ROW_CHARACTERS:
                raise self._refusal(at, f"it is longer than {MOST_ROW_CHARACTERS} characters")
            if "\0" in line:
                raise self._refusal(at, "it holds a NUL; remove that, or name its --encoding")
            yield line.removeprefix("\ufeff")  # files that were joined have one each

    def _refusal(self, line: int, reason: str) -> ClientError:
        return ClientError(f"{self.name}, line {line}: {reason}")

    def _document(self, file: TextIO) -> Iterator[Row]:
        """An array's items, or objects that each take several lines."""
        text, line = file.read(_CHUNK), 1
        is_open, text = text.lstrip().startswith("["), re.sub(r"^(\s*)\[", r"\1", text)
        while True:
            more = file.read(max(_CHUNK, len(text))) if len(text) < MOST_ROW_CHARACTERS else ""
            text += more
            while rest := text.lstrip(", \t\n"):
                line, text = line + text.count("\n", 0, len(text) - len(rest)), rest
                if is_open and text.startswith("]"):
                    is_open, text = False, text[1:]
                    continue
                try:
                    value, end = _DECODER.raw_decode(text)
                except (ValueError, RecursionError) as error:
                    if more:
                        break
                    raise self._refusal(line, _not_json(error)) from None
                if end == len(text) and more:
                    break  # a number may go on
                yield Row(line, value)
                line, text = line + text.count("\n", 0, end), text[end:]
            if not more and is_open:
                raise self._refusal(line, "the array is cut off")
            if not more:
                return

    def _table(self, file: TextIO) -> Iterator[Row]:
        csv.field_size_limit(MOST_ROW_CHARACTERS)
        is_tsv = self.path.suffix.lower() in _TSV
        table = Table(self._lines(file), self.headings, self.quotes, is_tsv)
        width = len(table.header.names)
        for line, cells in table:
            named = table.header.named(cells)
            if any(cells[width:]):
                yield Row(line, error=f"{len(cells)} cells under {width} headings", remains=named)
            else:
                yield Row(line, named, is_cells=True)


class _RepeatedKeyError(ValueError):
    """JSON's readers keep one value of the two, and drop the other."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made: dict[str, Any] = {}
    for key, value in pairs:
        if made.setdefault(key, value) != value and made[key] is not value:  # NaN != NaN
            raise _RepeatedKeyError(f"the key {key!r:.80} has two values")
    return made


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def _json_row(line: int, text: str) -> Row:
    try:
        return Row(line, _DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        return Row(line, error=_not_json(error))


def _not_json(error: Exception) -> str:
    if isinstance(error, _RepeatedKeyError):
        return str(error)
    return f"not JSON ({getattr(error, 'msg', 'nested too deeply')})"
