"""What a server answers."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

INVALID_JSON = "INVALID_JSON"


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    text: str
    logprob: float
    rank: int
    raw: bytes = b""  # the token's own, which may be part of a character


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]  # if they are malformed, their text under the key INVALID_JSON
    id: str  # to send its result back with


@dataclass(frozen=True)
class ToolCallDelta:
    """What is new of a call that is being written."""

    index: int  # among its answer's calls
    id: str
    name: str | None  # with the first
    arguments: str  # these add up to JSON, unless the call is malformed or cut off


@dataclass(frozen=True)
class PromptProgress:
    """How far a prompt has been computed. All but the last are llama.cpp's fields."""

    total: int
    cache: int
    processed: int  # the cached tokens too
    time_ms: int
    time_left_ms: int | None  # at its speed so far, once it has one


@dataclass(frozen=True)
class Completion:
    """A whole answer or, when streaming, its next piece."""

    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop", "length" or "tool_calls", with the last piece
    prompt_tokens: int
    index: int = 0  # which of `n` choices
    logprobs: list[list[TokenLogprob]] | None = None  # for each token: its own, then the top ones
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None  # the one that ended it
    cached_tokens: int = field(default=0, compare=False)  # of the prompt
    # These come with the first piece, if they were asked for. The first token's logprob is NaN.
    prompt_text: str = ""
    prompt_logprobs: list[list[TokenLogprob]] | None = None
    # Only when streaming. A call is also among `tool_calls`, in the piece in which it ends.
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list)
    # With `return_progress`, pieces that have nothing else come before the first token.
    prompt_progress: PromptProgress | None = None


@dataclass(frozen=True)
class Tokenized:
    token_ids: list[int]
    text: str  # with its special tokens
    max_model_len: int


def join(chunks: Iterable[Completion]) -> list[Completion]:
    """Each choice's whole answer, from its pieces."""
    pieces: dict[int, list[Completion]] = {}
    for chunk in chunks:
        if not chunk.prompt_progress:
            pieces.setdefault(chunk.index, []).append(chunk)
    return [
        replace(
            parts[0],
            text="".join(part.text for part in parts),
            token_ids=[token for part in parts for token in part.token_ids],
            finish_reason=parts[-1].finish_reason,
            stop_string=parts[-1].stop_string,
            logprobs=None
            if parts[0].logprobs is None
            else [step for part in parts for step in part.logprobs or ()],
            reasoning="".join(part.reasoning for part in parts),
            tool_calls=[call for part in parts for call in part.tool_calls],
            tool_call_deltas=[],
        )
        for _, parts in sorted(pieces.items())
    ]


def by_text(step: Iterable[TokenLogprob]) -> dict[str, float]:
    """Of tokens that are spelled alike, such as parts of characters, the likeliest."""
    best: dict[str, float] = {}
    for entry in step:
        best[entry.text] = max(entry.logprob, best.get(entry.text, entry.logprob))
    return best
