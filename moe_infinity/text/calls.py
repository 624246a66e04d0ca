"""Read and write a run of tool calls in a family's syntax."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Any

import regex
from transformers.utils.chat_parsing.content_parsers import parse_content

from moe_infinity.text.formats import CallSyntax

FIELD = regex.compile(r"\$(name|arguments|id|index|key|value)")
_FIELDS = {
    "name": r"(?P<name>[\w.-]+)",
    "arguments": "(?P<arguments>.*?)",
    "id": r"\w+",
    "index": r"\d+",
    "key": r"(?P<key>[^<>\n]+?)",
    "value": "(?P<value>.*?)",
}
_ANNOTATIONS = {"title", "description", "default", "examples"}
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def is_plain_text(schema: Any) -> bool:
    """Whether an argument is written as it is, with no quotes."""
    is_string = isinstance(schema, dict) and schema.get("type") == "string"
    return is_string and schema.keys() <= {"type", "enum", *_ANNOTATIONS}


def write_calls(syntax: CallSyntax, calls: Sequence[ToolCall]) -> str:
    def written(index: int, call: ToolCall) -> str:
        arguments = _write_arguments(syntax, call.arguments)
        fields = {"name": call.name, "arguments": arguments, "index": index, "id": f"{index:09}"}
        return Template(syntax.call).substitute(fields)

    between = syntax.between
    if syntax.one_per_run:
        between = syntax.closes + between + syntax.opens
    body = between.join(written(*each) for each in enumerate(calls))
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
        calls = _from_json(run) if syntax.is_json else _from_markup(syntax, run, schemas)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not calls or not all(x.name in schemas and isinstance(x.arguments, dict) for x in calls):
        raise ValueError("not calls of these tools")
    return calls


def _loads(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, strict=False, parse_constant=refuse)


def _from_json(run: str) -> list[ToolCall]:
    value, calls = _loads(run), []
    for each in value if isinstance(value, list) else [value]:
        if not isinstance(each, dict) or not isinstance(each.get("name"), str):
            raise ValueError("not a call")
        arguments: Any = each.get("arguments", each.get("parameters", {}))
        calls.append(
            ToolCall(each["name"], _loads(arguments) if isinstance(arguments, str) else arguments)
        )
    return calls


def _from_markup(syntax: CallSyntax, run: str, schemas: Schemas) -> list[ToolCall]:
    call = syntax.call_pattern or _pattern(syntax.call)
    begins, end = syntax.between + FIELD.split(syntax.call)[0], r"\s*\Z"
    if begins and not syntax.one_per_run:  # a call ends where the next one begins
        end = rf"(?:{end}|(?={_pattern(begins)}[\w.-]))"
    calls = []
    for match in _cover(rf"(?:{_pattern(syntax.between)})?\s*{call}{end}", run):
        properties = schemas.get(match["name"], {}).get("properties") or {}
        calls.append(ToolCall(match["name"], _arguments(syntax, match["arguments"], properties)))
    return calls


def _arguments(syntax: CallSyntax, text: str, properties: Mapping[str, Any]) -> Any:
    if syntax.quote:
        dialect = {"unquoted_keys": True, "string_delims": [[syntax.quote] * 2]}
        return parse_content(f"{{{text}}}", "json", dialect)
    if syntax.text_argument is None:
        return _loads(text)
    forms = rf"(?P<text>{_pattern(syntax.text_argument)})"
    if syntax.json_argument:
        forms += "|" + _pattern(syntax.json_argument)
    arguments = {}
    for match in _cover(forms, text):
        key, value = match["key"], match["value"]
        if syntax.json_argument:
            arguments[key] = value if match["text"] else _loads(value)
        else:
            arguments[key] = _typed(value, properties.get(key))
    return arguments


def _typed(text: str, schema: Any) -> Any:
    """Where the markup does not say whether a value is JSON, its schema decides."""
    if is_plain_text(schema):
        return text
    try:
        value = _loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
    types, kind = _types(schema), _TYPES.get(type(value), "null" if value is None else "string")
    fits = kind in types or (kind == "integer" and "number" in types) or "$ref" in types
    return text if "string" in types and not fits else value


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    own = schema.get("type", "$ref" if "$ref" in schema else None)
    choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    return [*(own if isinstance(own, list) else [own]), *(x for c in choices for x in _types(c))]


def _cover(pattern: str, text: str) -> list[Any]:
    """Matches that leave nothing of the text but white space."""
    matches, at, end = [], 0, len(text.rstrip())
    while at < end:
        if not (match := regex.match(pattern, text, regex.S, pos=at, concurrent=True)):
            raise ValueError("not a call")
        matches.append(match)
        at = match.end()
    return matches


@functools.cache
def _pattern(template: str) -> str:
    """White space is free around tags and fields, but a value loses only the template's own."""
    parts, pattern = FIELD.split(template), ""
    for at in range(0, len(parts), 2):
        literal, before, after = parts[at], parts[at - 1 : at], parts[at + 1 : at + 2]
        words = regex.split(r"\s+|(?<=>)(?=<)", literal.strip())
        pattern += r"\n?" * literal.startswith("\n") if before == ["value"] else r"\s*"
        pattern += r"\s*".join(map(regex.escape, words))
        pattern += r"\n?" * literal.endswith("\n") if after == ["value"] else r"\s*"
        pattern += _FIELDS[after[0]] if after else ""
    return pattern
