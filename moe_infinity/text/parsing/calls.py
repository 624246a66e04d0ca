"""Read and write a run of tool calls in a family's syntax."""

import contextlib
import functools
import json
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Any

import regex

from moe_infinity.errors import RequestError
from moe_infinity.text.schemas import TYPES, Budget, Parameters, type_of
from moe_infinity.text.syntax.formats import CallSyntax

FIELD = regex.compile(r"\$(name|arguments|id|index|key|value)")
KEY = r"[^\s<>](?:[^<>\n]*?[^\s<>])??"
BARE_KEY = r'[^\s"{}\[\],:<](?:[^"{}\[\],:<\n]*[^\s"{}\[\],:<])?'
# Where a value may be a string and has no quotes, it is one unless it is spelt so, or is JSON that
# starts with a bracket. Templates write Python's constants too.
SCALARS = {
    "integer": r"-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "true|false|True|False",
    "null": "null|None",
}
BRACKETS = {"array": "[", "object": "{"}
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_FIELDS = {"name": r"(?P<name>[\w.-]++)", "id": r"\w+", "index": r"\d+", "key": f"(?P<key>{KEY})"}
_STEPS = 50_000  # of reading one call's schema

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class UnfinishedError(ValueError):
    """The run ends inside a value, so what seemed to close it may be part of that value."""


def write_calls(syntax: CallSyntax, calls: Sequence[ToolCall]) -> str:
    def written(index: int, call: ToolCall) -> str:
        arguments = _write_arguments(syntax, call.arguments)
        fields = {"name": call.name, "arguments": arguments, "index": index, "id": f"{index:09}"}
        return Template(syntax.call).substitute(fields)

    body = syntax.separator.join(written(*each) for each in enumerate(calls))
    return syntax.opens + syntax.around[0] + body + syntax.around[1] + syntax.closes


def _write_arguments(syntax: CallSyntax, arguments: Mapping[str, Any]) -> str:
    dumps = functools.partial(json.dumps, ensure_ascii=False)
    if (as_text := syntax.text_argument) is None:
        return dumps(arguments)
    return syntax.between_arguments.join(
        Template(as_text).substitute(key=key, value=value)
        if isinstance(value, str)
        else Template(syntax.json_argument or as_text).substitute(key=key, value=dumps(value))
        for key, value in arguments.items()
    )


def read_calls(syntax: CallSyntax, run: str, schemas: Schemas) -> list[ToolCall]:
    """`run` is what lies between `opens` and `closes`. Raises ValueError unless all of it is calls
    of the tools."""
    try:
        calls = _from_json(run) if syntax.is_json else _Reader(syntax, run, schemas).calls()
    except RecursionError:
        raise ValueError("nested too deeply") from None
    except json.JSONDecodeError as error:
        raise UnfinishedError() if _is_in_a_string(error) else error from None
    if not calls or not all(x.name in schemas and isinstance(x.arguments, dict) for x in calls):
        raise ValueError("not calls of these tools")
    return calls


def _is_in_a_string(error: ValueError) -> bool:
    return str(error).startswith("Unterminated string")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} cannot be passed on as JSON")
    return number


_JSON = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)


def _from_json(run: str) -> list[ToolCall]:
    value, calls = _JSON.decode(run), []
    for each in value if isinstance(value, list) else [value]:
        if not isinstance(each, dict) or not isinstance(each.get("name"), str):
            raise ValueError("not a call")
        given: Any = each.get("arguments", each.get("parameters", {}))
        if each.keys() - {"name", "id", "type"} and not each.keys() & {"arguments", "parameters"}:
            raise ValueError("its arguments would be lost")
        calls.append(
            ToolCall(each["name"], _JSON.decode(given) if isinstance(given, str) else given)
        )
    return calls


