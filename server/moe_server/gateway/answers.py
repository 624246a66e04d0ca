"""Turn the engine's chunks into OpenAI's answers, whole or as server-sent events."""

import contextlib
import json
import time
import uuid
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from moe_client import ClientError, Completion
from moe_client.apis.openai import Body
from moe_client.errors import CANCELLED, INVALID, OVERLOADED, UNAVAILABLE, UNKNOWN_MODEL
from moe_client.results import join

_STATUS = {INVALID: 400, UNKNOWN_MODEL: 404, OVERLOADED: 429, UNAVAILABLE: 503, CANCELLED: 503}
_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "overloaded"}

Chunks = AsyncGenerator[Completion, None]


def status_of(error: ClientError) -> int:
    return next((code for prefix, code in _STATUS.items() if str(error).startswith(prefix)), 500)


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    return {
        "error": {
            "message": message,
            "type": "server_error" if status >= 500 else kind,
            "param": param,
            "code": _CODES.get(status),
        }
    }


class Answer:
    def __init__(self, body: Body) -> None:
        self._body = body
        self._head = {
            "id": f"{body.id_prefix}-{uuid.uuid4().hex}",
            "object": body.kinds[bool(body.stream)],
            "created": int(time.time()),
            "model": body.model,
        }

    async def whole(self, chunks: Chunks) -> dict[str, Any]:
        parts = join([chunk async for chunk in chunks])
        choices = [self._choice(part, self._body.choice(part, None)) for part in parts]
        return self._head | {"choices": choices, "usage": self._usage(parts)}

    async def events(self, first: Completion, rest: Chunks) -> AsyncGenerator[str, None]:
        seen, offsets = [], dict[int, int]()
        chunk: Completion | None = first
        async with contextlib.aclosing(rest):
            try:
                while chunk is not None:
                    if chunk.index not in offsets and (opening := self._body.opening()):
                        choice = {"index": chunk.index, **opening, "finish_reason": None}
                        yield _event(self._head | {"choices": [choice]})
                    offset = offsets.get(chunk.index, 0)
                    offsets[chunk.index] = offset + len(chunk.text)
                    choice = self._choice(chunk, self._body.choice(chunk, offset))
                    yield _event(self._head | {"choices": [choice]})
                    seen.append(chunk)
                    chunk = await anext(rest, None)
            except ClientError as error:
                yield _event(error_body(status_of(error), str(error)))
                return
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage(join(seen))})
        yield "data: [DONE]\n\n"

    def _choice(self, part: Completion, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"index": part.index, **fields, "finish_reason": part.finish_reason}

    def _usage(self, parts: list[Completion]) -> dict[str, int]:
        choices = len(parts) // len(self._body.prompts())  # a prompt is counted once
        prompt = sum(part.prompt_tokens for part in parts[::choices])
        new = sum(len(part.token_ids) for part in parts)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def _event(payload: Mapping[str, Any]) -> str:
    return f"data: {json.dumps(payload)}\n\n"
