"""A request's tools as plain functions, which is all that a chat template knows; and back."""

import functools
import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass

from moe_client.apis.base import Json
from moe_client.results import INVALID_JSON, ToolCall

log = logging.getLogger(__name__)

_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_INPUT_OPENS = '{"input": "'
_STRING = re.compile(r'(?:[^"\\]|\\.)*+')


def leave_out(tool: Json) -> None:
    _warn_once(f"{tool['type']!r:.60}")


@functools.lru_cache(64)
def _warn_once(kind: str) -> None:
    """Agents send such tools with every request."""
    log.warning("Tools of type %s are left out: their provider's servers would run them", kind)


@dataclass(frozen=True)
class Origin:
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes one text, and no JSON


def full_name(tool: Json) -> str:
    """Of a tool, a call or a choice."""
    return ".".join(filter(None, (tool.get("namespace"), tool["name"])))


class Toolbox:
    """Tools are in the shape of OpenAI's Responses."""

    def __init__(self, tools: Iterable[Json]) -> None:
        self.functions: list[Json] = []
        self._origins: dict[str, Origin] = {}
        for tool in tools:
            if tool["type"] == "namespace":
                for inner in tool["tools"]:
                    texts = filter(None, (tool.get("description"), inner.get("description")))
                    self._add(inner | {"namespace": tool["name"], "description": "\n".join(texts)})
            else:
                self._add(tool)

    def _add(self, tool: Json) -> None:
        if tool["type"] not in ("function", "custom"):
            leave_out(tool)
            return
        name, is_custom = full_name(tool), tool["type"] == "custom"
        function = {key: tool.get(key) for key in ("description", "parameters", "strict")}
        if is_custom:
            function = {"description": _described(tool), "parameters": _INPUT}
        self.functions.append({"type": "function", "function": {"name": name} | function})
        self._origins[name] = Origin(tool["name"], tool.get("namespace"), is_custom)

    def origin(self, name: str) -> Origin:
        """A model may leave a namespace out."""
        alike = [each for each in self._origins.values() if each.name == name]
        return self._origins.get(name) or (alike[0] if len(alike) == 1 else Origin(name))


def _described(tool: Json) -> str:
    text, format = tool.get("description") or "", tool.get("format") or {}
    if format.get("type") == "grammar":
        grammar = format.get("grammar") or format  # a chat has it one level down
        text += f"\n\nThe input must match this {grammar['syntax']}:\n{grammar['definition']}"
    return text


def arguments_text(call: ToolCall) -> str:
    """As its deltas add up."""
    return str(call.arguments.get(INVALID_JSON) or json.dumps(call.arguments, ensure_ascii=False))


def custom_input(call: ToolCall) -> str:
    """Empty if the call is malformed: half of a command must not be run."""
    texts = [value for key, value in call.arguments.items() if key != INVALID_JSON]
    value = call.arguments.get("input", texts[0] if len(texts) == 1 else "")
    return value if isinstance(value, str) else json.dumps(value)


class CustomInput:
    """A custom tool's text, from its arguments as they come. No delta splits an escape."""

    def __init__(self) -> None:
        self._arguments, self._at = "", len(_INPUT_OPENS)

    def feed(self, arguments: str) -> str:
        self._arguments += arguments
        found = _STRING.match(self._arguments, self._at)
        if not (found and self._arguments.startswith(_INPUT_OPENS)):
            return ""
        self._at = found.end()
        return str(json.loads(f'"{found[0]}"'))
