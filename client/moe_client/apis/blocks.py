"""What Responses and Messages share: an answer is blocks of reasoning, text and calls."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from moe_client.apis.base import ApiError, Body, Json, Writer, new_id, unsupported
from moe_client.results import Completion, ToolCall


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call: ToolCall | None = None
    text: str = ""  # so far; for a call, its arguments

    def __post_init__(self) -> None:
        self.id = new_id("")


class BlockWriter(Writer):
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.last: Completion | None = None
        self.tokens = self.reasoning_tokens = 0

    def feed(self, chunk: Completion) -> Iterator[Json]:
        is_first, self.last = self.last is None, chunk
        if is_first:
            yield from self.begun()
        self.tokens += len(chunk.token_ids)
        self.reasoning_tokens = self.tokens if chunk.reasoning else self.reasoning_tokens
        yield from self._add(Block("reasoning", len(self.blocks)), chunk.reasoning)
        yield from self._add(Block("text", len(self.blocks)), chunk.text)
        for call in chunk.tool_calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            yield from self._add(Block("call", len(self.blocks), call), arguments)

    def _add(self, block: Block, text: str) -> Iterator[Json]:
        if not text:
            return
        if block.call or not self.blocks or self.blocks[-1].kind != block.kind:
            yield from self._close()
            self.blocks.append(block)
            yield from self.opened(block)
        self.blocks[-1].text += text
        yield self.grew(self.blocks[-1], text)

    def _close(self) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])

    def finish(self) -> Iterator[Json]:
        yield from self._close()
        yield from self.ended()

    def begun(self) -> Iterator[Json]:
        raise NotImplementedError

    def opened(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def grew(self, block: Block, text: str) -> Json:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def ended(self) -> Iterator[Json]:
        raise NotImplementedError

    def answer(self) -> Json:
        """As far as it has come."""
        raise NotImplementedError


class BlockBody(Body):
    needs_pieces = True

    def writer(self) -> BlockWriter:
        raise NotImplementedError

    def parameters(self) -> Json:
        if (parameters := super().parameters()).get("n", 1) != 1:
            raise unsupported("n", "n")
        return parameters | {"fit_max_tokens": True}

    def whole(self, chunks: Sequence[Completion]) -> Json:
        writer = self.writer()
        for chunk in chunks:
            list(writer.feed(chunk))
        return writer.answer()


def text_of(content: Any) -> str:
    """Text, or parts of it."""
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if not part["type"].endswith("text"):
            raise unsupported(f"content of type {part['type']!r}")
    return "\n".join(part["text"] for part in content)


def assistant_turn(turns: list[Json]) -> Json:
    """The one that is being put together."""
    if not turns or turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant", "content": "", "reasoning": "", "tool_calls": []})
    return turns[-1]


@contextlib.contextmanager
def reading(field: str) -> Iterator[None]:
    """A part of the wrong shape is the client's error."""
    try:
        yield
    except KeyError as key:
        raise ApiError(400, f"{field}: a part lacks {key}", param=field) from None
    except (TypeError, AttributeError) as error:
        raise ApiError(400, f"{field}: a part has the wrong type ({error})", param=field) from None
