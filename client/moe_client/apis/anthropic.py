"""Anthropic's Messages."""

from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from moe_client.apis.base import ApiError, Body, Json, new_id, unsupported
from moe_client.apis.blocks import Block, BlockBody, BlockWriter, assistant_turn, reading, text_of
from moe_client.wire import Prompt

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesBody(BlockBody):
    advisory = (
        Body.advisory
        | {"diagnostics", "inference_geo", "speed", "user_profile_id", "workspace_id"}
        | {"context_management"}  # it only lets the server drop old turns
    )
    refused: ClassVar[Json] = {"container": None, "mcp_servers": []}

    messages: list[Json] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = None
    system: Any = None
    stop_sequences: list[str] | None = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None
    thinking: Json | None = None
    output_config: Json | None = None

    def prompts(self) -> list[Prompt]:
        with reading("system"):
            turns = [{"role": "system", "content": text_of(self.system)}] if self.system else []
        with reading("messages"):
            for message in self.messages:
                content = message["content"]
                blocks = (
                    [{"type": "text", "text": content}] if isinstance(content, str) else content
                )
                for block in blocks:
                    _add_block(turns, message["role"], block)
        return [turns]

    def parameters(self) -> Json:
        choice, output = self.tool_choice or {"type": "auto"}, self.output_config or {}
        with reading("tools, tool_choice, thinking or output_config"):
            named = {"type": "function", "function": choice}
            own = {
                "max_tokens": self.max_tokens,
                "stop": self.stop_sequences,
                "tools": list(map(_tool, self.tools or ())),
                "tool_choice": {"any": "required", "tool": named}.get(
                    choice["type"], choice["type"]
                ),
                "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
                "reasoning_effort": output.get("effort"),
                "structured_outputs": output.get("format") and {"json": output["format"]["schema"]},
                "continue_final_message": self.messages[-1].get("role") == "assistant",
            }
            if self.thinking:
                thinks = self.thinking["type"] != "disabled"
                own["reasoning_effort"] = own["reasoning_effort"] or "medium" if thinks else "none"
        return own | super().parameters()

    def writer(self) -> BlockWriter:
        return _Writer(self.model)

    @staticmethod
    def error_body(error: ApiError) -> Json:
        kind = _ERRORS.get(error.status, "invalid_request_error")
        # Clients look for these words before they shorten a conversation.
        lead = "prompt is too long: " * (error.code == "context_length_exceeded")
        return {"type": "error", "error": {"type": kind, "message": lead + error.message}}


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported(f"a tool of type {tool['type']!r}", "tools")
    function = {key: tool.get(key) for key in ("name", "description", "strict")}
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


def _add_block(turns: list[Json], role: str, block: Json) -> None:
    kind = block["type"]
    if kind == "tool_result":
        text = "Error: " * bool(block.get("is_error")) + text_of(block.get("content"))
        turns.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": text})
    elif kind == "tool_use":
        function = {"name": block["name"], "arguments": block["input"]}
        assistant_turn(turns)["tool_calls"].append({"id": block["id"], "function": function})
    elif kind in ("thinking", "redacted_thinking"):
        assistant_turn(turns)["reasoning"] += block.get("thinking", "")
    elif role == "assistant":
        assistant_turn(turns)["content"] += text_of([block])
    elif turns and turns[-1]["role"] == role:
        turns[-1]["content"] += "\n" + text_of([block])
    else:
        turns.append({"role": role, "content": text_of([block])})


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Writer(BlockWriter):
    keep_alive = 'event: ping\ndata: {"type": "ping"}\n\n'

    def __init__(self, model: str) -> None:
        super().__init__()
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def begun(self) -> Iterator[Json]:
        open_ended = dict.fromkeys(("stop_reason", "stop_sequence"))
        yield {"type": "message_start", "message": self.answer() | open_ended}

    def opened(self, block: Block) -> Iterator[Json]:
        empty: Json = _content(block) | ({"input": {}} if block.call else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def grew(self, block: Block, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        delta = {"type": kind, field: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        answer = self.answer()
        delta = {key: answer[key] for key in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": answer["usage"]}
        yield {"type": "message_stop"}

    def answer(self) -> Json:
        last = self.last
        assert last is not None
        reason = _STOP_REASONS.get(last.finish_reason or "")
        return self._head | {
            "content": list(map(_content, self.blocks)),
            "stop_reason": "stop_sequence" if last.stop_string else reason,
            "stop_sequence": last.stop_string,
            "usage": {
                "input_tokens": last.prompt_tokens - last.cached_tokens,
                "cache_read_input_tokens": last.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": self.tokens,
            },
        }

    def failure(self, error: ApiError) -> Json:
        return MessagesBody.error_body(error)


def _content(block: Block) -> Json:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "thinking", "thinking": block.text, "signature": ""}
