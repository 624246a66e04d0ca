"""Stop strings apply to the answer, and not to its reasoning or its calls."""

import pytest
from answering import END, prepare

from chats import TEMPLATES, TOOLS, format_of
from moe_infinity.engine.request import Completion, Token
from moe_infinity.text.parsing.reply import Reply
from moe_infinity.text.syntax.writing import ToolCall, write_calls


def answer(name, thought, text, **chat):
    """What a client gets of a model that writes so."""
    frontend, prepared = prepare(name, {"reasoning_effort": "high"} | chat, stop=["Answer:"])
    if syntax := format_of(name).reasoning:
        is_open = frontend.spell(prepared.prompt.tokens).rstrip().endswith(syntax.opens)
        text = f"{syntax.opens * (not is_open)}{thought}{syntax.closes}{text}"
    completion = Completion(prepared.prompt, True)
    tokens = frontend.tokens(text, 9999, special=False)
    for token in [*tokens, END]:
        if not completion.finish_reason:
            completion.add(Token(None, completion, token, 0, "stop" if token == END else None))
    return prepared.new_parser().feed(completion.text, "stop"), completion.stop_string


@pytest.mark.parametrize("name", [name for name in TEMPLATES if format_of(name).reasoning])
def test_the_reasoning_may_hold_a_stop_string(name):
    text = format_of(name).content.opens + "Four. Answer: 4"
    assert answer(name, "My Answer: 4", text) == (Reply("Four. ", "My Answer: 4"), "Answer:")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_may_hold_one(name):
    call = ToolCall("get_weather", {"city": "Answer: Oslo"})
    reply, stop = answer(name, "Hm.", write_calls(format_of(name).calls, [call]), tools=TOOLS)
    assert (reply.tool_calls, stop) == ([call], None)
