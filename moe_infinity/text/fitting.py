"""Rearrange a conversation until a chat template takes it, and shows all of it.

Templates leave out what they have no place for, without a word. So each arrangement is rendered
with a mark in every part, to see which come through.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from moe_infinity.text import turns as rearrange
from moe_infinity.text.marks import Chat, Lost, marked
from moe_infinity.text.sandbox import JobError
from moe_infinity.text.syntax.formats import Format
from moe_infinity.text.syntax.writing import ToolCall, dumps, write_calls
from moe_infinity.text.turns import Turn

_TOOLS = "You can call these tools, each described in JSON:\n{}"
_EXAMPLE = "To call one, write exactly this, with its name and its arguments:\n{}"
_SCHEMA = "Its parameters, as a JSON schema: {}"
_DOCUMENTS = "You can use these documents, each given in JSON:\n{}"

Remedy = Callable[[Chat], Chat]
_FEWER_SYSTEMS = (
    rearrange.fold_late_systems,
    rearrange.merge_leading_systems,
    rearrange.fold_all_systems,
)


class Fitting:
    def __init__(self, format: Format, find_marks: Callable[[Chat], list[str]]) -> None:
        """`find_marks` raises a JobError if the template refuses."""
        self._format, self._find_marks = format, find_marks

    def fitted(self, chat: Chat) -> Chat:
        tried = [chat]
        while True:
            try:
                lost = self._lost(chat)
            except JobError as refusal:
                chat, lost = self._accepted(chat, refusal)
            if lost == Lost():
                return chat
            changed = next(
                (x for x in self._after_loss(chat, lost) if x not in (chat, *tried)), None
            )
            if changed is None:
                raise lost.error(chat)
            tried.append(chat := changed)

    def _lost(self, chat: Chat) -> Lost:
        return Lost.of(chat, self._find_marks(marked(chat)))

    def _accepted(self, chat: Chat, refusal: JobError) -> tuple[Chat, Lost]:
        """A refusal does not say what would help. So remedies are added until it ends, and then
        those that were not needed are taken back."""
        used, changed = list[Remedy](), chat
        for remedy in self._after_refusal(refusal):
            if changed != (changed := remedy(changed)):
                used.append(remedy)
                with contextlib.suppress(JobError):
                    best = changed, self._lost(changed)
                    break
        else:
            raise refusal
        for remedy in used[-2::-1]:
            fewer = [each for each in used if each is not remedy]
            changed = functools.reduce(lambda chat, each: each(chat), fewer, chat)
            with contextlib.suppress(JobError):
                best, used = (changed, self._lost(changed)), fewer
        return best

    def _after_refusal(self, refusal: JobError) -> Iterator[Remedy]:
        """The mildest first."""
        if refusal.kind == "TypeError":  # some add the arguments to a string
            yield lambda chat: replace(chat, arguments_as_text=True)
        late, leading, every = map(_on_turns, _FEWER_SYSTEMS)
        yield from (late, leading)
        yield _on_turns(rearrange.give_empty_reasoning)
        yield _on_turns(rearrange.drop_empty_answers)
        yield _on_turns(rearrange.orphans_as_text)
        yield _on_turns(rearrange.alternate)
        yield lambda chat: _on_turns(rearrange.alternate)(every(chat))
        yield lambda chat: replace(chat, tools=list(map(_with_its_schema_as_text, chat.tools)))
        yield _on_turns(self._all_as_text)

    def _all_as_text(self, turns: list[Turn]) -> list[Turn]:
        every = range(len(turns))
        turns = rearrange.calls_as_text(turns, every, self._format.calls)
        return rearrange.alternate(rearrange.results_as_text(turns, every))

    def _after_loss(self, chat: Chat, lost: Lost) -> Iterator[Chat]:
        turns, syntax = chat.turns, self._format.calls
        if any(turns[at]["role"] == "system" for at in lost.texts):
            yield from (_on_turns(each)(chat) for each in _FEWER_SYSTEMS)
        if lost.tools:
            yield self._teaching_tools(chat)
        if lost.documents:
            text = _DOCUMENTS.format(_lines(chat.documents))
            yield replace(chat, turns=rearrange.add_to_system(turns, text), documents=[])
        yield replace(chat, turns=rearrange.calls_as_text(turns, lost.calls, syntax))
        yield replace(chat, turns=rearrange.move_text_after_calls(turns, lost.texts))
        yield replace(chat, turns=rearrange.calls_as_text(turns, lost.texts, syntax))
        yield replace(chat, turns=rearrange.results_as_text(turns, lost.texts))

    def _teaching_tools(self, chat: Chat) -> Chat:
        example = write_calls(self._format.calls, [ToolCall("tool_name", {"key": "value"})])
        text = rearrange.joined(
            _TOOLS.format(_lines([tool["function"] for tool in chat.tools])),
            _EXAMPLE.format(example) * self._format.is_enforceable,
        )
        return replace(chat, turns=rearrange.add_to_system(chat.turns, text), tools=[])


def _with_its_schema_as_text(tool: Turn) -> Turn:
    """Templates that rewrite a schema know only some of its keywords."""
    function = tool["function"]
    text = rearrange.joined(function["description"], _SCHEMA.format(dumps(function["parameters"])))
    plain = {"description": text, "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": function | plain}


def _on_turns(change: Callable[[list[Turn]], list[Turn]]) -> Remedy:
    return lambda chat: replace(chat, turns=change(chat.turns))


def _lines(values: Sequence[Any]) -> str:
    return "\n".join(map(dumps, values))
