"""Have a chat template render made-up answers, whose parts can be found again in its text."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from moe_infinity.text.syntax.writing import ToolCall, dumps
from moe_infinity.text.turns import REASONING_KEYS, Turn

QUESTION, THOUGHT, CONTENT, RESULT = "zqask", "zqthought", "zqsaid", "zqresult"
NAMES, KEYS, IDS = ("zqnamea", "zqnameb"), ("zqkeya", "zqkeyb"), ("zqcallida", "zqcallidb")
TEXT, NUMBER = "zqtext", 73519

Render = Callable[[dict[str, Any]], str]  # gives "" if the template refuses these variables

_PROPERTIES = {key: {"type": "string", "description": "A text"} for key in KEYS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": x, "description": "A", "parameters": _PARAMETERS}}
    for x in NAMES
]
_ASKED = {"role": "user", "content": QUESTION}


def thinking(is_on: bool) -> dict[str, bool]:
    """The variables by which templates turn it on and off."""
    return dict.fromkeys(("enable_thinking", "thinking"), is_on)


class Probe:
    """Each method gives the text after the user's question, or "" if the template has none."""

    def __init__(self, render: Render) -> None:
        self._render = render

    def _after_question(self, turns: Sequence[Turn], **variables: Any) -> str:
        given = {"messages": [_ASKED, *turns], "tools": _TOOLS, "add_generation_prompt": False}
        return self._render(given | thinking(True) | variables).partition(QUESTION)[2]

    def prompt(self, **variables: Any) -> str:
        return self._after_question([], add_generation_prompt=True, **variables)

    def answer(
        self, *calls: ToolCall, thought: str = "", content: str = "", then: Turn | None = None
    ) -> str:
        """It shows the thought, the content and every call's name."""
        wanted = [thought, content, *(call.name for call in calls)]
        texts = (
            self._after_question([turn, then] if then else [turn])
            for turn in _shapes(calls, thought, content)
        )
        return next((text for text in texts if text and all(x in text for x in wanted)), "")

    def past_answer(self) -> str:
        """Up to the next question."""
        return self.answer(content=CONTENT, then=_ASKED).partition(QUESTION)[0]

    def answered_call(self, call: ToolCall) -> str:
        result = {"role": "tool", "content": RESULT, "tool_call_id": IDS[0], "name": call.name}
        return self.answer(call, then=result).partition(RESULT)[0]

    def thought_as_part(self) -> str:
        parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": CONTENT}]
        text = self._after_question([{"role": "assistant", "content": parts}])
        is_dumped = any(quote + THOUGHT + quote in text for quote in "'\"")
        return text if THOUGHT in text and not is_dumped else ""


def _shapes(calls: Sequence[ToolCall], thought: str, content: str) -> Iterator[Turn]:
    """Templates differ in what they take for an assistant's message."""

    def listed(shown: Callable[[Any], Any]) -> Turn:
        functions = ({"name": x.name, "arguments": shown(x.arguments)} for x in calls)
        each = zip(IDS, functions, strict=False)
        return {"tool_calls": [{"id": id, "type": "function", "function": x} for id, x in each]}

    thoughts = dict.fromkeys(REASONING_KEYS, thought)
    turn = {"role": "assistant", "content": content} | (thoughts if thought else {})
    turn |= listed(dict) if calls else {}
    yield turn
    if not thought:
        yield turn | thoughts
    if calls:
        yield turn | listed(dumps)
        yield turn | listed(dumps) | {"content": content or None}
