"""Learn what a chat template leaves out, from marks in every part of a conversation."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Any, Self

from moe_infinity.errors import RequestError
from moe_infinity.text.turns import Turn, count_leading_systems

MARK = f"m{secrets.token_hex(6)}"  # no message can guess it
MARKS = rf"{MARK}([a-z0-9]+)_"  # finds their labels


@dataclass(frozen=True)
class Chat:
    """What a template is given. Its text is guarded."""

    turns: list[Turn]
    tools: list[Any]
    documents: list[dict[str, str]]
    variables: dict[str, Any]
    arguments_as_text: bool = False


def with_arguments(call: Turn, arguments: Any) -> Turn:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _mark(label: str) -> str:
    return f"{MARK}{label}_"


def marked(chat: Chat) -> Chat:
    def turn_marked(at: int, turn: Turn) -> Turn:
        if turn["content"].strip():
            turn = turn | {"content": turn["content"] + _mark(f"text{at}")}
        calls = [
            with_arguments(call, call["function"]["arguments"] | {_mark(f"call{at}x{nth}"): "a"})
            for nth, call in enumerate(turn.get("tool_calls", ()))
        ]
        return turn | {"tool_calls": calls} if calls else turn

    def tool_marked(tool: Turn) -> Turn:
        texts = {key: tool["function"][key] + _mark("tools") for key in ("name", "description")}
        return tool | {"function": tool["function"] | texts}

    return replace(
        chat,
        turns=[turn_marked(*each) for each in enumerate(chat.turns)],
        tools=[*chat.tools[:-1], *map(tool_marked, chat.tools[-1:])],
        documents=[
            {key: text + _mark("documents") for key, text in each.items()}
            for each in chat.documents
        ],
    )


@dataclass(frozen=True)
class Lost:
    """The numbers are of turns."""

    texts: set[int] = field(default_factory=set)
    calls: set[int] = field(default_factory=set)
    tools: bool = False
    documents: bool = False

    @classmethod
    def of(cls, chat: Chat, labels: list[str]) -> Self:
        """A late system message that is moved up counts too: it would change all that follows,
        and the prefix cache would miss."""
        places, leading = {x: at for at, x in enumerate(labels)}, count_leading_systems(chat.turns)
        texts, calls, reached = set(), set(), -1
        for at, turn in enumerate(chat.turns):
            place, is_system = places.get(f"text{at}", -1), turn["role"] == "system"
            if turn["content"].strip() and (place < 0 or (is_system and place < reached)):
                texts.add(at)
            if at >= leading:
                reached = max(reached, place)
            if any(f"call{at}x{x}" not in places for x in range(len(turn.get("tool_calls", ())))):
                calls.add(at)
        tools = bool(chat.tools) and "tools" not in places
        return cls(texts, calls, tools, any(chat.documents) and "documents" not in places)

    def error(self, chat: Chat) -> RequestError:
        turn = chat.turns[min(self.texts | self.calls, default=0)]
        start = turn["content"][:40].encode(errors="ignore").decode()  # without the guard's seams
        return RequestError(
            f"the chat template has no place for the {turn['role']!r:.40} message {start!r}, "
            "and would leave it out"
        )