class _Tool:
    """What a schema says of the arguments. One that cannot be read says nothing."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        try:
            self._parameters = Parameters(schema, Budget(_STEPS))
        except RequestError:
            self._parameters = Parameters({}, Budget(_STEPS))
        objects = self._parameters.objects
        self._keys = {key for each in objects for key in each.keys}
        self._is_open = not self._keys or any(each.invites_other_keys for each in objects)

    def takes(self, key: str) -> bool:
        return self._is_open or key in self._keys

    def types(self, key: str) -> frozenset[str]:
        with contextlib.suppress(RequestError):
            return self._parameters.types(key) or TYPES
        return TYPES


class _Reader:
    """Goes through a run from left to right, so that markup inside a value stays in the value."""

    def __init__(self, syntax: CallSyntax, run: str, schemas: Schemas) -> None:
        self._syntax, self._schemas, self._text, self._at = syntax, schemas, run, 0
        head, _, tail = syntax.call.partition("$arguments")
        self._head, self._tail = syntax.head_pattern or _pattern(head), _pattern(tail)
        self._between = _pattern(syntax.between)

    def calls(self) -> list[ToolCall]:
        calls = []
        while not self._take(r"\Z"):
            self._take(self._between)
            name = self._expect(self._head)["name"]
            calls.append(ToolCall(name, self._arguments(self._schemas.get(name, {}))))
            self._expect(self._tail)
        return calls

    def _take(self, pattern: str) -> Any:
        """And any white space before it."""
        if match := regex.match(rf"\s*+(?:{pattern})", self._text, pos=self._at):
            self._at = match.end()
        return match

    def _expect(self, pattern: str) -> Any:
        if not (match := self._take(pattern)):
            raise ValueError("not a call")
        return match

    def _json(self) -> Any:
        self._take("")
        value, self._at = _JSON.raw_decode(self._text, self._at)
        return value

    def _arguments(self, schema: Mapping[str, Any]) -> Any:
        syntax = self._syntax
        if syntax.quote:
            body, brace, rest = self._text[self._at :].rpartition("}")
            as_json = _with_json_quotes(f"{{{body}{brace}{rest}", syntax.quote)
            self._at += len(body)
            return _JSON.decode(as_json)
        if syntax.text_argument is None:
            return self._json()
        tool, arguments = _Tool(schema), dict[str, Any]()
        while True:
            if match := self._take(_opener(syntax.text_argument)):
                types = frozenset({"string"}) if syntax.json_argument else tool.types(match["key"])
            elif syntax.json_argument and (match := self._take(_opener(syntax.json_argument))):
                types = TYPES - {"string"}
            else:
                return arguments
            arguments[match["key"]] = self._value(types, tool, {*arguments, match["key"]})

    def _value(self, types: frozenset[str], tool: _Tool, given: Container[str]) -> Any:
        after, start = self._syntax.closes_text, self._at
        brackets = tuple(BRACKETS[each] for each in types & BRACKETS.keys())
        is_cut = False
        if "string" not in types or self._text.startswith(brackets, start):
            try:
                value = self._json()
                if self._take(_pattern(after)):
                    return value
            except ValueError as error:
                is_cut = _is_in_a_string(error)
            self._at = start
        if is_cut and "string" not in types:
            raise UnfinishedError()
        return _typed(self._up_to_its_end(after, tool, given), types)

    def _up_to_its_end(self, after: str, tool: _Tool, given: Container[str]) -> str:
        """A model may forget to close a value. Then it ends where the next argument begins, or
        with its call."""
        syntax, start = self._syntax, self._at
        forms = filter(None, (syntax.text_argument, syntax.json_argument))
        ends = [f"(?P<closer>{regex.escape(after.strip())})", *(_opener(x) for x in forms)]
        if self._tail:
            ends.append(rf"(?P<last>{self._tail}\s*+(?:\Z|{self._head}))")
        if syntax.one_per_run:
            ends.append(f"(?P<other>{_pattern(syntax.closes + syntax.opens)})")
        for match in regex.finditer("|".join(ends), self._text, pos=start, concurrent=True):
            found, text = match.groupdict(), self._text[start : match.start()]
            if found.get("other"):
                raise ValueError("the next call begins inside this one")
            if found["closer"]:
                self._at = match.end()
                return text.removesuffix("\n" * after.startswith("\n"))
            if found.get("last") or (tool.takes(found["key"]) and found["key"] not in given):
                self._at = match.start()
                return text.removesuffix("\n" * after.endswith("\n"))
        raise UnfinishedError()


def _typed(text: str, types: frozenset[str]) -> Any:
    """Where the markup does not say whether a value is JSON, its schema decides."""
    bare = text if "string" in types else text.strip()
    try:
        value = _JSON.decode(_PYTHON.get(bare, bare))
    except ValueError:
        return text
    if "string" not in types:
        return value
    is_scalar = any(regex.fullmatch(SCALARS[each], text) for each in types & SCALARS.keys())
    is_nested = type_of(value) in types and text.startswith(tuple(BRACKETS.values()))
    return value if is_scalar or is_nested else text


def _with_json_quotes(text: str, quote: str) -> str:
    """JSON, from its dialect with bare keys and `quote` around strings."""

    def replaced(match: Any) -> str:
        if match["open"]:
            raise UnfinishedError()
        string = match["key"] or match["string"]
        return str(match[0]) if string is None else json.dumps(string)

    quote = regex.escape(quote)
    pattern = (
        rf'{quote}(?P<string>.*?){quote}|(?P<open>{quote})|"(?:\\.|[^"\\])*+"?'
        rf"|(?<=[{{,])\s*+(?P<key>{BARE_KEY})\s*(?=:)"
    )
    return str(regex.sub(pattern, replaced, text, flags=regex.S))


def _opener(argument: str) -> str:
    """For all that comes before the value, which loses only the template's own white space."""
    before = argument.partition("$value")[0]
    return _pattern(before) + r"\n?" * before.endswith("\n")


@functools.cache
def _pattern(template: str) -> str:
    """White space is free between tags and fields."""
    pieces: list[str] = []
    for at, part in enumerate(FIELD.split(template)):
        words = filter(None, regex.split(r"\s+|(?<=>)(?=<)", part))
        pieces += [_FIELDS[part]] if at % 2 else map(regex.escape, words)
    return r"\s*+".join(pieces)
