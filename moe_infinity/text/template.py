"""Put a conversation in the shape that a checkpoint's chat template wants, and render it.

Templates leave out what they have no place for, without a word. So each conversation is first
rendered with a mark in every part, and is rearranged until all the marks come through.
"""

import inspect
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from moe_infinity.errors import RequestError
from moe_infinity.memory.units import MIB
from moe_infinity.text import turns as rearrange
from moe_infinity.text.conversation import Conversation, Message
from moe_infinity.text.marks import MARK, MARKS, Chat, Lost, marked, with_arguments
from moe_infinity.text.parsing.calls import ToolCall, write_calls
from moe_infinity.text.sandbox import Growing, JobError, Sandbox, unbudgeted
from moe_infinity.text.syntax.formats import Format
from moe_infinity.text.tokenizer import MOST_CHARACTERS_PER_TOKEN, Tokenizer, check_length
from moe_infinity.text.turns import Turn

_REASONING_KEYS = "reasoning", "reasoning_content", "thinking"  # templates differ
_TOOLS = (
    "You can call these tools, each described in JSON:\n{tools}\n\n"
    "To call one, write exactly this, with its name and its arguments:\n{example}"
)
_DOCUMENTS = "You can use these documents, each given in JSON:\n{documents}"


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, growing: Growing = unbudgeted) -> None:
        self._tokenizer, self._source, self._growing = tokenizer, tokenizer.template, growing
        self.format = Format.of(self._source)
        parameters = inspect.signature(tokenizer.wrapped.apply_chat_template).parameters
        self._reserved = {"messages", "conversations", *parameters}

    def render(self, conversation: Conversation, most_tokens: int = sys.maxsize) -> str:
        """Text for `Tokenizer.encode_chat`."""
        if not self._source:
            raise RequestError(
                "this checkpoint has no chat template; send text instead of messages"
            )
        sandbox = Sandbox("the chat template", self._growing)
        try:
            chat = self._complete(self._chat(conversation), sandbox)
            if conversation.continue_final_message:
                *earlier, last = chat.turns
                last = last | {"content": f"{last['content']}{MARK} "}
                chat = replace(chat, turns=[*earlier, last])
            longest = MOST_CHARACTERS_PER_TOKEN * most_tokens + MIB
            text: str | int = sandbox.run("render", *self._inputs(chat), longest)
        except JobError as error:
            raise RequestError(f"the chat template refuses these messages: {error}") from None
        if isinstance(text, int):
            check_length(text, most_tokens)
        return _left_open(str(text)) if conversation.continue_final_message else str(text)

    def _chat(self, conversation: Conversation) -> Chat:
        guard = self._tokenizer.guard
        turns = guard([self._turn(message) for message in conversation.messages])
        self._name_results(turns)
        if "tool_calls" not in self._source:
            turns = rearrange.calls_as_text(turns, range(len(turns)), self.format.calls)
            if not self.format.knows_calls:
                turns = rearrange.results_as_text(turns, range(len(turns)))
        tools = guard([tool.model_dump() for tool in conversation.tools])
        prompts = conversation.add_generation_prompt and not conversation.continue_final_message
        variables = guard(self._variables(conversation)) | {"add_generation_prompt": prompts}
        return Chat(turns, tools, guard(conversation.documents or []), variables)

    def _complete(self, chat: Chat, sandbox: Sandbox) -> Chat:
        """An arrangement of which the template shows everything."""
        error: RequestError
        while True:
            try:
                found = sandbox.run("find", *self._inputs(marked(chat)), MARKS)
            except JobError as refusal:
                remedies, error = _after_refusal(chat, refusal), refusal
            else:
                if (lost := Lost.of(chat, found)) == Lost():
                    return chat
                remedies, error = self._after_loss(chat, lost), lost.error(chat)
            if (changed := next((each for each in remedies if each != chat), None)) is None:
                raise error
            chat = changed

    def _after_loss(self, chat: Chat, lost: Lost) -> Iterator[Chat]:
        turns, syntax = chat.turns, self.format.calls
        if any(turns[at]["role"] == "system" for at in lost.texts):
            yield from _with_fewer_systems(chat)
        if lost.tools:
            example = write_calls(syntax, [ToolCall("tool_name", {"key": "value"})])
            text = _TOOLS.format(tools=_lines([x["function"] for x in chat.tools]), example=example)
            yield replace(chat, turns=rearrange.add_to_system(turns, text), tools=[])
        if lost.documents:
            text = _DOCUMENTS.format(documents=_lines(chat.documents))
            yield replace(chat, turns=rearrange.add_to_system(turns, text), documents=[])
        yield replace(chat, turns=rearrange.calls_as_text(turns, lost.calls, syntax))
        yield replace(chat, turns=rearrange.move_text_after_calls(turns, lost.texts))
        yield replace(chat, turns=rearrange.calls_as_text(turns, lost.texts, syntax))
        yield replace(chat, turns=rearrange.results_as_text(turns, lost.texts))

    def _inputs(self, chat: Chat) -> tuple[str, dict[str, Any]]:
        """The template and its variables."""
        turns = chat.turns if self.format.calls.parallel else rearrange.one_call_a_turn(chat.turns)
        wrapped, tools = self._tokenizer.wrapped, chat.tools or None
        given = {
            "messages": [self._shaped(turn, chat.arguments_as_text) for turn in turns],
            "tools": tools,
            "documents": chat.documents or None,
        }
        try:
            source = wrapped.get_chat_template(None, tools)
        except ValueError as error:  # it has several, and no default
            raise RequestError(str(error)) from None
        return source, wrapped.special_tokens_map | chat.variables | given

    def _shaped(self, turn: Turn, arguments_as_text: bool) -> Turn:
        if arguments_as_text and (calls := turn.get("tool_calls")):
            texts = (_lines([call["function"]["arguments"]]) for call in calls)
            turn = turn | {"tool_calls": list(map(with_arguments, calls, texts))}
        if "thinking" in turn and self.format.reasoning and self.format.reasoning.as_part:
            parts = {"thinking": turn["thinking"], "text": turn["content"]}
            turn = {key: value for key, value in turn.items() if key not in _REASONING_KEYS}
            turn["content"] = [{"type": kind, kind: text} for kind, text in parts.items()]
        return turn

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
        turn = message.model_dump(exclude={*_REASONING_KEYS, "refusal"}, exclude_none=True)
        if not message.tool_calls:
            del turn["tool_calls"]
        if message.role == "developer":
            turn["role"] = "system"
        if message.role != "assistant":
            return turn
        content = rearrange.joined(message.content, message.refusal)
        reasoning = message.reasoning or message.reasoning_content or message.thinking
        if (syntax := self.format.reasoning) and not reasoning and syntax.closes in content:
            before, _, after = content.partition(syntax.closes)  # a client keeps it in the content
            said, _, reasoning = before.rpartition(syntax.opens)
            content, reasoning = (said + after).lstrip(), reasoning.strip()
        return (
            turn
            | {"content": content}
            | dict.fromkeys(_REASONING_KEYS * bool(reasoning), reasoning)
        )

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


def _after_refusal(chat: Chat, refusal: JobError) -> Iterator[Chat]:
    if refusal.kind == "TypeError":  # some add the arguments to a string
        yield replace(chat, arguments_as_text=True)
    yield from _with_fewer_systems(chat)


def _with_fewer_systems(chat: Chat) -> Iterator[Chat]:
    yield replace(chat, turns=rearrange.fold_late_systems(chat.turns))
    yield replace(chat, turns=rearrange.merge_leading_systems(chat.turns))
    yield replace(chat, turns=rearrange.fold_all_systems(chat.turns))


def _lines(values: list[Any]) -> str:
    return "\n".join(json.dumps(value, ensure_ascii=False) for value in values)


def _left_open(text: str) -> str:
    """Up to the end of the message that is continued."""
    begun, mark, rest = text.rpartition(MARK)
    if not mark:
        raise RequestError("the chat template leaves out the message that is to be continued")
    return begun if rest.startswith(" ") else begun.rstrip()  # as the template trims
