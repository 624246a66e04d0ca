"""Tables with commas, semicolons or tabs. Where one can be read in two ways, it is refused."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from moe_client.batch.header import LINES_BEFORE_HEADER, Header, TableError, has_heading

_ONE_COLUMN = "\0"  # as a delimiter, it cuts nothing
_NO_QUOTES = "give --no-quotes if quotes are plain text"


class Table:
    """The header is the first line with one of `headings`. `quotes` says whether they enclose
    cells; None means that they do, unless that is in doubt."""

    def __init__(
        self, lines: Iterator[str], headings: Collection[str], quotes: bool | None, is_tsv: bool
    ) -> None:
        self._quotes, self._is_tsv = quotes, is_tsv
        start = list(itertools.islice(lines, LINES_BEFORE_HEADER))
        above, self._delimiter = self._find_header(start, headings)
        self._lines = itertools.chain(start[above:], lines)
        self._line, self._taken = above + 1, list[str]()  # the row in hand: where it starts, as is
        header = next(self._reader(self._take(), self._delimiter))
        self.header = Header(header, self._line)
        if any(line.startswith("```") for line in start[:above]):
            raise TableError(1, "the table is in a Markdown fence; remove the lines with ```")
        if above and not start[above - 1].startswith(("sep=", "#")):
            self.header.check_title(next(self._reader([start[above - 1]], self._delimiter)))
        self._check_quotes(header)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, and the line that it starts on."""
        reader = self._reader(self._take(), self._delimiter, strict=True)
        while True:
            self._line, self._taken = self._line + len(self._taken), []
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                reason = f"its quotes do not pair up ({error}); {_NO_QUOTES}"
                raise TableError(self._line, reason) from None
            self._check_quotes(cells)
            cells = [cell.strip() for cell in cells]
            self.header.check_row(cells, self._line)
            if any(cells):
                yield self._line, cells

    def _take(self) -> Iterator[str]:
        for line in self._lines:
            self._taken.append(line)
            yield line

    def _reader(self, lines: Any, delimiter: str, strict: bool = False) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if self._quotes is False else csv.QUOTE_MINIMAL,
            skipinitialspace=delimiter != "\t",
            strict=strict,
        )

    def _find_header(self, start: list[str], headings: Collection[str]) -> tuple[int, str]:
        """How many lines are above it, and the delimiter."""
        for above in range(len(start)):
            cuts = {x: next(self._reader(start[above:], x)) for x in (_ONE_COLUMN, ",", ";", "\t")}
            fitting = [x for x in cuts if has_heading(cuts[x], headings)]
            if fitting:
                return above, max(fitting, key=lambda delimiter: len(cuts[delimiter]))
        first = next(filter(None, map(str.strip, start)), "")
        raise TableError(
            1,
            f"no heading {' or '.join(sorted(headings))} in {first!r:.100}. Name a heading with "
            "--column or --template, or give --format text if each line is a prompt",
        )

    def _check_quotes(self, cells: list[str]) -> None:
        if self._quotes is None and self._may_have_merged(cells):
            raise TableError(
                self._line,
                f"its quotes hold what may be other cells, up to line "
                f"{self._line + len(self._taken) - 1}. Give --quotes if that is one cell, or "
                f"{_NO_QUOTES}",
            )

    def _may_have_merged(self, cells: list[str]) -> bool:
        """A quote that is only text, as in `13"`, can close one that was never meant to open.

        Tab-separated files often have no quoting at all. Others should, so it takes more to doubt
        them: each line has a row's cells, and a number in the same column.
        """
        if self._delimiter == "\t":
            is_sure = len(self._taken) == 1 and len(cells) == len(self.header.names)
            return not is_sure and any("\t" in cell for cell in cells)
        if len(self._taken) == 1:
            return False
        if self._delimiter == _ONE_COLUMN:
            return self._is_tsv
        rows = [line.strip().split(self._delimiter) for line in self._taken if line.strip()]
        return all(len(row) == len(self.header.names) for row in rows) and any(
            all(re.fullmatch(r"[\w-]*\d", cell) for cell in column)
            for column in zip(*rows, strict=True)
        )
