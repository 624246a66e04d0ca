"""What any template writes for a call, the parser reads back, wherever the text is split."""

import contextlib
import json

import jinja2
import pytest
from answering import frontend_of, joined, parse
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

from chats import (
    NAMES,
    TEMPLATES,
    TOOLS,
    conversation_for,
    format_of,
    source_of,
    template_for,
    tokenizer_for,
    with_template,
)
from moe_infinity.engine.params import SamplingParams
from moe_infinity.errors import RequestError
from moe_infinity.text import sandboxed
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.frontend import end_tokens
from moe_infinity.text.parsing.reply import Reply
from moe_infinity.text.syntax.known import TAUGHT
from moe_infinity.text.syntax.markup import common_end, common_start
from moe_infinity.text.syntax.writing import ToolCall, write_calls
from moe_infinity.text.template import ChatTemplate
from moe_infinity.text.turns import REASONING_KEYS
from tiny import byte_tokenizer

FIRST = ToolCall("get_weather", {"city": 'São\n"Paulo" <b>', "days": 2, "hours": [True, False]})
SECOND = ToolCall("get_weather", {"city": "12"})
USER = {"role": "user", "content": "Rain?"}
# These render no call. They are taught a syntax, or the table has theirs.
SHOW_NO_CALLS = {
    "HuggingFaceTB-SmolLM3-3B",
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
    "Qwen3-ASR",
    "google-gemma-2-2b-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "llama-cpp-rwkv-world",
    "microsoft-Phi-3.5-mini-instruct",
}


def after_the_question(name, *turns, **options):
    """By Jinja alone: nothing is rearranged."""
    given = {"messages": [USER, *turns], "tools": TOOLS, "bos_token": "<s>", "eos_token": "</s>"}
    given |= conversation_for(name, [USER]).chat_template_kwargs | options
    return sandboxed.render(source_of(name), given, 10**6).partition("Rain?")[2]


def own_calls(name, calls):
    """The text of an assistant's turn, if the template has a way to show these calls."""
    for shown, content in [(dict, ""), (json.dumps, ""), (json.dumps, None)]:
        functions = [{"name": x.name, "arguments": shown(x.arguments)} for x in calls]
        listed = [{"id": "abcdefghi", "type": "function", "function": x} for x in functions]
        turn = {"role": "assistant", "content": content, "reasoning_content": ""}
        with contextlib.suppress(TypeError, jinja2.TemplateError):
            text = after_the_question(name, turn | {"tool_calls": listed})
            if "Paulo" in text:
                return text
    return None


@pytest.mark.parametrize("name", NAMES)
def test_a_call_that_the_template_renders_is_read_back(name):
    format = format_of(name)
    calls = [FIRST, SECOND] if format.calls.parallel else [FIRST]
    text = own_calls(name, calls)
    assert (text is None) == (name in SHOW_NO_CALLS)
    if text is None:
        text = write_calls(format.calls, calls)
    else:  # what a model would write: after its prompt, and before its end token
        plain = after_the_question(name, {"role": "assistant", "content": "A", "reasoning": ""})
        prompt = after_the_question(name, add_generation_prompt=True)
        begun = common_start(prompt, text)
        # Command R+ has a system message between the question and its prompt's last token.
        text = text.removeprefix(begun).removeprefix("<|CHATBOT_TOKEN|>")
        if (format.calls.ends_turn or "\0") in text:
            text = text.partition(format.calls.ends_turn)[0]
        else:
            text = text.removesuffix(common_end(text, plain))
        if format.reasoning and begun.rstrip().endswith(format.reasoning.opens):
            text = format.reasoning.opens + text
    reply = parse(format, text)
    assert reply.tool_calls == calls
    assert (reply.content.strip(), reply.reasoning) == ("", "")


@pytest.mark.parametrize("name", [x for x in NAMES if format_of(x).reasoning])
def test_a_thought_and_an_answer_come_apart(name):
    format = format_of(name)
    thought = f"{format.reasoning.opens}I wonder{format.reasoning.closes}"
    assert parse(format, f"{thought}{format.content.opens}Dry.") == Reply("Dry.", "I wonder")
    turn = {"role": "assistant", "content": "Dry."} | dict.fromkeys(REASONING_KEYS, "I wonder")
    if "I wonder" in (text := after_the_question(name, turn, thinking=True)):
        text = text[text.index("I wonder") : text.index("Dry.") + 4]
        assert parse(format, text, reasons=True) == Reply("Dry.", "I wonder")


def test_a_family_that_nobody_has_seen_needs_no_code():
    source = (
        "{% for m in messages %}@{{ m.role }}:"
        "{% if m.reasoning %}<muse>{{ m.reasoning }}</muse>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}<do what='{{ c.function.name }}'>"
        "{% for k, v in c.function.arguments.items() %}<with {{ k }}>{{ v }}</with>{% endfor %}"
        "</do>{% endfor %}<over>{% endfor %}{% if add_generation_prompt %}@assistant:{% endif %}"
    )
    text = "<muse>Hm</muse>So<do what='get_weather'><with city>12</with></do>"
    assert parse(ChatTemplate(with_template(source)).format(), text) == Reply("So", "Hm", [SECOND])


def test_a_syntax_that_cannot_be_derived_is_named_in_the_log(caplog):
    source = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name }}{{ c.function.arguments.values() | join }}{% endfor %}{% endfor %}"
    )
    assert ChatTemplate(with_template(source)).format().calls == TAUGHT
    assert "cannot be derived" in caplog.text


