"""Where in its answer a prompt leaves the model."""

from dataclasses import dataclass, replace
from typing import Self

from moe_infinity.text.parsing.declared import DeclaredSplitter
from moe_infinity.text.parsing.splitter import FormatSplitter, Splitter
from moe_infinity.text.parsing.tools import Tools
from moe_infinity.text.syntax.formats import Format, ReasoningSyntax
from moe_infinity.text.syntax.markup import tags

TAIL_TOKENS = 128


@dataclass(frozen=True)
class Opening:
    format: Format
    tail: str  # of the prompt
    in_reasoning: bool = False
    in_content: bool = False
    may_reason: bool = False

    @classmethod
    def of(cls, format: Format, tail: str, continues: bool = False) -> Self:
        end, content = tail.rstrip(), format.content
        if continues or (content.opens and end.endswith(content.opens.strip())):
            return cls(format, tail, in_content=True)
        if (syntax := format.reasoning) is None:
            return cls(format, tail)
        if end.endswith(syntax.opens):
            return cls(format, tail, in_reasoning=True, may_reason=True)
        if variant := _variant(syntax, end):
            return cls(replace(format, reasoning=variant), tail, in_reasoning=True, may_reason=True)
        is_closed = end.endswith(syntax.closes) and syntax.closes != content.boundary
        return cls(format, tail, may_reason=not is_closed)

    def splitter(self, tools: Tools) -> Splitter | None:
        """None if an answer can only be content."""
        format = self.format
        if format.declared:
            return DeclaredSplitter(format.declared, tools, self.tail)
        is_plain = not (tools or format.reasoning or format.content.opens)
        return None if is_plain else FormatSplitter(format, tools, self.in_reasoning)


def _variant(syntax: ReasoningSyntax, end: str) -> ReasoningSyntax | None:
    """Some templates have a pair of tags for each effort, such as `<think_fast>`."""
    opens = "".join(tags(end)[-1:])
    is_pair = end.endswith(opens) and opens.startswith(syntax.opens[:-1])
    return ReasoningSyntax(opens, f"</{opens[1:]}") if is_pair else None
