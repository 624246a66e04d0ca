"""OpenAI's Responses, without stored state."""

import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from moe_client.apis.base import ApiError, Body, Json, new_id, parts_of, reading, unsupported
from moe_client.apis.blocks import Block, BlockBody, BlockWriter, assistant_turn
from moe_client.apis.tools import CustomInput, Toolbox, custom_input, full_name
from moe_client.wire import Prompt

_BRING_TOOLS = "additional_tools", "tool_search_output"  # kinds of items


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

    @property
    def items(self) -> Any:
        return [{"content": self.input}] if isinstance(self.input, str) else self.input

    @functools.cached_property
    def toolbox(self) -> Toolbox:
        with reading("tools or input"):
            added = (x["tools"] for x in self.items if x.get("type") in _BRING_TOOLS)
            return Toolbox(itertools.chain(self.tools or (), *added))

    def prompts(self) -> list[Prompt]:
        turns: list[Json] = []
        if self.instructions:
            turns.append({"role": "system", "content": parts_of(self.instructions)})
        with reading("input"):
            for item in self.items:
                _add_item(turns, item)
        return [turns]

    def parameters(self) -> Json:
        if "message.output_text.logprobs" in (self.include or ()):
            raise unsupported("message.output_text.logprobs", "include")
        with reading("tools, tool_choice or text"):
            format, choice = (self.text or {}).get("format") or {"type": "text"}, self.tool_choice
            own = {
                "max_tokens": self.max_output_tokens,
                "tools": self.toolbox.functions,
                "tool_choice": _choice(choice) if isinstance(choice, dict) else choice,
                "parallel_tool_calls": self.parallel_tool_calls,
                "reasoning_effort": (self.reasoning or {}).get("effort"),
                "response_format": {"type": format["type"], "json_schema": format},
            }
        return own | super().parameters()

    def writer(self) -> BlockWriter:
        return _Writer(self)


def _choice(choice: Json) -> Json:
    if choice["type"] in ("function", "custom"):
        return {"type": "function", "function": {"name": full_name(choice)}}
    if choice["type"] == "allowed_tools":
        named = [full_name(tool) for tool in choice["tools"] if "name" in tool]
        return {"allowed_tools": choice | {"tools": named}}
    return choice


def _add_item(turns: list[Json], item: Json) -> None:
    kind, role = item.get("type", "message"), item.get("role", "user")
    if kind == "reasoning":
        parts = parts_of(item.get("content") or item.get("summary"))
        assistant_turn(turns)["reasoning"] += "\n".join(part["text"] for part in parts)
    elif kind in ("function_call", "custom_tool_call"):
        arguments = item["arguments"] if kind == "function_call" else {"input": item["input"]}
        function = {"name": full_name(item), "arguments": arguments}
        assistant_turn(turns)["tool_calls"].append({"id": item["call_id"], "function": function})
    elif kind in ("function_call_output", "custom_tool_call_output"):
        result = {"tool_call_id": item["call_id"], "content": parts_of(item["output"])}
        turns.append({"role": "tool", **result})
    elif kind == "item_reference":
        raise unsupported("a reference to a stored item", "input")
    elif kind != "message":  # such as another provider's search, earlier in the session
        if kind not in _BRING_TOOLS:
            assistant_turn(turns)["content"] += parts_of([item])
    elif role == "assistant":
        assistant_turn(turns)["content"] += parts_of(item["content"])
    elif role in ("system", "developer") and [turn["role"] for turn in turns] == ["system"]:
        # Many templates take only one.
        turns[0]["content"] += [{"type": "text", "text": ""}, *parts_of(item["content"])]
    else:
        role = role.replace("developer", "system")
        turns.append({"role": role, "content": parts_of(item["content"])})


_DELTAS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Writer(BlockWriter):
    def __init__(self, body: ResponsesBody) -> None:
        super().__init__()
        self._numbers, self._is_created = itertools.count(), False
        self._toolbox = body.toolbox
        self._custom: CustomInput | None = None  # if the last block is a custom tool's call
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
        where = {"item_id": self._item(block)["id"], "output_index": block.index}
        where |= {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, **where, **fields)

    def keep_alive(self) -> str:
        """Codex waits only so long for an event, and takes a comment for none."""
        return "".join(map(self.frame, self.begun()))

    def progress(self, index: int, fields: Json) -> Iterator[Json]:
        return (event | fields for event in self.begun())

    def begun(self) -> Iterator[Json]:
        going = self._head | {"status": "in_progress", "output": []}
        if not self._is_created:
            self._is_created = True
            yield self._event("created", response=going)
        yield self._event("in_progress", response=going | {"instructions": None, "tools": []})

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        self._custom = CustomInput() if item["type"] == "custom_tool_call" else None
        item |= {} if block.kind == "call" else {"content": []}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about("content_part.added", block, part=_part(block))

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        if self._custom is None:
            yield self._about(f"{_DELTAS[block.kind]}.delta", block, delta=text, logprobs=[])
        elif text := self._custom.feed(text):
            yield self._about("custom_tool_call_input.delta", block, delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        """A call that is cut off is never done, or an agent would run it."""
        if block.is_cut:
            return
        done, item = f"{_DELTAS[block.kind]}.done", self._item(block)
        if self._custom:
            yield self._about("custom_tool_call_input.done", block, input=item["input"])
        elif block.kind == "call":
            yield self._about(done, block, arguments=block.text, name=item["name"])
        else:
            yield self._about(done, block, text=block.text, logprobs=[])
            yield self._about("content_part.done", block, part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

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
            "output": [self._item(block) for block in self.blocks if not block.is_cut],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": cached,
                "output_tokens": self.tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": prompt + self.tokens,
            },
        }

    def failure(self, error: ApiError) -> Iterator[Json]:
        """Codex reads the first, and OpenAI's SDKs raise for the second."""
        cause = {"code": error.code or "server_error", "message": error.message}
        failed = self._head | {"status": "failed", "output": [], "error": cause}
        yield from () if self._is_created else self.begun()
        yield self._event("failed", response=failed)
        fields = {"code": error.code, "message": error.message, "param": error.param}
        yield self._event("", **fields, **Body.error_body(error)) | {"type": "error"}

    def _item(self, block: Block) -> Json:
        own: Json
        if block.kind == "call":
            own = self._call(block)
        elif block.kind == "text":
            own = {"type": "message", "id": f"msg_{block.id}", "role": "assistant"}
        else:
            own = {"type": "reasoning", "id": f"rs_{block.id}", "summary": []}
        content = {} if block.kind == "call" else {"content": [_part(block)]}
        return own | {"status": "completed"} | content

    def _call(self, block: Block) -> Json:
        origin = self._toolbox.origin(block.name)
        call = {"call_id": block.call_id, "name": origin.name}
        call |= {"namespace": origin.namespace} if origin.namespace else {}
        if origin.is_custom:
            text = custom_input(block.call) if block.call else ""
            return call | {"type": "custom_tool_call", "id": f"ctc_{block.id}", "input": text}
        return call | {"type": "function_call", "id": f"fc_{block.id}", "arguments": block.text}


def _part(block: Block) -> Json:
    part = {"type": _DELTAS[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "text" else part
