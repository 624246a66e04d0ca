"""What Responses and Messages share: an answer is blocks of reasoning, text and calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from moe_client.apis.base import Body, Json, Writer, new_id, unsupported
from moe_client.results import Completion, ToolCall


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""  # of a call's tool
    call_id: str = ""
    call: ToolCall | None = None  # once it has ended
    text: str = ""  # so far; for a call, its arguments

    def __post_init__(self) -> None:
        self.id = new_id("")

    @property
    def is_cut(self) -> bool:
        return self.kind == "call" and self.call is None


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
        ended, deltas = {call.id: call for call in chunk.tool_calls}, chunk.tool_call_deltas
        if self.blocks and self.blocks[-1].call_id in ended:
            self.blocks[-1].call = ended[self.blocks[-1].call_id]
        yield from self._grow("".join(x.arguments for x in deltas if x.name is None))
        yield from self._say("reasoning", chunk.reasoning)
        yield from self._say("text", chunk.text)
        for delta in deltas:
            if delta.name:
                yield from self._open(Block("call", len(self.blocks), delta.name, delta.id))
                self.blocks[-1].call = ended.get(delta.id)
                yield from self._grow(delta.arguments)

    def _say(self, kind: Literal["reasoning", "text"], text: str) -> Iterator[Json]:
        if text and (not self.blocks or self.blocks[-1].kind != kind):
            yield from self._open(Block(kind, len(self.blocks)))
        yield from self._grow(text)

    def _open(self, block: Block) -> Iterator[Json]:
        yield from self._close()
        self.blocks.append(block)
        yield from self.opened(block)

    def _grow(self, text: str) -> Iterator[Json]:
        if text:
            self.blocks[-1].text += text
            yield from self.grew(self.blocks[-1], text)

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

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def ended(self) -> Iterator[Json]:
        raise NotImplementedError

    def answer(self) -> Json:
        """As far as it has come, without a call that is cut off."""
        raise NotImplementedError


class BlockBody(Body):
    needs_pieces = True

    def writer(self) -> BlockWriter:
        raise NotImplementedError

    def parameters(self) -> Json:
        if (parameters := super().parameters()).get("n", 1) != 1:
            raise unsupported("n", "n")
        return parameters

    def whole(self, chunks: Sequence[Completion]) -> Json:
        writer = self.writer()
        for chunk in chunks:
            list(writer.feed(chunk))
        return writer.answer()


def assistant_turn(turns: list[Json]) -> Json:
    """The one that is being put together."""
    if not turns or turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant", "content": [], "reasoning": "", "tool_calls": []})
    return turns[-1]
