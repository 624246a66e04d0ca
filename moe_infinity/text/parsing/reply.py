"""Tell an answer's reasoning, content and tool calls apart, as its text arrives."""

import contextlib
import functools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import regex

from moe_infinity.text.parsing.calls import Schemas, ToolCall, UnfinishedError, read_calls
from moe_infinity.text.syntax.formats import Format

Kind = Literal["content", "reasoning", "markup", "noise"]


class Span(NamedTuple):
    """Markup sets reasoning or calls apart, with the white space after it. Noise means nothing."""

    kind: Kind
    text: str
    calls: Sequence[ToolCall] = ()


@dataclass
class Reply:
    """An answer, or what is new of it."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@functools.cache
def _delimiters(format: Format, with_calls: bool) -> dict[Kind, Any]:
    """What ends content, and what ends reasoning."""
    opens, closes = {}, ""
    if reasoning := format.reasoning:
        opens["reasoning"] = reasoning.pattern or rf"\A\s*{regex.escape(reasoning.opens)}"
        closes = regex.escape(reasoning.closes)
        if reasoning.noise:
            opens["noise"] = reasoning.noise
    if with_calls:
        calls = format.calls
        opens["calls"] = calls.opens_pattern or "|".join(map(regex.escape, calls.openers))
    return {
        "content": regex.compile("|".join(f"(?P<{k}>{v})" for k, v in opens.items()) or "(?!)"),
        "reasoning": regex.compile(f"(?P<content>{closes})"),
    }


class Splitter:
    """Its spans add up to the text. A run of calls is one span, and is content unless it parses."""

    def __init__(self, format: Format, schemas: Schemas, reasons: bool) -> None:
        """`reasons` says that the prompt has opened the reasoning."""
        self._syntax, self._schemas = format.calls, schemas
        self._delimiters = _delimiters(format, bool(schemas))
        self._kind: Kind = "reasoning" if reasons else "content"
        self._after_markup = reasons
        self._text, self._at = "", 0  # what is before `_at` has been given
        self._run: int | None = None  # where the open one begins, after its opener
        self._searched = 0  # for its closer

    def feed(self, text: str, *, last: bool = False) -> Iterator[Span]:
        self._text += text
        while self._run is None or (yield from self._close_run(self._run, last)):
            delimiter = self._delimiters[self._kind]
            match = delimiter.search(self._text, self._at, partial=not last)
            yield from self._say(match.start() if match else len(self._text))
            if not match or match.partial:
                return
            if match.lastgroup == "calls":
                self._run = self._searched = match.end()
            elif match.lastgroup == "noise":
                yield self._span("noise", match.end())
            else:
                self._kind = match.lastgroup
                yield self._span("markup", match.end())

    def _span(self, kind: Kind, end: int, calls: Sequence[ToolCall] = ()) -> Span:
        text, self._at = self._text[self._at : end], end
        self._after_markup = kind == "markup" or (kind == "noise" and self._after_markup)
        return Span(kind, text, calls)

    def _say(self, end: int) -> Iterator[Span]:
        if self._after_markup:
            start = end - len(self._text[self._at : end].lstrip())
            if start > self._at:
                yield self._span("markup", start)
        if end > self._at:
            yield self._span(self._kind, end)

    def _close_run(self, start: int, last: bool) -> Generator[Span, None, bool]:
        """Returns whether it is over."""
        text, closes = self._text, self._syntax.closes
        try:
            calls, end = self._read_run(start, last)
        except UnfinishedError:
            if not last:
                return False
            calls = []
        except ValueError:
            calls = []
        self._run = None
        if calls:
            yield self._span("markup", end, calls)
        else:
            first = text.find(closes, start) if closes else -1
            yield from self._say(len(text) if first < 0 else first + len(closes))
        return True

    def _read_run(self, start: int, last: bool) -> tuple[list[ToolCall], int]:
        """Its calls, and where it ends."""
        text, syntax = self._text, self._syntax
        while syntax.closes and (at := text.find(syntax.closes, self._searched)) >= 0:
            self._searched = at + len(syntax.closes)
            with contextlib.suppress(UnfinishedError):
                return read_calls(syntax, text[start:at], self._schemas), self._searched
        self._searched = max(self._searched, len(text) - len(syntax.closes))
        if not last or syntax.needs_closing:
            raise UnfinishedError()
        return read_calls(syntax, text[start:], self._schemas), len(text)


class ContentFinder:
    """A `Split`: stop strings apply to content, and not to reasoning or calls."""

    def __init__(
        self, format: Format, schemas: Schemas, reasons: bool, hidden: Sequence[str]
    ) -> None:
        """`hidden` is markup that was decoded only for this."""
        self._splitter, self._hidden = Splitter(format, schemas, reasons), hidden

    def __call__(self, text: str, last: bool) -> Iterator[tuple[str, bool]]:
        for kind, part, _ in self._splitter.feed(text, last=last):
            for markup in self._hidden:
                part = part.replace(markup, "")
            yield part, kind == "content"


class ReplyParser:
    """What it returns adds up to the same reply wherever the text is split.

    White space that only sets reasoning or calls apart is dropped. A call is given once it is
    whole.
    """

    def __init__(self, format: Format, schemas: Schemas, most_calls: int, reasons: bool) -> None:
        self.calls = 0
        self._splitter, self._most_calls = Splitter(format, schemas, reasons), most_calls
        self._is_plain = not (schemas or format.reasoning)
        self._held = Span("content", "")  # white space that may be dropped

    def feed(self, text: str, *, last: bool = False) -> Reply:
        if self._is_plain:
            return Reply(text)
        reply = Reply()
        for span in self._splitter.feed(text, last=last):
            if span.kind == "content":
                reply.content += self._release(span)
            elif span.kind == "reasoning":
                reply.reasoning += self._release(span)
            elif span.kind == "markup":
                reply.tool_calls += (calls := span.calls[: self._most_calls - self.calls])
                self.calls += len(calls)
                self._held = Span("content", "")
        if last and self._held.kind == "content":
            reply.content += self._held.text
        return reply

    def _release(self, span: Span) -> str:
        text = self._held.text + span.text
        kept = text.rstrip()
        self._held = Span(span.kind, text[len(kept) :])
        return kept
