"""OpenAI's request bodies, and the shapes of their answers."""

import itertools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from moe_client import Completion
from moe_client.results import TokenLogprob
from moe_client.wire import Prompt

# What these mean is not implemented, so only the value that asks for nothing is let through.
_NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "store": False,
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
}


class StreamOptions(BaseModel):
    include_usage: bool = False


class Body(BaseModel):
    """Any other field is a sampling parameter, which the engine checks."""

    model_config = ConfigDict(extra="allow")
    id_prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # `object` of a whole answer, and of a chunk

    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def parameters(self) -> dict[str, Any]:
        extra = self.model_extra or {}
        return {k: v for k, v in extra.items() if v is not None and v != _NEUTRAL.get(k)}

    def choice(self, part: Completion, offset: int | None) -> dict[str, Any]:
        """`offset` is None for a whole answer, and else counts the characters already streamed."""
        raise NotImplementedError

    def opening(self) -> Mapping[str, Any] | None:
        """What a stream sends for each choice before its text."""
        return None


class CompletionBody(Body):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")

    prompt: str | list[int] | list[str] | list[list[int]] = Field(union_mode="smart")

    def prompts(self) -> list[Prompt]:
        several = (
            isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        )
        return list(self.prompt) if several else [self.prompt]  # type: ignore[arg-type, list-item]

    def choice(self, part: Completion, offset: int | None) -> dict[str, Any]:
        if part.logprobs is None:
            return {"text": part.text, "logprobs": None}
        tokens = [step[0].text for step in part.logprobs]
        starts = itertools.accumulate(map(len, tokens), initial=offset or 0)
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [step[0].logprob for step in part.logprobs],
            "top_logprobs": [
                {entry.text: entry.logprob for entry in step} for step in part.logprobs
            ],
            "text_offset": list(starts)[:-1],
        }
        return {"text": part.text, "logprobs": logprobs}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: str
    content: str | list[TextPart]

    def plain(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(parts)}


class ChatBody(Body):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def prompts(self) -> list[Prompt]:
        return [[message.plain() for message in self.messages]]

    def parameters(self) -> dict[str, Any]:
        parameters = {"max_tokens": None} | super().parameters()
        if self.max_completion_tokens is not None:
            parameters["max_tokens"] = self.max_completion_tokens
        if self.logprobs or self.top_logprobs:
            parameters["logprobs"] = self.top_logprobs or 0
        return parameters

    def choice(self, part: Completion, offset: int | None) -> dict[str, Any]:
        logprobs = None
        if part.logprobs is not None:
            logprobs = {"content": [self._step(step) for step in part.logprobs]}
        if offset is None:
            return {"message": {"role": "assistant", "content": part.text}, "logprobs": logprobs}
        return {"delta": {"content": part.text}, "logprobs": logprobs}

    def opening(self) -> Mapping[str, Any]:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def _step(self, step: list[TokenLogprob]) -> dict[str, Any]:
        best = sorted(step, key=lambda entry: entry.rank)[: self.top_logprobs or 0]
        return _token(step[0]) | {"top_logprobs": [_token(entry) for entry in best]}


def _token(entry: TokenLogprob) -> dict[str, Any]:
    return {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.text.encode())}
