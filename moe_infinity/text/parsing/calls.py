"""Read a run of tool calls, and give each one's name and arguments as they come."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import regex

from moe_infinity.text.parsing.patterns import GAP, CallPatterns
from moe_infinity.text.parsing.scanner import MalformedError, Reading, Scanner, has
from moe_infinity.text.parsing.tagged import TaggedArguments
from moe_infinity.text.parsing.tools import Tools
from moe_infinity.text.parsing.values import Values, parse_value
from moe_infinity.text.syntax.formats import CallSyntax
from moe_infinity.text.syntax.writing import dumps

_ARGUMENTS_KEYS = "arguments", "parameters", "args"


@dataclass(frozen=True)
class Piece:
    """A call begins with its name. Its arguments add up to JSON, unless it is malformed."""

    name: str | None = None
    arguments: str = ""
    is_last: bool = False


class CallReader:
    """A call is never completed by guessing: it could be run with half of a value."""

    def __init__(
        self,
        scanner: Scanner,
        syntax: CallSyntax,
        patterns: CallPatterns,
        tools: Tools,
        give: Callable[[Piece], None],
    ) -> None:
        self._scanner, self._syntax, self._patterns = scanner, syntax, patterns
        self._tools, self._give = tools, give
        self._values = Values(scanner, self._write, syntax.quote)
        self.is_in_call = False

    def run(self, found: Any) -> Reading[bool]:
        """From a match of the first call's start. Returns whether all of it was calls. What is
        not has been passed, but not given."""
        while found:
            try:
                yield from self._call(found)
            except ValueError:
                self._end()
                return False
            yield from self._scanner.match(self._patterns.after_call)
            self._give(Piece())  # the tail is markup, whatever follows
            found = yield from self._scanner.match(self._patterns.next)
        yield from self._scanner.match(self._patterns.after_run)
        return True

    def _begin(self, name: Any, is_doubtful: bool) -> None:
        if not (isinstance(name, str) and name and self._tools.allow(name, is_doubtful)):
            raise MalformedError()
        self.is_in_call = True
        self._give(Piece(name))

    def _write(self, text: str) -> None:
        self._give(Piece(arguments=text))

    def _end(self) -> None:
        if self.is_in_call:
            self.is_in_call = False
            self._give(Piece(is_last=True))

    def _call(self, found: Any) -> Reading[None]:
        is_doubtful, syntax = has(found, "doubtful"), self._syntax
        if has(found, "object"):
            yield from self._object(is_doubtful)
            return
        self._begin(name := found["name"], is_doubtful)
        if syntax.quote:
            yield from self._values.members(syntax.tail[0])
        elif (yield from self._scanner.match(rf"{GAP}\{{")):
            yield from self._values.members("}")
        else:
            tagged = TaggedArguments(self._scanner, self._write, syntax, self._patterns)
            yield from tagged.read(self._tools.shape(name))
        self._end()

    def _object(self, is_doubtful: bool) -> Reading[None]:
        """A call that is a JSON object, with its keys in any order."""
        own = {
            field: key for key, field in regex.findall(r'"(\w+)":\s*"?\$(\w+)', self._syntax.call)
        }
        name_key, keys = own.get("name", "name"), {own.get("arguments"), *_ARGUMENTS_KEYS}
        scanner, members, is_read = self._scanner, dict[str, Any](), False
        with contextlib.suppress(MalformedError):  # after the arguments, nothing more is needed
            while (yield from scanner.match(rf"{GAP}[{{,]")):
                key = yield from self._values.key()
                is_due = key in keys and name_key in members and not is_read
                if is_due and (yield from scanner.match(rf"{GAP}\{{")):
                    self._begin(members[name_key], is_doubtful)
                    yield from self._values.members("}")
                    self._end()
                    is_read = True
                else:
                    pieces = list[str]()
                    yield from Values(scanner, pieces.append).value()
                    members[key] = json.loads("".join(pieces))
            yield from scanner.expect(rf"{GAP}\}}")
            if not is_read:
                name = members.pop(name_key, None)
                arguments = self._arguments_among(members, name, keys, set(own.values()))
                self._begin(name, is_doubtful)
                self._write(dumps(arguments))
                self._end()
                is_read = True
        if not is_read:
            raise MalformedError()

    def _arguments_among(
        self, members: dict[str, Any], name: Any, keys: set[str | None], own: set[str]
    ) -> dict[str, Any]:
        """They may come before the name, as a string of JSON, or beside the name."""
        if given := [value for key, value in members.items() if key in keys]:
            value = parse_value(given[0] or "{}") if isinstance(given[0], str | None) else given[0]
            if not isinstance(value, dict):
                raise MalformedError()
            return value
        known = self._tools.shape(str(name)).keys
        if members.keys() - known - own - {"id", "type"}:
            raise MalformedError()
        return {key: value for key, value in members.items() if key in known}
