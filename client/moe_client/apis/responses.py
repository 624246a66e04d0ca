"""OpenAI's Responses, without stored state."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from moe_client.apis.base import ApiError, Body, Json, new_id, unsupported
from moe_client.apis.blocks import Block, BlockBody, BlockWriter, assistant_turn, reading, text_of
from moe_client.wire import Prompt


class ResponsesBody(BlockBody):
    advisory = Body.advisory | {"stream_options", "storage_routing", "client_metadata"}
    refused: ClassVar[Json] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "max_tool_calls")),
        "background": False,
        "context_management": [],
        "top_logprobs": 0,
        "truncation": "disabled",
    }

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Json | None = None
    text: Json | None = None
    include: list[str] | None = None

    def prompts(self) -> list[Prompt]:
        turns = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"content": self.input}] if isinstance(self.input, str) else self.input
        with reading("input"):
            for item in items:
                _add_item(turns, item)
        return [turns]

    def parameters(self) -> Json:
        if "message.output_text.logprobs" in (self.include or ()):
            raise unsupported("message.output_text.logprobs", "include")
        with reading("tools, tool_choice or text"):
            format, choice = (self.text or {}).get("format") or {"type": "text"}, self.tool_choice
            if isinstance(choice, dict):
                choice = {"type": choice["type"], choice["type"]: choice}
            own = {
                "max_tokens": self.max_output_tokens,
                "tools": list(map(_tool, self.tools or ())),
                "tool_choice": choice,
                "parallel_tool_calls": self.parallel_tool_calls,
                "reasoning_effort": (self.reasoning or {}).get("effort"),
                "response_format": {"type": format["type"], "json_schema": format},
            }
        return own | super().parameters()

    def writer(self) -> BlockWriter:
        return _Writer(self)


def _tool(tool: Json) -> Json:
    if tool["type"] != "function":
        raise unsupported(f"a tool of type {tool['type']!r}", "tools")
    return {"type": "function", "function": tool}


def _add_item(turns: list[Json], item: Json) -> None:
    kind, role = item.get("type", "message"), item.get("role", "user")
    if kind == "reasoning":
        assistant_turn(turns)["reasoning"] += text_of(item.get("content") or item.get("summary"))
    elif kind == "function_call":
        assistant_turn(turns)["tool_calls"].append({"id": item["call_id"], "function": item})
    elif kind == "function_call_output":
        result = {"tool_call_id": item["call_id"], "content": text_of(item["output"])}
        turns.append({"role": "tool", **result})
    elif kind != "message":
        raise unsupported(f"an item of type {kind!r}", "input")
    elif role == "assistant":
        assistant_turn(turns)["content"] += text_of(item["content"])
    elif role in ("system", "developer") and [turn["role"] for turn in turns] == ["system"]:
        turns[0]["content"] += "\n\n" + text_of(item["content"])  # many templates take only one
    else:
        turns.append(
            {"role": role.replace("developer", "system"), "content": text_of(item["content"])}
        )


_DELTAS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Writer(BlockWriter):
    def __init__(self, body: ResponsesBody) -> None:
        super().__init__()
        self._numbers = itertools.count()
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "instructions": body.instructions,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "error": None,
        }

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _about(self, kind: str, block: Block, **fields: Any) -> Json:
        where = {"item_id": _item(block)["id"], "output_index": block.index}
        where |= {} if block.call else {"content_index": 0}
        return self._event(kind, **where, **fields)

    def begun(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._head | {"status": "in_progress", "output": []})

    def opened(self, block: Block) -> Iterator[Json]:
        item: Json = (
            _item(block) | {"status": "in_progress"} | ({} if block.call else {"content": []})
        )
        yield self._event("output_item.added", output_index=block.index, item=item)
        if not block.call:
            yield self._about("content_part.added", block, part=_part(block))

    def grew(self, block: Block, text: str) -> Json:
        return self._about(f"{_DELTAS[block.kind]}.delta", block, delta=text, logprobs=[])

    def closed(self, block: Block) -> Iterator[Json]:
        done = f"{_DELTAS[block.kind]}.done"
        if block.call:
            yield self._about(done, block, arguments=block.text, name=block.call.name)
        else:
            yield self._about(done, block, text=block.text, logprobs=[])
            yield self._about("content_part.done", block, part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=_item(block))

    def ended(self) -> Iterator[Json]:
        answer = self.answer()
        yield self._event(answer["status"], response=answer)

    def answer(self) -> Json:
        assert self.last is not None
        is_cut, prompt = self.last.finish_reason == "length", self.last.prompt_tokens
        cached = {"cached_tokens": self.last.cached_tokens, "cache_write_tokens": 0}
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(_item, self.blocks)),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": cached,
                "output_tokens": self.tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": prompt + self.tokens,
            },
        }

    def failure(self, error: ApiError) -> Json:
        fields = {"code": error.code, "message": error.message, "param": error.param}
        return self._event("", **fields, **Body.error_body(error)) | {"type": "error"}


def _part(block: Block) -> Json:
    part = {"type": _DELTAS[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "text" else part


def _item(block: Block) -> Json:
    own: Json
    if block.call:
        own = {"type": "function_call", "id": f"fc_{block.id}", "arguments": block.text}
        own |= {"call_id": block.call.id, "name": block.call.name}
    elif block.kind == "text":
        own = {"type": "message", "id": f"msg_{block.id}", "role": "assistant"}
    else:
        own = {"type": "reasoning", "id": f"rs_{block.id}", "summary": []}
    return own | {"status": "completed"} | ({} if block.call else {"content": [_part(block)]})
