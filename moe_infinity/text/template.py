"""A checkpoint's chat template: what it can be given, and how a conversation is rendered by it."""

import contextlib
import functools
import inspect
import itertools
import json
import sys
from dataclasses import replace
from typing import Any

from moe_infinity.errors import RequestError
from moe_infinity.memory.units import MIB
from moe_infinity.text import turns as rearrange
from moe_infinity.text.conversation import Conversation, Message
from moe_infinity.text.efforts import Efforts
from moe_infinity.text.fitting import Fitting
from moe_infinity.text.learning import learn_format
from moe_infinity.text.marks import MARK, MARKS, Chat, with_arguments
from moe_infinity.text.parsing.reply import read_whole
from moe_infinity.text.parsing.splitter import FormatSplitter
from moe_infinity.text.parsing.tools import Tools
from moe_infinity.text.sandbox import Growing, JobError, Sandbox, unbudgeted
from moe_infinity.text.syntax.formats import Format
from moe_infinity.text.syntax.probe import Probe, thinking
from moe_infinity.text.syntax.writing import dumps
from moe_infinity.text.tokenizer import MOST_CHARACTERS_PER_TOKEN, Tokenizer, check_length
from moe_infinity.text.turns import REASONING_KEYS, Turn

_SUBJECT = "the chat template"


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, growing: Growing = unbudgeted) -> None:
        self._tokenizer, self._source, self._growing = tokenizer, tokenizer.template, growing
        parameters = inspect.signature(tokenizer.wrapped.apply_chat_template).parameters
        self._reserved = {"messages", "conversations", *parameters}
        self._learnt = functools.lru_cache(4)(self._learn)

    def format(self, conversation: Conversation | None = None) -> Format:
        """It may depend on the conversation's `chat_template_kwargs`."""
        return self._under(conversation.chat_template_kwargs if conversation else {})[0]

    def _under(self, given: dict[str, Any]) -> tuple[Format, Efforts]:
        if taken := sorted(given.keys() & self._reserved):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}")
        used = {k: v for k, v in given.items() if k in self._source and k not in thinking(True)}
        return self._learnt(json.dumps(used, default=repr))

    def _learn(self, given: str) -> tuple[Format, Efforts]:
        sandbox, tokenizer = Sandbox(_SUBJECT, self._growing), self._tokenizer
        variables = tokenizer.guard(json.loads(given))

        def render(probed: dict[str, Any]) -> str:
            with contextlib.suppress(JobError):
                text = sandbox.run("render", *self._job(variables | probed), MIB)
                return text if isinstance(text, str) else ""
            return ""

        probe = Probe(render if self._source else lambda _: "")
        declared = getattr(tokenizer.wrapped, "response_template", None)
        format = learn_format(probe, self._source, set(tokenizer.added.values()), declared)
        return format, Efforts.learn(probe, self._source)

    def render(self, conversation: Conversation, most_tokens: int = sys.maxsize) -> str:
        """Text for `Tokenizer.encode_chat`."""
        if not self._source:
            raise RequestError(
                "this checkpoint has no chat template; send text instead of messages"
            )
        format, efforts = self._under(conversation.chat_template_kwargs)
        sandbox = Sandbox(_SUBJECT, self._growing)

        def run(job: str, chat: Chat, argument: Any) -> Any:
            return sandbox.run(job, *self._job(_variables(chat, format)), argument)

        try:
            fitting = Fitting(format, lambda chat: run("find", chat, MARKS))
            chat = fitting.fitted(self._chat(conversation, format, efforts))
            if conversation.continue_final_message:
                *earlier, last = chat.turns
                last = last | {"content": f"{last['content']}{MARK} "}
                chat = replace(chat, turns=[*earlier, last])
            text: str | int = run("render", chat, MOST_CHARACTERS_PER_TOKEN * most_tokens + MIB)
        except JobError as error:
            raise RequestError(f"the chat template refuses these messages: {error}") from None
        if isinstance(text, int):
            check_length(text, most_tokens)
        return _left_open(str(text)) if conversation.continue_final_message else str(text)

    def _chat(self, conversation: Conversation, format: Format, efforts: Efforts) -> Chat:
        guard = self._tokenizer.guard
        turns = guard([_turn(message, format) for message in conversation.messages])
        _name_results(turns, format.calls.call_id)
        if "tool_calls" not in self._source:
            turns = rearrange.calls_as_text(turns, range(len(turns)), format.calls)
            if not format.knows_calls:
                turns = rearrange.results_as_text(turns, range(len(turns)))
        tools = guard([x.model_dump() for x in conversation.tools if not x.function.defer_loading])
        effort = conversation.reasoning_effort
        variables = efforts.variables(effort) if effort else {}
        variables |= conversation.chat_template_kwargs
        prompts = conversation.add_generation_prompt and not conversation.continue_final_message
        variables = guard(variables) | {"add_generation_prompt": prompts}
        return Chat(turns, tools, guard(conversation.documents or []), variables)

    def _job(self, variables: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The template, and all its variables."""
        wrapped = self._tokenizer.wrapped
        try:
            source = wrapped.get_chat_template(None, variables["tools"])
        except ValueError as error:  # it has several, and no default
            raise RequestError(str(error)) from None
        return source, wrapped.special_tokens_map | variables


def _variables(chat: Chat, format: Format) -> dict[str, Any]:
    def shaped(turn: Turn) -> Turn:
        if chat.arguments_as_text and (calls := turn.get("tool_calls")):
            texts = (dumps(call["function"]["arguments"]) for call in calls)
            turn = turn | {"tool_calls": list(map(with_arguments, calls, texts))}
        if turn.get("thinking") and format.reasoning and format.reasoning.as_part:
            parts = {"thinking": turn["thinking"], "text": turn["content"]}
            turn = {key: value for key, value in turn.items() if key not in REASONING_KEYS}
            turn["content"] = [{"type": kind, kind: text} for kind, text in parts.items()]
        return turn

    turns = chat.turns if format.calls.parallel else rearrange.one_call_a_turn(chat.turns)
    given = {"tools": chat.tools or None, "documents": chat.documents or None}
    return chat.variables | given | {"messages": list(map(shaped, turns))}


def _turn(message: Message, format: Format) -> Turn:
    turn = message.model_dump(exclude={*REASONING_KEYS, "refusal"}, exclude_none=True)
    if not message.tool_calls:
        del turn["tool_calls"]
    if message.role == "developer":
        turn["role"] = "system"
    if message.role != "assistant":
        return turn
    content = rearrange.joined(message.content, message.refusal)
    reasoning = message.reasoning or message.reasoning_content or message.thinking
    if not reasoning:
        reasoning, content = _apart(content, format)
    return turn | {"content": content} | dict.fromkeys(REASONING_KEYS * bool(reasoning), reasoning)


def _apart(text: str, format: Format) -> tuple[str, str]:
    """The reasoning and the content of an answer that a client has kept with its markup."""
    reasoning, opens = "", format.content.opens
    if (syntax := format.reasoning) and syntax.closes in text:
        before, _, text = text.partition(syntax.closes)
        said, _, reasoning = before.rpartition(syntax.opens)
        text = (said + text).lstrip()
    if opens and text.lstrip().startswith(opens.strip()):
        text = read_whole(FormatSplitter(format, Tools({}), False), text).content
    return reasoning.strip(), text


def _name_results(turns: list[Turn], form: str | None) -> None:
    """Give each result its tool's name, and all ids the form that the model knows."""
    known: dict[str, Turn] = {}
    indices = itertools.count()
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            known[call["id"]] = call
            if form:
                call["id"] = form.format(name=call["function"]["name"], index=next(indices))
        if call := known.get(turn.get("tool_call_id", "\0")):
            turn |= {"tool_call_id": call["id"], "name": call["function"]["name"]}


def _left_open(text: str) -> str:
    """Up to the end of the message that is continued."""
    begun, mark, rest = text.rpartition(MARK)
    if not mark:
        raise RequestError("the chat template leaves out the message that is to be continued")
    return begun if rest.startswith(" ") else begun.rstrip()  # as the template trims
