"""Write rows as CSV, TSV or a workbook, such that a spreadsheet takes text for text."""

import csv
import functools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from moe_client.batch.workbooks import Typed

MOST_ROWS, MOST_COLUMNS, MOST_CELL = 1_048_575, 16_384, 32_767  # Excel's, less the header
_MOST_EXACT = 10**15  # Excel keeps 15 digits
_FORMULA = r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]"  # in full width too
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)*([eE][+-]?[0-9]+)?%?|-")
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_CUT = " [cut at Excel's limit]"
_WIDTH = 24  # characters

Rows = Iterable[list[Any]]  # the header first. A cell is text, or any value of JSON's


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _defused(text: str) -> str:
    """An apostrophe is how spreadsheets themselves mark text."""
    return f"'{text}" if re.match(_FORMULA, text) and not _NUMBER.fullmatch(text) else text


def _write_delimited(path: Path, rows: Rows, delimiter: str) -> None:
    """Without its byte order mark, Excel would not read it as UTF-8."""
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        plain = csv.writer(file, delimiter=delimiter)
        quoting = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        for row in rows:
            cells = [_defused(as_text(value)) for value in row]
            # A program may cut at other delimiters too, and would then find a formula.
            is_risky = any(re.search(rf'[,;\t]"?{_FORMULA}', cell) for cell in cells)
            (quoting if is_risky else plain).writerow(cells)


def _write_workbook(path: Path, rows: Rows) -> None:
    import openpyxl  # slow, and most runs need none
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Font

    def cell_of(value: Any) -> Any:
        if value is None or value == "":
            return None
        if isinstance(value, Typed):
            cell = WriteOnlyCell(sheet, value.value)
            cell.number_format = value.number_format
        elif isinstance(value, int | float) and abs(value) < _MOST_EXACT:
            cell = WriteOnlyCell(sheet, value)
        else:
            cell = WriteOnlyCell(sheet, text := _fitted(as_text(value)))
            cell.data_type = "s"
            if re.match(rf"{_FORMULA}|[0-9]", text):
                cell.quotePrefix = True  # so it stays text when it is edited
        return cell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Answers")
    sheet.freeze_panes, sheet.sheet_format.defaultColWidth = "A2", _WIDTH
    for at, row in enumerate(rows):
        cells = list(map(cell_of, row))
        for cell in filter(None, cells) if not at else ():
            cell.font = Font(bold=True)
        sheet.append(cells)
    book.save(path)


def _fitted(text: str) -> str:
    """Escaped as the format wants, and no longer than Excel takes, in UTF-16."""
    units = _NOT_XML.sub(lambda x: f"_x{ord(x[0]):04X}_", text).encode("utf-16-le")
    if len(units) <= 2 * MOST_CELL:
        return units.decode("utf-16-le")
    return units[: 2 * (MOST_CELL - len(_CUT))].decode("utf-16-le", "ignore") + _CUT


WRITERS: dict[str, Callable[[Path, Rows], None]] = {
    ".csv": functools.partial(_write_delimited, delimiter=","),
    ".tsv": functools.partial(_write_delimited, delimiter="\t"),
    ".xlsx": _write_workbook,
}
