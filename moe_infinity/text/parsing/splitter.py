"""Tell an answer's reasoning, content and tool calls apart, as its text arrives."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import regex

from moe_infinity.text.parsing.calls import CallReader, Piece
from moe_infinity.text.parsing.patterns import GAP, patterns_of
from moe_infinity.text.parsing.scanner import END, Reading, Scanner, has
from moe_infinity.text.parsing.tools import Tools
from moe_infinity.text.syntax.formats import Format

Kind = Literal["content", "reasoning", "markup"]
Ending = Literal["stop", "length"] | None  # None while there is more to come

_BEGUN_TAG = regex.compile(r"\s*[<\[\]].{3}", regex.S)


class Span(NamedTuple):
    """Calls are markup."""

    kind: Kind
    text: str
    pieces: Sequence[Piece] = ()


class Splitter(Protocol):
    def feed(self, text: str, ending: Ending = None) -> list[Span]:
        """The spans add up to the text, and to the same reading wherever that is split."""


class FormatSplitter:
    """A `Splitter`."""

    def __init__(self, format: Format, tools: Tools, reasons: bool) -> None:
        """`reasons` says that the prompt has opened the reasoning."""
        self._format, self._tools = format, tools
        self._patterns, self._scanner = patterns_of(format, bool(tools)), Scanner()
        self._calls = CallReader(
            self._scanner, format.calls, self._patterns.calls, tools, self._give_call
        )
        self._kind: Kind = "content"
        self._spans, self._given, self._next_try = list[Span](), 0, 0
        self._reading = self._answer(reasons)

    def feed(self, text: str, ending: Ending = None) -> list[Span]:
        scanner = self._scanner
        scanner.add(text + END * (ending == "stop"))
        if ending or len(scanner.text) >= self._next_try:
            next(self._reading, None)
            # Undecided text is searched again at each try, so much of it makes them rare.
            self._next_try = len(scanner.text) + (len(scanner.text) - scanner.at) // 64
        if self._calls.is_in_call:
            self._give("markup")
        if ending == "length":
            self._cut()
        spans, self._spans = self._spans, []
        return spans

    def _cut(self) -> None:
        """What was held back is undecided for good."""
        held, self._scanner.at = self._scanner.text[self._given :], len(self._scanner.text)
        is_markup = bool(_BEGUN_TAG.match(held))
        if self._kind == "reasoning" and self._format.reasoning:
            is_markup &= self._format.reasoning.closes.startswith(held)
        self._give("markup" if is_markup or self._calls.is_in_call else self._kind)

    def _give(self, kind: Kind, pieces: Sequence[Piece] = ()) -> None:
        """All up to where the scanner is."""
        text, self._given = self._scanner.text[self._given : self._scanner.at], self._scanner.at
        if text or pieces:
            self._spans.append(Span(kind, text, pieces))

    def _give_call(self, piece: Piece) -> None:
        self._give("markup", [piece])

    def _say(self, _: str) -> None:
        self._give(self._kind)

    def _answer(self, reasons: bool) -> Reading[None]:
        scanner, patterns, may_begin = self._scanner, self._patterns, True
        if reasons:
            yield from self._reasoning()
        while True:
            found = may_begin and (yield from scanner.match(patterns.at_start))
            found = found or (yield from scanner.until(patterns.in_content, self._say))
            if has(found, "calls"):
                may_begin = yield from self._calls.run(found)
                self._give("markup" if may_begin else "content")
                continue
            self._give("markup")
            if has(found, "end"):
                return
            if has(found, "thought"):
                yield from self._reasoning()
            may_begin = not has(found, "content")

    def _reasoning(self) -> Reading[None]:
        self._kind, pattern = "reasoning", self._patterns.in_reasoning
        while has(found := (yield from self._scanner.until(pattern, self._say)), "calls"):
            if pieces := (yield from self._last_calls(found)):
                self._give("markup", pieces)
            self._give("reasoning")
        self._give("markup")
        self._kind = "content"

    def _last_calls(self, found: Any) -> Reading[list[Piece]]:
        """Calls inside the reasoning are only drafts, unless nothing follows them."""
        scanner, patterns, pieces = self._scanner, self._patterns, list[Piece]()
        reader = CallReader(scanner, self._format.calls, patterns.calls, self._tools, pieces.append)
        are_calls = yield from reader.run(found)
        if closer := regex.search(
            patterns.closes, scanner.text, pos=found.start(), endpos=scanner.at
        ):
            scanner.at = closer.start()
            return []
        is_last = f"(?P<stop>){GAP}(?:{patterns.closes}{GAP})?{END}"
        return pieces if are_calls and (yield from scanner.match(is_last)) else []
