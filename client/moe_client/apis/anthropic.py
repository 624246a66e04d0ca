"""Anthropic's Messages."""

import json
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from moe_client.apis.base import ApiError, Body, Json, new_id, parts_of, reading
from moe_client.apis.blocks import Block, BlockBody, BlockWriter, assistant_turn
from moe_client.apis.tools import leave_out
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
# Claude Code begins its system prompt with this. It differs each time, and is not for the model.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\n]*;?)*\s*")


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
            system = _BILLING.sub("", "\n".join(x["text"] for x in parts_of(self.system)))
        turns: list[Json] = [{"role": "system", "content": system}] if system else []
        with reading("messages"):
            for message in self.messages:
                content = message["content"]
                blocks = (
                    [{"type": "text", "text": content}] if isinstance(content, str) else content
                )
                for block in blocks:
                    self._add_block(turns, message["role"], block)
        return [turns]

    def _add_block(self, turns: list[Json], role: str, block: Json) -> None:
        kind = block["type"]
        if kind == "tool_result":
            parts = self._parts(block.get("content"))
            if block.get("is_error"):
                first = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
                parts = parts_of(f"Error: {first}") + parts
            turns.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": parts})
        elif kind == "tool_use":
            function = {"name": block["name"], "arguments": block["input"]}
            assistant_turn(turns)["tool_calls"].append({"id": block["id"], "function": function})
        elif kind in ("thinking", "redacted_thinking"):
            assistant_turn(turns)["reasoning"] += block.get("thinking", "")
        elif role == "assistant":
            assistant_turn(turns)["content"] += self._parts([block])
        elif turns and turns[-1]["role"] == role and isinstance(turns[-1]["content"], list):
            turns[-1]["content"] += self._parts([block])
        else:
            turns.append({"role": role, "content": self._parts([block])})

    def _parts(self, content: Any) -> list[Json]:
        """A reference brings its tool's definition, so that the prompt's start need not change."""

        def expanded(block: Json) -> Json:
            if block["type"] != "tool_reference":
                return block
            tools = (tool for tool in self.tools or () if tool.get("name") == block["tool_name"])
            function = next(map(_function, tools), {"name": block["tool_name"]})
            shown = json.dumps({k: v for k, v in function.items() if v}, ensure_ascii=False)
            return {"type": "text", "text": f"You can now call this tool: {shown}"}

        return parts_of(list(map(expanded, content)) if isinstance(content, list) else content)

    def _functions(self) -> list[Json]:
        """A tool can be deferred only if the client itself searches for it."""
        own = [tool for tool in self.tools or () if tool.get("type") in (None, "custom")]
        hosted = [tool for tool in self.tools or () if tool.get("type") not in (None, "custom")]
        for tool in hosted:
            leave_out(tool)
        may_defer = not any(tool["type"].startswith("tool_search") for tool in hosted)
        return [
            {"function": _function(x) | {"defer_loading": may_defer and x.get("defer_loading")}}
            for x in own
        ]

    def parameters(self) -> Json:
        choice, output = self.tool_choice or {"type": "auto"}, self.output_config or {}
        with reading("tools, tool_choice, thinking or output_config"):
            named = {"type": "function", "function": choice}
            own = {
                "max_tokens": self.max_tokens,
                "stop": self.stop_sequences,
                "tools": self._functions(),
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
                own["thinking_token_budget"] = self.thinking.get("budget_tokens")
        return own | super().parameters()

    def writer(self) -> BlockWriter:
        return _Writer(self.model)

    @staticmethod
    def error_body(error: ApiError) -> Json:
        kind = _ERRORS.get(error.status, "invalid_request_error")
        # Clients look for these words before they shorten a conversation.
        lead = "prompt is too long: " * (error.code == "context_length_exceeded")
        return {"type": "error", "error": {"type": kind, "message": lead + error.message}}


def _function(tool: Json) -> Json:
    function = {key: tool.get(key) for key in ("name", "description", "strict")}
    return function | {"parameters": tool["input_schema"]}


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Writer(BlockWriter):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def keep_alive(self) -> str:
        return self.frame({"type": "ping"})

    def progress(self, index: int, fields: Json) -> Iterator[Json]:
        yield {"type": "ping"} | fields

    def begun(self) -> Iterator[Json]:
        open_ended = dict.fromkeys(("stop_reason", "stop_sequence"))
        yield {"type": "message_start", "message": self.answer() | open_ended}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        delta = {"type": kind, field: text}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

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
            "content": [_content(block) for block in self.blocks if not block.is_cut],
            "stop_reason": "stop_sequence" if last.stop_string else reason,
            "stop_sequence": last.stop_string,
            "usage": {
                "input_tokens": last.prompt_tokens - last.cached_tokens,
                "cache_read_input_tokens": last.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": self.tokens,
            },
        }

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield MessagesBody.error_body(error)


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments = block.call.arguments if block.call else {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "thinking", "thinking": block.text, "signature": ""}
