"""A table's header, in a text file or in a workbook."""

import functools
import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

LINES_BEFORE_HEADER = 10  # a title, or Excel's `sep=;`


@dataclass
class TableError(Exception):
    line: int
    reason: str


@functools.lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """`Max Tokens` is `max_tokens`."""
    return re.sub(r"[\s-]+", "_", name.lower())


def has_heading(cells: Sequence[str], headings: Collection[str]) -> bool:
    return not set(map(folded, headings)).isdisjoint(folded(cell.strip()) for cell in cells)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


class Header:
    def __init__(self, cells: Sequence[str], line: int) -> None:
        self.names, self._line = [cell.strip() for cell in cells], line
        if twice := [name for name in self.names if name and self.names.count(name) > 1]:
            raise TableError(line, f"two columns are named {twice[0]!r}")

    def check_title(self, cells: Sequence[str]) -> None:
        """That the line just above is no row, which would be lost."""
        if _filled(cells) >= _filled(self.names):
            raise TableError(
                self._line - 1,
                f"this looks like a row, but the header seems to be line {self._line}. Name the "
                "prompt's heading with --column, or put an empty line under a title",
            )

    def check_row(self, cells: list[str], line: int) -> None:
        if cells == self.names and _filled(cells) > 1:
            raise TableError(line, "it repeats the header, as in joined files; remove it")

    def named(self, cells: Sequence[str]) -> dict[str, str]:
        """A cell with no heading is named by its place."""
        row = {}
        pairs = itertools.zip_longest(self.names, cells, fillvalue="")
        for place, (heading, cell) in enumerate(pairs, 1):
            name = heading or f"column {place}"
            while not heading and name in self.names:
                name += "_"
            if heading or cell:
                row[name] = cell
        return row
