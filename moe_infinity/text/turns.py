"""Ways to rearrange a conversation for a template that would refuse it, or leave some of it out.

Each keeps all the text, and changes nothing before the message that it moves.
"""

import itertools
from collections.abc import Container
from typing import Any

from moe_infinity.text.syntax.formats import CallSyntax
from moe_infinity.text.syntax.writing import ToolCall, write_calls

Turn = dict[str, Any]  # a message, whose content is a string
REASONING_KEYS = "reasoning", "reasoning_content", "thinking"  # templates differ


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _quoted(turn: Turn) -> str:
    """Its text, for a place inside another's message."""
    tag = f"{turn['role']}-message"
    return f"<{tag}>\n{turn['content']}\n</{tag}>" if turn["content"] else ""


def count_leading_systems(turns: list[Turn]) -> int:
    return next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))


def fold_late_systems(turns: list[Turn]) -> list[Turn]:
    return _fold_systems(turns, count_leading_systems(turns))


def fold_all_systems(turns: list[Turn]) -> list[Turn]:
    return _fold_systems(turns, 0)


def _fold_systems(turns: list[Turn], start: int) -> list[Turn]:
    """Into the user's message or the result before it, or else the one after it. A user's turn of
    its own is the last resort, as that makes templates drop the reasoning before it."""
    kept, waiting = turns[:start], list[Turn]()
    for is_system, group in itertools.groupby(turns[start:], lambda x: x["role"] == "system"):
        first, *rest = group
        if is_system:
            text = joined(*map(_quoted, (first, *rest)))
            if kept and kept[-1]["role"] in ("user", "tool"):
                kept[-1] = kept[-1] | {"content": joined(kept[-1]["content"], text)}
            elif text:
                waiting = [{"role": "user", "content": text}]
            continue
        if waiting and first["role"] in ("user", "tool"):
            first = first | {"content": joined(waiting.pop()["content"], first["content"])}
        kept += [*waiting, first, *rest]
        waiting = []
    return kept + waiting or turns


def merge_leading_systems(turns: list[Turn]) -> list[Turn]:
    if (count := count_leading_systems(turns)) < 2:
        return turns
    return [turns[0] | {"content": joined(*(x["content"] for x in turns[:count]))}, *turns[count:]]


def add_to_system(turns: list[Turn], text: str) -> list[Turn]:
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": joined(turns[0]["content"], text)}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def give_empty_reasoning(turns: list[Turn]) -> list[Turn]:
    return [dict.fromkeys(REASONING_KEYS, "") | x if x["role"] == "assistant" else x for x in turns]


def drop_empty_answers(turns: list[Turn]) -> list[Turn]:
    """Such as one that was cut off while it reasoned."""
    kept = (x for x in turns if x["role"] != "assistant" or x["content"] or "tool_calls" in x)
    return list(kept) or turns


def orphans_as_text(turns: list[Turn]) -> list[Turn]:
    """Results whose calls are gone, as after a client has shortened its history."""
    orphans, may_answer = set(), False
    for at, turn in enumerate(turns):
        if turn["role"] != "tool":
            may_answer = "tool_calls" in turn
        elif not may_answer:
            orphans.add(at)
    return results_as_text(turns, orphans)


def alternate(turns: list[Turn]) -> list[Turn]:
    """The user speaks first, and then never twice without an answer between."""
    start = count_leading_systems(turns)
    kept = turns[:start]
    for turn in turns[start:]:
        role, last = turn["role"], kept[-1] if len(kept) > start else None
        if last is None:
            kept += [{"role": "user", "content": ""}] * (role == "assistant") + [turn]
        elif role == last["role"] != "tool" and "tool_calls" not in last:
            kept[-1] = last | turn | {"content": joined(last["content"], turn["content"])}
        elif role == "user" and last["role"] == "tool":
            kept[-1] = last | {"content": joined(last["content"], _quoted(turn))}
        elif role != "tool" and "tool_calls" in last:  # its calls were never answered
            call = last["tool_calls"][-1]
            result = {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"]}
            kept += [result | {"content": _quoted(turn) * (role == "user")}]
            kept += [turn] * (role != "user")
        else:
            kept.append(turn)
    return kept


def move_text_after_calls(turns: list[Turn], which: Container[int]) -> list[Turn]:
    """What the assistant said beside its calls goes before their result. As a turn of its own, it
    would teach the model to announce a call and then stop."""
    moved = list(turns)
    for at, (turn, following) in enumerate(itertools.pairwise(turns)):
        if at in which and turn.get("tool_calls") and following["role"] in ("user", "tool"):
            moved[at] = turn | {"content": ""}
            moved[at + 1] = following | {"content": joined(_quoted(turn), following["content"])}
    return moved


def calls_as_text(turns: list[Turn], which: Container[int], syntax: CallSyntax) -> list[Turn]:
    def written(turn: Turn) -> Turn:
        calls = write_calls(syntax, [ToolCall(**call["function"]) for call in turn["tool_calls"]])
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        return rest | {"content": turn["content"] + calls}

    return [written(x) if at in which and "tool_calls" in x else x for at, x in enumerate(turns)]


def results_as_text(turns: list[Turn], which: Container[int]) -> list[Turn]:
    return [
        {"role": "user", "content": f"The tool's result:\n{turn['content']}"}
        if at in which and turn["role"] == "tool"
        else turn
        for at, turn in enumerate(turns)
    ]


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each call is followed by its result, and has reasoning or content but not both."""
    ordered: list[Turn] = []
    pending: list[Turn] = []  # calls that wait for their results
    for turn in turns:
        if turn["role"] in ("user", "assistant"):
            ordered += map(_calling, pending)
            pending = []
        if calls := turn.get("tool_calls"):
            turn, pending = turn | {"tool_calls": calls[:1]}, calls[1:]
            if "thinking" in turn:
                thought = f"{turn['thinking']}\n{turn['content']}".rstrip()
                turn |= {"thinking": thought, "content": ""}
        elif turn["role"] == "tool" and pending:
            ids, last = [call["id"] for call in pending], ordered[-1].get("tool_calls", [{}])[0]
            if (answered := turn.get("tool_call_id", "")) in ids and answered != last.get("id"):
                ordered.append(_calling(pending.pop(ids.index(answered))))
        ordered.append(turn)
    return [*ordered, *map(_calling, pending)]


def _calling(call: Turn) -> Turn:
    return {"role": "assistant", "content": "", "tool_calls": [call]}
