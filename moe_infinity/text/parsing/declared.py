"""Read answers by a checkpoint's own `response_template`, with transformers' parser."""

import contextlib
import json
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from moe_infinity.text.parsing.calls import Piece
from moe_infinity.text.parsing.splitter import Ending, Kind, Span
from moe_infinity.text.parsing.tools import Tools
from moe_infinity.text.syntax.writing import dumps
from moe_infinity.text.turns import REASONING_KEYS

_KINDS: dict[str, Kind] = {"content": "content", **dict.fromkeys(REASONING_KEYS, "reasoning")}
_ERRORS = ValueError, KeyError, TypeError, AttributeError, RecursionError


class DeclaredSplitter:
    """A `Splitter`. It gives a call once that is whole. From a part that the template cannot read,
    the rest is content."""

    def __init__(self, template: str, tools: Tools, prompt: str) -> None:
        self._tools, self._held, self._in_call = tools, "", False
        listed: Any = [{"name": name, "parameters": x} for name, x in tools.schemas.items()]
        self._parser: Any = ResponseParser(spec := json.loads(template), "", tools=listed)
        with contextlib.suppress(*_ERRORS):  # a message that is continued may hold anything
            self._parser = ResponseParser(spec, prompt, tools=listed)

    def feed(self, text: str, ending: Ending = None) -> list[Span]:
        self._held += text
        spans: list[Span] = []
        try:
            if self._parser:
                for event in self._parser.feed(text):
                    spans += self._spans(event)
                if ending == "stop" or (ending and not self._in_call):
                    for event in self._parser.finalize()[1]:
                        spans += self._spans(event)
        except _ERRORS:
            self._parser = None
        if ending or not self._parser:
            spans.append(self._take("markup" if self._parser else "content", len(self._held)))
        return spans

    def _take(self, kind: Kind, length: int) -> Span:
        text, self._held = self._held[:length], self._held[length:]
        return Span(kind, text)

    def _spans(self, event: dict[str, Any]) -> list[Span]:
        if event["field"] == "tool_calls":
            self._in_call = event["type"] != "region_close"
            return [] if self._in_call else self._calls(event["value"])
        if event["type"] != "region_chunk" or (at := self._held.find(event["text"])) < 0:
            return []
        kind = _KINDS.get(event["field"], "markup")
        return [*[self._take("markup", at)] * bool(at), self._take(kind, len(event["text"]))]

    def _calls(self, value: Any) -> list[Span]:
        pieces = []
        for each in value if isinstance(value, list) else [value]:
            call = each.get("function", each)
            name, arguments = call["name"], call.get("arguments", {})
            if not (self._tools and isinstance(name, str) and self._tools.allow(name, False)):
                raise ValueError("not a call that may be made")
            text = arguments if isinstance(arguments, str) else dumps(arguments)
            pieces.append(Piece(name, text, is_last=True))
        return [Span("markup", "", pieces)]
