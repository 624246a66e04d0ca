"""Write tool calls in a family's syntax."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moe_infinity.text.schemas import type_of
from moe_infinity.text.syntax.formats import CallSyntax
from moe_infinity.text.syntax.markup import fill

dumps = functools.partial(json.dumps, ensure_ascii=False)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def write_calls(syntax: CallSyntax, calls: Sequence[ToolCall]) -> str:
    def written(index: int, call: ToolCall) -> str:
        arguments = _arguments(syntax, call.arguments)
        return fill(syntax.call, name=call.name, arguments=arguments, index=index, id=f"{index:09}")

    body = syntax.between.join(written(*each) for each in enumerate(calls))
    return syntax.opens + body + syntax.closes


def _arguments(syntax: CallSyntax, arguments: Mapping[str, Any]) -> str:
    if syntax.text_argument is None:
        return dumps(arguments)
    return syntax.between_arguments.join(_argument(syntax, *each) for each in arguments.items())


def _argument(syntax: CallSyntax, key: str, value: Any) -> str:
    assert syntax.text_argument is not None
    if isinstance(value, str) and not syntax.is_python:
        guarded = syntax.guarded_argument if "<" in value else None
        return fill(guarded or syntax.text_argument, key=key, value=value)
    text = dumps(value)
    if syntax.item and value and isinstance(value, list | dict):
        pairs = value.items() if isinstance(value, dict) else [(syntax.item, x) for x in value]
        text = "".join(_argument(syntax, *each) for each in pairs)
    kind = type_of(value).replace("integer", "number")
    return fill(syntax.json_argument or syntax.text_argument, key=key, value=text, type=kind)
