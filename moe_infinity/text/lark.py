"""Expressions and rules in llguidance's Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import llguidance
import regex

from moe_infinity.errors import RequestError
from moe_infinity.text.syntax.markup import FIELD

MOST_GRAMMAR_BYTES = 1 << 20
ANY = "/(?s:.*)/"
# With free white space, a small model can go on writing it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance would spell out text that has only one continuation, however long, within one step.
_OPTIONS = '%llguidance {"no_forcing": true}'


def text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(text, texts))})"


def pattern(value: str) -> str:
    return f"/{llguidance.regex_to_lark(value, 'dw')}/"


class Rules:
    """Each method gives an expression. Users' text goes in as JSON strings, or escaped."""

    def __init__(self, control: Mapping[str, int]) -> None:
        """`control` has the tokens that text never matches."""
        self._control, self._size = control, 0
        self._names: dict[tuple[str, str], str] = {}
        self.split = regex.compile(r"(\L<control>)", control=control or ["\0"]).split

    def grammar(self, start: str) -> str:
        start = self.named(start)
        lines = (f"{name}: {body}" for (_, body), name in self._names.items())
        return "\n".join([_OPTIONS, f"start: {start}", *lines])

    def named(self, body: str, kind: str = "rule") -> str:
        """A `kind` in capitals makes a terminal."""
        if (kind, body) not in self._names:
            self._names[kind, body] = f"{kind}{len(self._names)}"
            self._size += len(body)
        if self._size > MOST_GRAMMAR_BYTES:
            raise RequestError(
                f"the schema, regex or tools are too large: the limit is {MOST_GRAMMAR_BYTES} bytes"
            )
        return self._names[kind, body]

    def literal(self, markup: str) -> str:
        pieces = enumerate(self.split(markup))
        return " ".join(f"<[{self._control[x]}]>" if at % 2 else text(x) for at, x in pieces if x)

    def without(self, markups: Iterable[str]) -> str:
        """Any text that does not spell one: the parser could not tell that from the markup."""
        return self.named(f"{ANY} & ~({ANY} {one_of(dict.fromkeys(markups))} {ANY})", "TEXT")

    def ended(self, terminal: str, markup: str) -> str:
        """The lexer never goes back, so the markup's first text is part of the terminal."""
        first, *rest = self.split(markup)
        whole = self.named(f"({terminal}) {text(first)}" if first else terminal, "TEXT")
        return f"{whole} {self.literal(''.join(rest))}"

    def filled(self, template: str, fields: Mapping[str, str]) -> str:
        parts = enumerate(FIELD.split(template))
        return " ".join(fields[part] if at % 2 else self.literal(part) for at, part in parts)

    def json(self, schema: dict[str, Any], strict: bool = True) -> str:
        """Unless `strict`, keywords that cannot be enforced are passed over."""
        options = _SPACING | {"lenient": not strict, "coerce_one_of": not strict}
        return self.named(f"%json {json.dumps(schema | {'x-guidance': options})}")
