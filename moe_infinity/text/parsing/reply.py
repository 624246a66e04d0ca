"""An answer as its client gets it: reasoning, content and tool calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from moe_infinity.text.conversation import arguments_of
from moe_infinity.text.parsing.calls import Piece
from moe_infinity.text.parsing.splitter import Ending, Span, Splitter
from moe_infinity.text.syntax.writing import ToolCall


@dataclass
class CallDelta:
    index: int  # of the call
    name: str | None  # with its first
    arguments: str = ""


@dataclass
class Reply:
    """An answer, or what is new of it. A call is among `tool_calls` once it has ended."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    deltas: list[CallDelta] = field(default_factory=list, compare=False)


class ContentFinder:
    """A `Split`: stop strings apply to content, and not to reasoning or calls."""

    def __init__(self, splitter: Splitter, hidden: Sequence[str]) -> None:
        """`hidden` is markup that was decoded only for this."""
        self._splitter, self._hidden = splitter, hidden

    def __call__(self, text: str, last: bool) -> Iterator[tuple[str, bool]]:
        for kind, part, _ in self._splitter.feed(text, "stop" if last else None):
            for markup in self._hidden:
                part = part.replace(markup, "")
            if part:
                yield part, kind == "content"


class ReplyParser:
    """White space that only sets reasoning or calls apart is dropped."""

    def __init__(self, splitter: Splitter | None, most_calls: int, reasons: bool) -> None:
        """Without a splitter, all is content."""
        self.calls = 0  # that have ended
        self._splitter, self._most_calls, self._after_markup = splitter, most_calls, reasons
        self._held = Span("content", "")  # white space that may be dropped
        self._name, self._arguments = "", list[str]()

    def feed(self, text: str, ending: Ending = None) -> Reply:
        if self._splitter is None:
            return Reply(text)
        reply = Reply()
        for span in self._splitter.feed(text, ending):
            if span.kind == "content":
                reply.content += self._release(span)
            elif span.kind == "reasoning":
                reply.reasoning += self._release(span)
            else:
                self._held, self._after_markup = Span("content", ""), True
            for piece in span.pieces:
                if self.calls < self._most_calls:
                    self._add(reply, piece)
        if ending and self._held.kind == "content":
            reply.content += self._held.text
        return reply

    def _release(self, span: Span) -> str:
        text = span.text.lstrip() if self._after_markup else self._held.text + span.text
        kept = text.rstrip()
        self._held = Span(span.kind, text[len(kept) :])
        self._after_markup &= not text
        return kept

    def _add(self, reply: Reply, piece: Piece) -> None:
        if piece.name:
            self._name, self._arguments = piece.name, []
        if piece.name or (piece.arguments and not reply.deltas):
            reply.deltas.append(CallDelta(self.calls, piece.name))
        if piece.arguments:
            reply.deltas[-1].arguments += piece.arguments
            self._arguments.append(piece.arguments)
        if piece.is_last:
            reply.tool_calls.append(ToolCall(self._name, arguments_of("".join(self._arguments))))
            self.calls += 1


def read_whole(splitter: Splitter, text: str) -> Reply:
    """An answer that has ended, and has one call at most."""
    return ReplyParser(splitter, 1, False).feed(text, "stop")
