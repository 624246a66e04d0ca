"""No message is lost, in any of the chat templates that llama.cpp ships."""

import pytest
from tokenizers.processors import TemplateProcessing

from chats import (
    NAMES,
    NEEDS,
    NOT_FOR_CHATS,
    TOOLS,
    conversation_for,
    template_for,
    tokenizer_for,
    with_template,
)
from moe_infinity.errors import RequestError
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.frontend import Frontend
from moe_infinity.text.sandbox import unbudgeted
from moe_infinity.text.template import ChatTemplate
from moe_infinity.text.tokenizer import Tokenizer
from tiny import byte_tokenizer

NEEDS_REASONING = "IFM-K2-Horizon"
# These show a late system message in place, and then leave out their own default one.
DROP_THEIR_DEFAULT = "muse-glimmer", "unsloth-Apriel-1.5"
CALL = {"id": "call_0", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}


def said(role, content, **fields):
    return {"role": role, "content": content} | fields


TALK = [
    said("system", "Be brief"),
    said("user", "Any rain"),
    said("assistant", "Not today"),
    said("user", "And snow"),
]
WORK = [
    *TALK,
    said("assistant", "Let me look", tool_calls=[CALL]),
    said("tool", "Two metres", tool_call_id="call_0"),
    said("assistant", "A lot"),
    said("user", "Thank you"),
]


def fit_for(name, messages):
    thought = {"reasoning": ""} if name == NEEDS_REASONING else {}
    return [x | thought if x["role"] == "assistant" else x for x in messages]


def render(name, messages, **options):
    return template_for(name).render(conversation_for(name, messages, **options))


@pytest.mark.parametrize("name", NAMES)
def test_a_plain_chat_is_rendered_as_by_transformers(name):
    needs = NEEDS.get(name, {})
    expected = tokenizer_for(name).wrapped.apply_chat_template(
        fit_for(name, TALK[1:]),
        add_generation_prompt=True,
        tokenize=False,
        **needs.get("chat_template_kwargs", needs),
    )
    assert render(name, TALK[1:]) == expected


@pytest.mark.parametrize("name", NAMES)
def test_every_role_is_shown(name):
    opening = [said("system", "First rule"), said("developer", "Second rule")]
    prompt = render(name, [*opening, *WORK], tools=TOOLS, documents=[{"text": "An almanac"}])
    texts = [x["content"] for x in (*opening, *WORK)] + ["get_weather", "Oslo", "An almanac"]
    assert [text for text in texts if text not in prompt] == []


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("name", NAMES)
def test_a_late_message_is_shown_and_changes_nothing_before_it(name, role):
    chats = [(TALK, {}), (WORK[:6], {"tools": TOOLS})]
    for messages, options in chats + [(TALK[1:], {})] * (name not in DROP_THEIR_DEFAULT):
        usual = render(name, messages, **options)
        for at, before in enumerate(messages, 1):
            if before["role"] != "system" and "tool_calls" not in before:
                late = [*messages[:at], said(role, "Use metres"), *messages[at:]]
                prompt = render(name, late, **options)
                assert prompt.count("Use metres") == 1
                assert prompt.startswith(
                    usual[: usual.index(before["content"])] + before["content"]
                )
                assert [x for x in messages if x["content"] not in prompt] == []


CALLING = said("assistant", "", tool_calls=[CALL])
RESULT = said("tool", "Two metres", tool_call_id="call_0")
HISTORIES = {
    "two user turns in a row": [*TALK, said("user", "Or hail")],
    "a user's turn after a tool's": [*TALK, CALLING, RESULT, said("user", "Or hail")],
    "two answers in a row": [*TALK[:3], said("assistant", "Nor later"), TALK[3]],
    "an answer that was cut off while it reasoned": [*TALK, said("assistant", ""), TALK[1]],
    "a call that was interrupted": [*TALK, CALLING, said("user", "Never mind")],
    "a result whose call is gone": [*TALK, RESULT],
    "a greeting first": [TALK[0], said("assistant", "Welcome"), TALK[1]],
    "a second round of calls": [*TALK, CALLING, RESULT, CALLING, RESULT],
    "no user's turn": [TALK[0], CALLING, RESULT],
}
AWKWARD = {
    "a": {"type": ["string", "null"], "default": 1},
    "b": {"anyOf": [{"$ref": "#/$defs/B"}, {"enum": [1, None]}]},
    "c": {"type": "array"},
    "d": True,
}


@pytest.mark.parametrize("name", NAMES)
def test_no_history_of_an_agent_s_is_refused(name):
    for kind, messages in HISTORIES.items():
        prompt = render(name, messages, tools=TOOLS)
        assert [x for x in messages if x["content"] not in prompt] == [], kind
    tools = [{"function": {"name": "odd_one", "parameters": {"properties": AWKWARD}}}]
    assert "odd_one" in render(name, TALK, tools=tools)


@pytest.mark.parametrize("name", NAMES)
def test_every_effort_is_taken(name):
    for effort in ("none", "medium", "max"):
        assert "And snow" in render(name, TALK, reasoning_effort=effort)


def test_only_the_remedy_that_is_needed_is_used():
    name = "mistralai-Ministral-3-14B-Reasoning-2512"
    before = render(name, [*TALK, CALLING, RESULT], tools=TOOLS).partition("Two metres")[0]
    prompt = render(name, HISTORIES["a user's turn after a tool's"], tools=TOOLS)
    assert (
        prompt == f"{before}Two metres\n\n<user-message>\nOr hail\n</user-message>[/TOOL_RESULTS]"
    )
    assert render(name, HISTORIES["two user turns in a row"]).endswith("snow\n\nOr hail[/INST]")


def test_a_template_that_has_a_place_for_it_is_left_alone():
    prompt = render("Qwen-Qwen3-0.6B", [TALK[1], said("developer", "Use metres")])
    assert "Any rain<|im_end|>\n<|im_start|>system\nUse metres<|im_end|>" in prompt


def test_a_message_that_has_no_place_is_refused_by_name():
    with pytest.raises(RequestError, match="no place for the 'critic' message 'Too vague'"):
        render("Qwen-Qwen3-0.6B", [TALK[1], said("critic", "Too vague")])
    with pytest.raises(RequestError, match="no place for the 'user' message 'Any rain'"):
        ChatTemplate(with_template("{{ messages[-1].content }}")).render(
            Conversation.parse(TALK[1:])
        )


@pytest.mark.parametrize("name", NOT_FOR_CHATS)
def test_a_template_for_speech_or_translation_refuses_a_chat(name):
    with pytest.raises(RequestError, match="the chat template"):
        render(name, TALK)


@pytest.mark.parametrize(
    ("lead", "special", "count"), [("", None, 0), ("", True, 1), ("<s>", True, 1)]
)
def test_add_special_tokens_gives_a_chat_one_bos(lead, special, count):
    reference = byte_tokenizer()
    reference.chat_template = lead + "{{ messages[0].content }}"
    reference.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", None, [("<s>", 1)])
    frontend = Frontend(Tokenizer(reference), None, [], unbudgeted)
    tokens = frontend.tokens(Conversation.parse(TALK[1:2]), 99, special=special)
    assert reference.decode(tokens) == "<s>" * count + "Any rain"
