"""Read a value in JSON, or in a dialect that a model may write, and write it out as JSON."""

import contextlib
import json
import math
from typing import Any

import regex

from moe_infinity.text.parsing.scanner import END, MalformedError, Reading, Scanner, Sink
from moe_infinity.text.schemas import MOST_DEPTH
from moe_infinity.text.syntax.writing import dumps

# Where a value may be a string and has no quotes, it is one unless it is spelt so, or is JSON that
# starts with a bracket. Templates write Python's constants too.
SCALARS = {
    "integer": r"-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "true|false|True|False",
    "null": "null|None",
}
BRACKETS = {"array": "[", "object": "{"}
BARE_KEY = r"""[^\s"'{}\[\](),:=<](?:[^"{}\[\](),:=<\n]*[^\s"{}\[\](),:=<])?"""

_PYTHON = {"True": "true", "False": "false", "None": "null"}
_SCALAR = rf"\s*+(?P<scalar>{SCALARS['number']}|{SCALARS['boolean']}|{SCALARS['null']})"
_HEX = "[0-9a-fA-F]"
_ESCAPE = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\[\\/bfnrt]"
_PYTHON_ESCAPE = rf"\\x{_HEX}{{2}}|\\U000{_HEX}{{5}}"
# Templates of Python calls do not escape their strings' quotes.
_AFTER_ARGUMENT = rf"\s*+(?:,\s*+{BARE_KEY}\s*+=|,?\s*+\)\s*+(?:[\]{END}]|,\s*+[\w.-]++\())"


def escaped(text: str) -> str:
    """For the inside of a JSON string."""
    return dumps(text)[1:-1]


class Values:
    """Beside JSON it takes bare keys, Python's strings and constants, a comma too many, raw control
    characters and unknown escapes. None of these has a second reading."""

    def __init__(self, scanner: Scanner, write: Sink, quote: str | None = None) -> None:
        """`quote` is a family's own, around strings that have no escapes."""
        self._scanner, self._write = scanner, write
        self._quote = rf"""\s*+(?P<quote>["']{f"|{regex.escape(quote)}" if quote else ""})"""

    def value(self, depth: int = 0, followed_by: str = "") -> Reading[None]:
        if depth > MOST_DEPTH:
            raise MalformedError()
        found = yield from self._scanner.expect(rf"{self._quote}|\s*+(?P<bracket>[\[{{])|{_SCALAR}")
        if found["quote"]:
            self._write('"')
            yield from self._string(found["quote"], lambda x: self._write(escaped(x)), followed_by)
            self._write('"')
        elif found["bracket"] == "{":
            yield from self.members("}", depth)
        elif found["bracket"]:
            yield from self._items(depth)
        else:
            self._write(_scalar(found["scalar"]))

    def members(self, closer: str, depth: int = 0) -> Reading[None]:
        """Of an object that has been opened, or of a Python call."""
        self._write("{")
        comma = ""
        while (yield from self._has_more(closer, not comma)):
            self._write(f"{comma}{dumps((yield from self.key()))}: ")
            yield from self.value(depth + 1, _AFTER_ARGUMENT * (closer == ")"))
            comma = ", "
        self._write("}")

    def key(self) -> Reading[str]:
        """Through the colon after it."""
        found = yield from self._scanner.expect(rf"{self._quote}|\s*+(?P<bare>{BARE_KEY})")
        pieces = [found["bare"] or ""]
        if found["quote"]:
            yield from self._string(found["quote"], pieces.append)
        yield from self._scanner.expect(r"\s*+[:=]")
        return "".join(pieces)

    def _items(self, depth: int) -> Reading[None]:
        self._write("[")
        comma = ""
        while (yield from self._has_more("]", not comma)):
            self._write(comma)
            yield from self.value(depth + 1)
            comma = ", "
        self._write("]")

    def _has_more(self, closer: str, is_first: bool) -> Reading[bool]:
        if (yield from self._scanner.match(rf"\s*+(?:,\s*+)?+\{closer}")):
            return False
        if not is_first:
            yield from self._scanner.expect(r"\s*+,")
        return True

    def _string(self, quote: str, sink: Sink, followed_by: str = "") -> Reading[None]:
        ends = [rf"(?P<closer>{regex.escape(quote)})(?P<stop>){followed_by}", END]
        if len(quote) == 1:
            ends += _ESCAPE, r"""\\["']""", *[_PYTHON_ESCAPE] * (quote == "'")
        while not (found := (yield from self._scanner.until("|".join(ends), sink)))["closer"]:
            if found[0] == END:
                raise MalformedError()
            sink(_unescaped(found[0]))


def _unescaped(escape: str) -> str:
    if escape[1] in "\"'":
        return escape[1]
    text = chr(int(escape[2:], 16)) if escape[1] in "xU" else json.loads(f'"{escape}"')
    return str(regex.sub("[\ud800-\udfff]", "\ufffd", text))


def _scalar(text: str) -> str:
    value = json.loads(_PYTHON.get(text, text))
    if isinstance(value, float) and not math.isfinite(value):
        raise MalformedError()
    return dumps(value)


def parse_value(text: str) -> Any:
    """Of a whole text. Raises ValueError."""
    scanner, pieces = Scanner(), list[str]()
    scanner.add(text + END)
    with contextlib.suppress(StopIteration):
        next(Values(scanner, pieces.append).value())
    if scanner.text[scanner.at : -1].strip():
        raise MalformedError()
    return json.loads("".join(pieces))
