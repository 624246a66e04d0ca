"""Tell an answer's reasoning, content and tool calls apart, as its text arrives."""

import functools
from dataclasses import dataclass, field
from typing import Any

import regex
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from moe_infinity.text.calls import Schemas, ToolCall, read_calls
from moe_infinity.text.formats import Format


@dataclass
class Reply:
    """An answer, or what is new of it."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@functools.cache
def _template(format: Format, with_calls: bool) -> Any:
    fields: dict[str, dict[str, Any]] = {"content": {}}
    if reasoning := format.reasoning:
        opens = reasoning.pattern or rf"\A\s*{regex.escape(reasoning.opens)}"
        fields["reasoning"] = {"open_pattern": opens, "close": reasoning.closes}
        if reasoning.noise:
            fields["noise"] = {"open_pattern": reasoning.noise, "close_pattern": ""}
    if with_calls:
        calls = format.calls
        opens = calls.opens_pattern or "|".join(map(regex.escape, calls.openers))
        fields["calls"] = {
            "open_pattern": f"(?P<opens>{opens})(?P<closes>)",
            "transform": ["{opens}", "{content}", "{closes}"],
            "content_args": {"strip": False},
        }
        if calls.closes:
            fields["calls"]["close_pattern"] = f"(?P<closes>{regex.escape(calls.closes)})"
    return load_response_template({"start_anchor": "\0", "fields": fields})


class ReplyParser:
    """What it returns adds up to the same reply wherever the text is split.

    White space that only sets reasoning or calls apart is dropped. A call is given once it is
    whole, and a run that does not parse is content.
    """

    def __init__(self, format: Format, schemas: Schemas, most_calls: int, reasons: bool) -> None:
        """`reasons` says that the prompt has opened the reasoning."""
        self.calls = 0
        self._syntax, self._schemas, self._most_calls = format.calls, schemas, most_calls
        self._regions = ResponseParser(_template(format, bool(schemas)), prefix="")
        self._is_plain = not (schemas or format.reasoning)
        self._held = ""  # white space that may be dropped
        self._after_markup = False
        if reasons and format.reasoning:
            self.feed(format.reasoning.opens)

    def feed(self, text: str, *, last: bool = False) -> Reply:
        if self._is_plain:
            return Reply(text)
        reply = Reply()
        for event in self._regions.feed(text):
            self._take(event, reply)
        if last:
            for event in self._regions.finalize()[1]:
                self._take(event, reply)
            reply.content += self._held
        return reply

    def _take(self, event: dict[str, Any], reply: Reply) -> None:
        match event["field"], event["type"]:
            case "content", "region_chunk":
                reply.content += self._release(event["text"])
            case "reasoning", "region_chunk":
                reply.reasoning += self._release(event["text"])
            case "reasoning", _:
                self._held, self._after_markup = "", True
            case "calls", "region_close":
                self._close_run(reply, *event["value"])

    def _close_run(self, reply: Reply, opens: str, run: str, closes: str) -> None:
        try:
            calls = read_calls(self._syntax, run, self._schemas)
        except ValueError:
            reply.content += self._release(opens + run + closes)
            return
        calls = calls[: self._most_calls - self.calls]
        reply.tool_calls += calls
        self.calls += len(calls)
        self._held, self._after_markup = "", True

    def _release(self, text: str) -> str:
        text = text.lstrip() if self._after_markup else self._held + text
        self._after_markup = self._after_markup and not text
        kept = text.rstrip()
        self._held = text[len(kept) :]
        return kept