def test_the_syntax_follows_the_template_s_variables():
    name = "IFM-K2-Horizon"
    chat = conversation_for(name, [USER], chat_template_kwargs={"tool_call_format": "json"})
    assert template_for(name).format(chat).calls.envelope
    assert template_for(name).format().calls.text_argument


@pytest.mark.parametrize(
    ("name", "token"),
    [
        ("GLM-4.7-Flash", "<|observation|>"),
        ("google-gemma-4-31B-it", "<|tool_response>"),
        ("openai-gpt-oss-120b", "<|call|>"),
        ("meetkai-functionary-medium-v3.1", "<|eom_id|>"),
    ],
)
def test_the_token_that_waits_for_results_ends_an_answer(name, token):
    assert tokenizer_for(name).spell(end_tokens(tokenizer_for(name))) == f"</s>{token}"


def test_a_tag_of_a_tool_s_result_ends_no_answer():
    assert format_of("MiniMax-M2").calls.ends_turn is None


BITS = [*"\"'\\\n a1{}[]():,=é😀", "true", "null", "007", "1e3", "<b>", "</b>", "</parameter>"]
BITS += ["<tool_call>", "</tool_call>", "</think>", "\\u00e9", "</arg_value>", "&amp;"]
# A closing tag gets a full stop: right before more markup, it would have two readings.
TEXTS = st.lists(st.sampled_from(BITS).map(lambda x: x + "." * x.startswith("</")), max_size=6)
TEXTS = TEXTS.map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)
KINDS = {"a": "string", "b": "string", "c": "array"}
SCHEMA = {"properties": {key: {"type": kind} for key, kind in KINDS.items()}}
EVERY_SYNTAX = list({format_of(name).calls: name for name in NAMES}.values())


@pytest.mark.parametrize("name", EVERY_SYNTAX)
@settings(max_examples=15)
@given(data=st.data())
def test_random_values_are_streamed_as_they_are_parsed_whole(name, data):
    format, schema = format_of(name), SCHEMA
    items = VALUES
    if format.calls.item:  # only the schema tells its items' types
        listed = {"c": {"type": "array", "items": {"type": "string"}}}
        items, schema = TEXTS, {"properties": SCHEMA["properties"] | listed}
    arguments = st.fixed_dictionaries({"a": TEXTS, "b": TEXTS, "c": st.lists(items, max_size=2)})
    calls = data.draw(st.lists(arguments, min_size=1, max_size=1 + format.calls.parallel))
    calls = [ToolCall("find", each) for each in calls]
    text = write_calls(format.calls, calls)
    cuts = data.draw(st.lists(st.integers(0, len(text)), max_size=3))
    assert parse(format, text, schemas={"find": schema}, cuts=cuts) == Reply(tool_calls=calls)


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=15)
@given(data=st.data())
def test_a_damaged_call_is_read_alike_wherever_it_is_split(name, data):
    text = write_calls(format_of(name).calls, [FIRST, SECOND])
    begin, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 20))
    text = text[:begin] + data.draw(TEXTS) + text[begin + length :]
    ending, reasons = data.draw(st.sampled_from(["stop", "length"])), data.draw(st.booleans())
    reasons &= bool(format_of(name).reasoning)
    reply = parse(format_of(name), text, ending=ending, reasons=reasons, cuts=[begin])
    assert len(reply.tool_calls) <= 3


DECLARED = {
    "start_anchor": "[assistant]",
    "fields": {
        "thinking": {"open": "((", "close": "))"},
        "content": {},
        "tool_calls": {
            "open_pattern": r"RUN (?P<name>\w+) ",
            "close": ";",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def declaring(declared, source=None, **options):
    tokenizer = with_template(source or byte_tokenizer().chat_template, response_template=declared)
    chat = Conversation.parse({"messages": [USER], "tools": TOOLS} | options)
    return frontend_of(tokenizer).prepare(chat, SamplingParams())


@pytest.mark.parametrize(
    ("text", "ending", "expected"),
    [
        ('((Hm))So RUN get_weather {"city": "12"};', "stop", Reply("So", "Hm", [SECOND])),
        ('So RUN get_weather {"city": "1', "length", Reply("So ")),
        ("So RUN get_weather {oh};", "stop", Reply("So RUN get_weather {oh};")),
    ],
)
def test_a_response_template_comes_first(text, ending, expected):
    new_parser = declaring(DECLARED).new_parser
    parser = new_parser()
    reply = joined([*map(parser.feed, text), parser.feed("", ending)])
    assert (reply.content.strip(), reply.reasoning) == (
        expected.content.strip(),
        expected.reasoning,
    )
    assert reply.tool_calls == expected.tool_calls
    assert new_parser().feed(text, ending) == reply


def test_calls_that_only_a_response_template_describes_cannot_be_enforced():
    with pytest.raises(RequestError, match="cannot be enforced in this checkpoint's response_"):
        declaring(DECLARED, tool_choice="required")


@pytest.mark.parametrize(
    ("name", "family"), [("google-gemma-4-31B-it", "gemma4"), ("Qwen3.5-4B", "qwen3_5")]
)
def test_a_response_template_that_agrees_keeps_streaming_and_grammars(name, family):
    (declared,) = (x for names, x in _RESPONSE_TEMPLATE_FALLBACKS.items() if family in names)
    tokenizer = with_template(source_of(name), response_template=declared)
    assert ChatTemplate(tokenizer).format() == format_of(name)


def test_a_broken_response_template_is_named_in_the_log(caplog):
    assert declaring({"fields": 1}).new_parser().feed("Dry", "stop") == Reply("Dry")
    assert "response_template is passed over" in caplog.text
