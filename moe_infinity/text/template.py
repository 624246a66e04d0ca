"""Put a conversation in the shape that a checkpoint's chat template wants, and render it."""

import inspect
import itertools
import json
from typing import Any

import jinja2

from moe_infinity.errors import RequestError
from moe_infinity.text.calls import ToolCall, write_calls
from moe_infinity.text.conversation import Conversation, Message
from moe_infinity.text.formats import Format
from moe_infinity.text.tokenizer import Tokenizer

Turn = dict[str, Any]

_REASONING_KEYS = "reasoning", "reasoning_content", "thinking"  # templates differ
_TEACHING = (
    "You can call these tools, each described in JSON:\n{tools}\n\n"
    "To call one, write exactly this, with its name and its arguments:\n{example}"
)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._source = tokenizer, tokenizer.template
        self.format = Format.of(self._source)
        parameters = inspect.signature(tokenizer.stock.apply_chat_template).parameters
        self._reserved = {"messages", "conversations", *parameters}

    def render(self, conversation: Conversation) -> str:
        """Text for `Tokenizer.encode_chat`."""
        if not self._source:
            raise RequestError(
                "this checkpoint has no chat template; send text instead of messages"
            )
        guard = self._tokenizer.guard
        turns = guard([self._turn(message) for message in conversation.messages])
        tools = guard([tool.model_dump() for tool in conversation.tools])
        self._name_results(turns)
        if not self.format.calls.parallel:
            turns = _one_call_a_turn(turns)
        if "tool_calls" not in self._source:
            turns = [self._as_content(turn) for turn in turns]
        if tools and not self._shows_tools:
            turns, tools = self._taught(turns, tools), None
        continues = conversation.continue_final_message
        options = guard(self._variables(conversation)) | {
            "tools": tools or None,
            "documents": guard(conversation.documents),
            "continue_final_message": continues,
            "add_generation_prompt": conversation.add_generation_prompt and not continues,
        }
        try:
            try:
                return self._apply(turns, options)
            except TypeError:  # some add the arguments to a string
                for call in (call for turn in turns for call in turn.get("tool_calls", ())):
                    function = call["function"]
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
                return self._apply(turns, options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"the chat template refuses these messages: {error}") from None

    def _apply(self, turns: list[Turn], options: dict[str, Any]) -> str:
        text: str = self._tokenizer.stock.apply_chat_template(turns, tokenize=False, **options)
        return text

    @property
    def _shows_tools(self) -> bool:
        return any(use in self._source for use in ("if tools", "in tools", "tools is", "(tools"))

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        given = conversation.chat_template_kwargs
        if taken := sorted(given.keys() & self._reserved):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}")
        if (effort := conversation.reasoning_effort) is None:
            return given
        switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        least = effort in ("none", "minimal")
        return switches | {"reasoning_effort": "low" if least else effort} | given

    def _turn(self, message: Message) -> Turn:
        turn = message.model_dump(exclude={"reasoning", "reasoning_content"}, exclude_none=True)
        if not message.tool_calls:
            del turn["tool_calls"]
        if message.role == "developer":
            turn["role"] = "system"
        reasoning, syntax = message.reasoning or message.reasoning_content, self.format.reasoning
        if syntax is None or message.role != "assistant":
            return turn
        before, closed, after = message.content.partition(syntax.closes)
        if closed and not reasoning:  # a client that keeps it in the content
            reasoning, turn["content"] = before.rpartition(syntax.opens)[2].strip(), after.lstrip()
        if reasoning and syntax.as_part:
            parts = {"thinking": reasoning, "text": turn["content"]}
            turn["content"] = [{"type": kind, kind: text} for kind, text in parts.items()]
        elif reasoning:
            turn |= dict.fromkeys(_REASONING_KEYS, reasoning)
        return turn

    def _name_results(self, turns: list[Turn]) -> None:
        """Give each result its tool's name, and all ids the form that the model knows."""
        known: dict[str, Turn] = {}
        form, indices = self.format.calls.call_id, itertools.count()
        for turn in turns:
            for call in turn.get("tool_calls", ()):
                known[call["id"]] = call
                if form:
                    call["id"] = form.format(name=call["function"]["name"], index=next(indices))
            if call := known.get(turn.get("tool_call_id", "\0")):
                turn |= {"tool_call_id": call["id"], "name": call["function"]["name"]}

    def _as_content(self, turn: Turn) -> Turn:
        """For a template that would leave a turn's calls out."""
        if calls := [ToolCall(**call["function"]) for call in turn.pop("tool_calls", ())]:
            turn["content"] += write_calls(self.format.calls, calls)
        elif turn["role"] == "tool" and not self.format.knows_calls:
            return {"role": "user", "content": f"The tool's result:\n{turn['content']}"}
        return turn

    def _taught(self, turns: list[Turn], tools: list[Any]) -> list[Turn]:
        """For a template that has no place for tools."""
        text = _TEACHING.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=write_calls(self.format.calls, [ToolCall("tool_name", {"key": "value"})]),
        )
        if turns[0]["role"] == "system":
            return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
        return [{"role": "system", "content": text}, *turns]


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each call is followed by its result, and has reasoning or content but not both."""
    ordered: list[Turn] = []
    pending: dict[str, Turn] = {}
    for turn in turns:
        if calls := turn.get("tool_calls"):
            pending = {call["id"]: call for call in calls[1:]}
            turn = turn | {"tool_calls": calls[:1]}
            if "thinking" in turn:
                turn["thinking"] = f"{turn['thinking']}\n{turn.pop('content')}".rstrip()
        elif call := pending.pop(turn.get("tool_call_id", "\0"), None):
            ordered.append({"role": "assistant", "tool_calls": [call]})
        ordered.append(turn)
    return ordered
