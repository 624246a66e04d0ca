"""OpenAI's completions and chat completions."""

import itertools
import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from moe_client.apis.base import ApiError, Body, Json, Writer, new_id
from moe_client.results import Completion, TokenLogprob, ToolCall, by_text, join
from moe_client.wire import Prompt


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False  # vLLM's: in every chunk


class _Choices(Body):
    id_prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # `object` of a whole answer, and of a chunk

    stream_options: StreamOptions | None = None

    def choice(self, part: Completion, before: "_Sent | None") -> Json:
        """`before` is None for a whole answer."""
        raise NotImplementedError

    def opening(self) -> Json | None:
        """What a stream sends for each choice before its text."""
        return None

    def head(self) -> Json:
        kind, now = self.kinds[bool(self.stream)], int(time.time())
        return {"id": new_id(self.id_prefix), "object": kind, "created": now, "model": self.model}

    def numbered(self, part: Completion, before: "_Sent | None") -> Json:
        return {
            "index": part.index,
            **self.choice(part, before),
            "finish_reason": part.finish_reason,
        }

    def usage(self, parts: Sequence[Completion], new: int) -> Json:
        return _usage(parts[:: len(parts) // len(self.prompts())], new)  # whatever `n` is

    def whole(self, chunks: Sequence[Completion]) -> Json:
        parts = join(chunks)
        usage = self.usage(parts, sum(len(part.token_ids) for part in parts))
        return self.head() | {"choices": [self.numbered(x, None) for x in parts], "usage": usage}

    def writer(self) -> Writer:
        return _ChoiceWriter(self)


def _usage(prompts: Sequence[Completion], new: int) -> Json:
    length = sum(each.prompt_tokens for each in prompts)
    return {
        "prompt_tokens": length,
        "completion_tokens": new,
        "total_tokens": length + new,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
    }


class _Sent:
    """Of one choice."""

    def __init__(self, first: Completion) -> None:
        self.first = replace(first, logprobs=None, prompt_logprobs=None)
        self.characters = self.calls = self.tokens = 0


class _ChoiceWriter(Writer):
    def __init__(self, body: _Choices) -> None:
        self._body, self._head, self._sent = body, body.head(), dict[int, _Sent]()
        self._options = body.stream_options or StreamOptions()

    def feed(self, chunk: Completion) -> Iterator[Json]:
        if chunk.index not in self._sent:
            self._sent[chunk.index] = _Sent(chunk)
            if opening := self._body.opening():
                choice = {"index": chunk.index, **opening, "finish_reason": None}
                yield self._head | {"choices": [choice]}
        sent = self._sent[chunk.index]
        event = self._head | {"choices": [self._body.numbered(chunk, sent)]}
        sent.characters += len(chunk.prompt_text + chunk.text)
        sent.calls += len(chunk.tool_calls)
        sent.tokens += len(chunk.token_ids)
        if self._options.include_usage and self._options.continuous_usage_stats:
            event["usage"] = _usage([sent.first], sent.tokens)
        yield event

    def finish(self) -> Iterator[Json]:
        if self._options.include_usage:
            sent = [self._sent[index] for index in sorted(self._sent)]
            usage = self._body.usage([x.first for x in sent], sum(x.tokens for x in sent))
            yield self._head | {"choices": [], "usage": usage}
        yield {}

    def failure(self, error: ApiError) -> Json:
        return self._body.error_body(error)

    def frame(self, event: Json) -> str:
        return f"data: {json.dumps(event) if event else '[DONE]'}\n\n"


class CompletionBody(_Choices):
    id_prefix, kinds = "cmpl-", ("text_completion", "text_completion")
    refused: ClassVar[Json] = {"suffix": ""}

    prompt: Any  # a union would keep an error for each token of each wrong member
    echo: bool | None = None

    def prompts(self) -> list[Prompt]:
        several = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        prompts: list[Any] = self.prompt if several else [self.prompt]
        are_ids = (isinstance(x, list) and set(map(type, x)) <= {int} for x in prompts)
        if not (all(isinstance(x, str) for x in prompts) or all(are_ids)):
            raise ApiError(400, "prompt: give text, token ids, or a list of either", param="prompt")
        return prompts

    def parameters(self) -> Json:
        parameters = super().parameters()
        if self.echo and ("logprobs" in parameters or parameters.get("max_tokens") == 0):
            parameters.setdefault("prompt_logprobs", parameters.get("logprobs", 0))
        return parameters | {"echo": self.echo}

    def choice(self, part: Completion, before: _Sent | None) -> Json:
        fields = {"text": part.prompt_text + part.text, "logprobs": None} | _scores(self, part)
        if part.logprobs is None:
            return fields
        steps = [*((self.echo and part.prompt_logprobs) or ()), *part.logprobs]
        tokens, known = [x[0].text for x in steps], [not math.isnan(x[0].logprob) for x in steps]
        starts = itertools.accumulate(map(len, tokens), initial=before.characters if before else 0)
        pairs = list(zip(steps, known, strict=True))
        fields["logprobs"] = {
            "tokens": tokens,
            "token_logprobs": [step[0].logprob if has else None for step, has in pairs],
            "top_logprobs": [by_text(step) if has else None for step, has in pairs],
            "text_offset": list(starts)[:-1],
        }
        return fields


def _scores(body: Body, part: Completion) -> Json:
    """vLLM's own field."""
    if not part.prompt_logprobs or (body.model_extra or {}).get("prompt_logprobs") is None:
        return {}
    steps = [
        {x.token_id: {"logprob": x.logprob, "rank": x.rank, "decoded_token": x.text} for x in step}
        for step in part.prompt_logprobs[1:]
    ]
    return {"prompt_logprobs": [None, *steps]}


class ChatBody(_Choices):
    id_prefix, kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")
    refused: ClassVar[Json] = {
        **dict.fromkeys(("audio", "web_search_options")),
        "functions": [],
        "function_call": "none",
        "modalities": ["text"],
        "echo": False,
    }

    messages: list[Json] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    include_reasoning: bool | None = None

    def prompts(self) -> list[Prompt]:
        return [self.messages]

    def parameters(self) -> Json:
        parameters = {"max_tokens": None} | super().parameters()
        if self.max_completion_tokens is not None:
            parameters["max_tokens"] = self.max_completion_tokens
        if self.logprobs or self.top_logprobs:
            parameters["logprobs"] = self.top_logprobs or 0
        return parameters

    def choice(self, part: Completion, before: _Sent | None) -> Json:
        logprobs = None
        if part.logprobs is not None:
            logprobs = {"content": [_step(x, self.top_logprobs or 0) for x in part.logprobs]}
        message: Json = {"content": part.text or (None if part.tool_calls else "")}
        if part.reasoning and self.include_reasoning is not False:  # clients know one name or other
            message |= dict.fromkeys(("reasoning", "reasoning_content"), part.reasoning)
        if calls := [_call(call) for call in part.tool_calls]:
            numbered = enumerate(calls, before.calls if before else 0)
            message["tool_calls"] = [{"index": at, **x} for at, x in numbered] if before else calls
        said = {"delta": message} if before else {"message": {"role": "assistant", **message}}
        return said | {"logprobs": logprobs} | _scores(self, part)

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _step(step: list[TokenLogprob], top: int) -> Json:
    best = sorted(step, key=lambda entry: entry.rank)[:top]
    return _token(step[0]) | {"top_logprobs": [_token(entry) for entry in best]}


def _token(entry: TokenLogprob) -> Json:
    return {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.raw)}
