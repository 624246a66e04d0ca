"""Read a sheet of an Excel workbook, a row at a time."""

import contextlib
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Self

from moe_client.batch.header import LINES_BEFORE_HEADER, Header, TableError, has_heading

MOST_UNPACKED_BYTES = 1 << 30
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f]|005[Ff])_")  # of a control character, or of `_`


class WorkbookError(Exception):
    """It follows the file's name."""


class Typed(str):
    """A number, a date or a truth value. It is text to a prompt, and itself again in a workbook."""

    value: Any
    number_format: str

    def __new__(cls, value: Any, number_format: str) -> Self:
        made = super().__new__(cls, _spelled(value, number_format))
        made.value, made.number_format = value, number_format
        return made


def _spelled(value: Any, number_format: str) -> str:
    match value:
        case bool():
            return str(value).upper()
        case int() | float() if re.fullmatch(r"0(\.0+)?%", number_format):
            return f"{100 * value:.12g}%"
        case int() if re.fullmatch("0+", number_format):
            return f"{value:0{len(number_format)}}"  # as 007 is shown
        case float():
            return f"{value:.15g}"
        case datetime.datetime() if value.time() == datetime.time():
            return str(value.date())
    return str(value)


def read_sheet(
    path: Path, headings: Collection[str], name: str | None
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, and its number. Without a `name`, the sheet is the only visible
    one that has one of the `headings`."""
    with _explained(), _opened(path, values=True) as book:
        sheet = _choose(book.worksheets, headings, name)
        with contextlib.closing(_Formulas(path, sheet.title)) as formulas:
            rows = enumerate(_rows(sheet), 1)
            header = _header(rows, headings, sheet.title)
            for line, row in rows:
                formulas.check(line, row)
                cells = list(map(_text, row))
                header.check_row(cells, line)
                if any(cells):
                    yield line, header.named(cells)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (TableError, WorkbookError):
        raise
    except Exception as error:  # each part of a workbook fails in its own way
        raise WorkbookError(
            f"cannot be read as an .xlsx workbook ({error!s:.100}); save it as .xlsx or CSV"
        ) from None


@contextlib.contextmanager
def _opened(path: Path, *, values: bool) -> Iterator[Any]:
    import openpyxl  # slow, and most runs need none

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it skips
    with path.open("rb") as file:  # so that its suffix does not matter
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MOST_UNPACKED_BYTES:
            raise WorkbookError(f"unpacks to more than {MOST_UNPACKED_BYTES} bytes; save it as CSV")
        yield openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False)


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state too few rows
    yield from sheet.iter_rows()


def _text(cell: Any) -> str:
    if cell.value is None or isinstance(cell.value, str):
        return (
            _ESCAPE.sub(lambda x: chr(int(x[1], 16)), cell.value or "")
            .replace("\r\n", "\n")
            .strip()
        )
    return Typed(cell.value, cell.number_format)


def _choose(sheets: list[Any], headings: Collection[str], name: str | None) -> Any:
    def fits(sheet: Any) -> bool:
        start = itertools.islice(_rows(sheet), LINES_BEFORE_HEADER)
        return any(has_heading(list(map(_text, row)), headings) for row in start)

    if name is not None:
        if found := [sheet for sheet in sheets if sheet.title.lower() == name.lower()]:
            return found[0]
        raise WorkbookError(f"has no sheet {name!r}, only {_titles(sheets)}")
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    if len(fitting := list(filter(fits, visible))) > 1:
        raise WorkbookError(f"has such rows in {_titles(fitting)}; choose one with --sheet")
    return (fitting or visible)[0]


def _titles(sheets: list[Any]) -> str:
    return ", ".join(repr(sheet.title) for sheet in sheets)


def _header(rows: Iterator[tuple[int, Any]], headings: Collection[str], title: str) -> Header:
    above: list[list[str]] = []
    for line, row in itertools.islice(rows, LINES_BEFORE_HEADER):
        if has_heading(cells := list(map(_text, row)), headings):
            header = Header(cells, line)
            header.check_title(above[-1] if above else [])
            return header
        above.append(cells)
    first = ", ".join(next(filter(any, above), []))
    raise TableError(
        1,
        f"no heading {' or '.join(sorted(headings))} in {first!r:.100} of the sheet {title!r}. "
        "Name a heading with --column or --template",
    )


class _Formulas:
    """A formula that no program has calculated reads as an empty cell. Only a second reader can
    tell them apart, so one is opened when a cell is in doubt."""

    def __init__(self, path: Path, title: str) -> None:
        self._path, self._title, self._open = path, title, contextlib.ExitStack()
        self._rows: Iterator[tuple[int, Any]] | None = None

    def check(self, line: int, row: Any) -> None:
        # Cells that the file does not have at all have no `column`.
        doubtful = [
            x for x in row if x.value is None and x.data_type == "n" and hasattr(x, "column")
        ]
        if not doubtful:
            return
        if self._rows is None:
            book = self._open.enter_context(_opened(self._path, values=False))
            self._rows = enumerate(_rows(book[self._title]), 1)
        written = next(cells for at, cells in self._rows if at == line)
        for cell in doubtful:
            if written[cell.column - 1].data_type == "f":
                reason = "has a formula with no result; open the workbook, and save it again"
                raise TableError(line, f"{cell.coordinate} {reason}")

    def close(self) -> None:
        self._open.close()
