"""OpenAI's completions and chat completions."""

import functools
import itertools
import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from moe_client.apis.base import ApiError, Body, Json, Writer, new_id, parts_of, reading
from moe_client.apis.tools import CustomInput, Toolbox, arguments_text, custom_input
from moe_client.results import Completion, TokenLogprob, ToolCall, ToolCallDelta, by_text, join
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
        self.characters = self.tokens = 0
        self.custom: dict[int, CustomInput] = {}  # by call


class _ChoiceWriter(Writer):
    def __init__(self, body: _Choices) -> None:
        self._body, self._head, self._sent = body, body.head(), dict[int, _Sent]()
        self._options = body.stream_options or StreamOptions()

    def progress(self, index: int, fields: Json) -> Iterator[Json]:
        nothing: Json = {"delta": {}} if isinstance(self._body, ChatBody) else {"text": ""}
        yield (
            self._head | {"choices": [{"index": index, **nothing, "finish_reason": None}]} | fields
        )

    def feed(self, chunk: Completion) -> Iterator[Json]:
        if chunk.index not in self._sent:
            self._sent[chunk.index] = _Sent(chunk)
            if opening := self._body.opening():
                choice = {"index": chunk.index, **opening, "finish_reason": None}
                yield self._head | {"choices": [choice]}
        sent = self._sent[chunk.index]
        event = self._head | {"choices": [self._body.numbered(chunk, sent)]}
        sent.characters += len(chunk.prompt_text + chunk.text)
        sent.tokens += len(chunk.token_ids)
        if self._options.include_usage and self._options.continuous_usage_stats:
            event["usage"] = _usage([sent.first], sent.tokens)
        yield event

    def keep_alive(self) -> str:
        """An agent waits only so long for a chunk. Benchmarks would take one for a first token."""
        if isinstance(self._body, ChatBody) and self._body.tools:
            empty = {"index": 0, "delta": {}, "finish_reason": None}
            return self.frame(self._head | {"choices": [empty]})
        return super().keep_alive()

    def finish(self) -> Iterator[Json]:
        if self._options.include_usage:
            sent = [self._sent[index] for index in sorted(self._sent)]
            usage = self._body.usage([x.first for x in sent], sum(x.tokens for x in sent))
            yield self._head | {"choices": [], "usage": usage}
        yield {}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield self._body.error_body(error)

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
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None

    @functools.cached_property
    def toolbox(self) -> Toolbox:
        with reading("tools"):
            kinds = ((tool, tool.get("type") or "function") for tool in self.tools or ())
            return Toolbox((tool.get(kind) or {}) | {"type": kind} for tool, kind in kinds)

    def prompts(self) -> list[Prompt]:
        with reading("messages"):
            return [list(map(_message, self.messages))]

    def parameters(self) -> Json:
        choice = self.tool_choice
        if isinstance(choice, dict) and "custom" in choice:
            choice = {"type": "function", "function": choice["custom"]}
        own = {"max_tokens": None, "tools": self.toolbox.functions or None, "tool_choice": choice}
        parameters = own | super().parameters()
        if self.max_completion_tokens is not None:
            parameters["max_tokens"] = self.max_completion_tokens
        if self.logprobs or self.top_logprobs:
            parameters["logprobs"] = self.top_logprobs or 0
        return parameters

    def choice(self, part: Completion, before: _Sent | None) -> Json:
        logprobs = None
        if part.logprobs is not None:
            logprobs = {"content": [_step(x, self.top_logprobs or 0) for x in part.logprobs]}
        if before:
            calls = [self._delta(each, before) for each in part.tool_call_deltas]
        else:
            calls = list(map(self._call, part.tool_calls))
        message: Json = {"content": part.text or (None if calls else "")}
        if part.reasoning and self.include_reasoning is not False:  # clients know one name or other
            message |= dict.fromkeys(("reasoning", "reasoning_content"), part.reasoning)
        if calls:
            message["tool_calls"] = calls
        said = {"delta": message} if before else {"message": {"role": "assistant", **message}}
        return said | {"logprobs": logprobs} | _scores(self, part)

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def _call(self, call: ToolCall) -> Json:
        if self.toolbox.origin(call.name).is_custom:
            custom = {"name": call.name, "input": custom_input(call)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": arguments_text(call)}
        return {"id": call.id, "type": "function", "function": function}

    def _delta(self, delta: ToolCallDelta, sent: _Sent) -> Json:
        if delta.name and self.toolbox.origin(delta.name).is_custom:
            sent.custom[delta.index] = CustomInput()
        kind, news = "function", {"arguments": delta.arguments}
        if custom := sent.custom.get(delta.index):
            kind, news = "custom", {"input": custom.feed(delta.arguments)}
        if delta.name is None:
            return {"index": delta.index, kind: news}
        return {
            "index": delta.index,
            "id": delta.id,
            "type": kind,
            kind: {"name": delta.name} | news,
        }


def _message(message: Json) -> Json:
    def as_function(call: Json) -> Json:
        if not (custom := call.get("custom")):
            return call
        function = {"name": custom["name"], "arguments": {"input": custom["input"]}}
        return {"id": call.get("id"), "function": function}

    if isinstance(message.get("content"), list):
        message = message | {"content": parts_of(message["content"])}
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(as_function, calls))} if calls else message


def _step(step: list[TokenLogprob], top: int) -> Json:
    best = sorted(step, key=lambda entry: entry.rank)[:top]
    return _token(step[0]) | {"top_logprobs": [_token(entry) for entry in best]}


def _token(entry: TokenLogprob) -> Json:
    return {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.raw)}
