"""Stop strings apply to the answer, and not to its reasoning or its calls."""

import pytest
from answering import format_of, prepare

from chats import TEMPLATES, TOOLS
from moe_infinity.engine.request import Completion, Token
from moe_infinity.text.parsing.calls import ToolCall, write_calls
from moe_infinity.text.parsing.reply import Reply


def answer(name, thought, text, **chat):
    """What a client gets of a model that writes so."""
    frontend, prepared = prepare(name, {"reasoning_effort": "high"} | chat, stop=["Answer:"])
    if syntax := format_of(name).reasoning:
        is_open = frontend.spell(prepared.prompt.tokens).rstrip().endswith(syntax.opens)
        text = f"{syntax.opens * (not is_open)}{thought}{syntax.closes}{syntax.between_turns}{text}"
    completion = Completion(prepared.prompt, True)
    tokens = frontend.tokens(text, 9999, special=False)
    for at, token in enumerate(tokens, 1):
        if not completion.finish_reason:
            reason = "length" if at == len(tokens) else None
            completion.add(Token(None, completion, token, 0, reason))
    return prepared.new_parser().feed(completion.text, last=True), completion.finish_reason


@pytest.mark.parametrize("name", [name for name in TEMPLATES if format_of(name).reasoning])
def test_the_reasoning_may_hold_a_stop_string(name):
    text = format_of(name).reasoning.then + "Four. Answer: 4"
    assert answer(name, "My Answer: 4", text) == (Reply("Four. ", "My Answer: 4"), "stop")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_may_hold_one(name):
    call = ToolCall("get_weather", {"city": "Answer: Oslo"})
    reply, reason = answer(name, "Hm.", write_calls(format_of(name).calls, [call]), tools=TOOLS)
    assert (reply.tool_calls, reason) == ([call], "length")
