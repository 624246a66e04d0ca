"""The streaming model's output tensors."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_converter.repository import OPTIONAL_OUTPUTS
from moe_infinity.engine.request import Completion, Prefill, Request
from moe_infinity.engine.sampling import Logprob
from moe_infinity.errors import RequestError
from moe_infinity.text.frontend import Frontend, Prepared
from moe_infinity.text.parsing.reply import Reply
from moe_infinity.text.parsing.splitter import Ending
from moe_server.call import Call

PADDING = -1  # fills output_ids where one choice has fewer tokens than another
_TYPES: dict[str, Any] = {"STRING": np.object_, "FP32": np.float32, "UINT32": np.uint32}
_COUNTED_PAST_THE_LIMIT = 2  # times max_input_len, so that a client can learn by how much it is
_ENDINGS: dict[str | None, Ending] = {None: None, "stop": "stop", "length": "length"}

Outputs = dict[str, NDArray[Any]]


def tokenized(call: Call, frontend: Frontend) -> Outputs:
    limits, special = frontend.limits, call.options.add_special_tokens
    most = _COUNTED_PAST_THE_LIMIT * limits.max_input_len
    rows = [frontend.tokens(source, most, special=special) for source in call.sources()]
    if not all(0 <= token < limits.vocabulary for row in rows for token in row):
        raise RequestError(f"a token id is outside the vocabulary of {limits.vocabulary}")
    longest = min(limits.context, limits.max_input_len + limits.max_output_len)
    return report(rows, [{"text": frontend.spell(row), "max_model_len": longest} for row in rows])


def report(rows: Sequence[Sequence[int]], objects: Sequence[dict[str, Any]]) -> Outputs:
    """The answer to a request that computes nothing."""
    texts = [json.dumps(each).encode() for each in objects]
    return {"output_ids": _padded(rows), "text_output": np.array(texts, np.object_)[:, None]}


def progress_fields(prefill: Prefill) -> dict[str, int | None]:
    left = prefill.seconds_left
    return {
        "total": prefill.total,
        "cache": prefill.cached,
        "processed": prefill.processed,
        "time_ms": round(1000 * prefill.seconds),
        "time_left_ms": None if left is None else round(1000 * left),
    }


def _padded(rows: Sequence[Sequence[int]]) -> NDArray[np.int32]:
    ids = np.full((len(rows), max(map(len, rows))), PADDING, dtype=np.int32)
    for target, row in zip(ids, rows, strict=True):
        target[: len(row)] = row
    return ids


class Responses:
    """Keeps track of what one request has been sent."""

    def __init__(self, call: Call, prepared: Sequence[Prepared], frontend: Frontend) -> None:
        self._wanted, self._streams = call.wanted, call.streams
        self._width = prepared[0].prompt.params.n
        self._choices = [
            _Choice(call, each, text if isinstance(text, str) else None, frontend)
            for each, text in zip(prepared, call.rows, strict=True)
            for _ in range(self._width)
        ]

    def due(self, request: Request) -> Outputs | None:
        """What is still unsent. Most outputs are [rows, n]; ids and logits, [rows * n, any]."""
        pairs = list(zip(self._choices, request.completions, strict=True))
        if not (request.done or (self._streams and any(x.has_news(c) for x, c in pairs))):
            return None
        news = [choice.news(completion) for choice, completion in pairs]
        outputs: Outputs = {"output_ids": _padded([each["ids"] for each in news])}
        for name in {"text_output"} | self._wanted - {"logits"}:
            column = [each.pop(name) for each in news]
            column = [value.encode() if isinstance(value, str) else value for value in column]
            dtype = _TYPES[OPTIONAL_OUTPUTS.get(name, "STRING")]
            outputs[name] = np.array(column, dtype=dtype).reshape(-1, self._width)
        if "logits" in self._wanted and request.done:
            outputs["logits"] = np.stack([np.asarray(s.last_logits) for s in request.completions])
        return outputs


class _Choice:
    def __init__(
        self, call: Call, prepared: Prepared, text: str | None, frontend: Frontend
    ) -> None:
        self._options, self._wanted, self._echoes = call.options, call.wanted, call.echoes
        self._prompt, self._frontend, self._is_chat = prepared.prompt, frontend, call.is_chat
        self._text = text if (call.echoes or call.options.echo) and not call.is_chat else None
        self._parser = prepared.new_parser() if prepared.new_parser else None
        self._tokens = self._characters = 0  # sent
        self._begun = self._ended = False
        self._streams = call.streams
        self._prefill: Prefill | None = None  # sent

    def has_news(self, completion: Completion) -> bool:
        return completion.answered > self._tokens or completion.prefill not in (None, self._prefill)

    def news(self, completion: Completion) -> dict[str, Any]:
        start, text = completion.prompt_length + self._tokens, completion.text[self._characters :]
        self._tokens, self._characters = completion.answered, len(completion.text)
        if self._options.output_format == "json":
            text = self._as_json(completion, text)
        reason = completion.finish_reason
        if reason == "stop" and self._parser and self._parser.calls:
            reason = "tool_calls"
        steps = completion.take_logprobs()
        return {
            "ids": completion.tokens[0 if self._echoes else start :],
            "text_output": self._prompt_text() + text if self._echoes else text,
            "finish_reason": str(reason),  # "None" until the end, as vLLM's is
            "num_input_tokens": completion.prompt_length,
            "num_output_tokens": len(completion.tokens) - start,
            "cumulative_logprob": completion.cumulative_logprob,
            "logprobs": self._described(steps if "logprobs" in self._wanted else ()),
        }

    def _as_json(self, completion: Completion, text: str) -> str:
        reply, is_over = Reply(text), completion.finish_reason is not None
        if self._parser and not self._ended:
            reply = self._parser.feed(text, _ENDINGS[completion.finish_reason])
        fields: dict[str, Any] = {
            "reasoning": reply.reasoning,
            "tool_calls": [dataclasses.asdict(call) for call in reply.tool_calls],
            "tool_call_deltas": list(map(dataclasses.asdict, reply.deltas * self._streams)),
            "cached_tokens": completion.prompt.cached_tokens,
            "stop_string": completion.stop_string,
        }
        if completion.prefill and completion.prefill != self._prefill:
            fields["prompt_progress"] = progress_fields(completion.prefill)
            self._prefill = completion.prefill
        is_first = bool(completion.first_token_at) and not self._begun
        self._begun, self._ended = self._begun or is_first, is_over
        if is_first and self._options.echo:
            fields["prompt"] = self._prompt_text()
        result = json.dumps({"text": reply.content} | {k: v for k, v in fields.items() if v})
        if is_first and self._prompt.params.prompt_logprobs is not None:
            steps = [[Logprob(self._prompt.tokens[0], 0, 0)], *completion.prompt.logprobs]
            result = f'{result[:-1]}, "prompt_logprobs": {self._described(steps)}}}'
        return result

    def _prompt_text(self) -> str:
        if self._text is not None:
            return self._text
        decode = self._frontend.spell if self._is_chat else self._prompt.decode
        return decode(self._prompt.tokens) if decode else ""

    def _described(self, steps: Iterable[list[Logprob]]) -> str:
        """A step at a time, as dicts take five times what their text does."""
        each = (json.dumps({x.token: self._entry(x) for x in step}) for step in steps)
        return f"[{', '.join(each)}]"

    def _entry(self, entry: Logprob) -> dict[str, Any]:
        """Rank 0 is a prompt's first token, which nothing predicts."""
        raw = self._frontend.bytes_of(entry.token)
        return {
            "logprob": max(entry.logprob, -9999.0) if entry.rank else None,
            "rank": entry.rank,
            "decoded_token": raw.decode(errors="replace") if self._prompt.decode else None,
            "hex": raw.hex(),
        }
