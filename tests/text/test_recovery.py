"""Models write their calls imperfectly. One is recovered where it has only one reading."""

import pytest
from answering import after_reasoning, parse, prepare

from chats import TEMPLATES, TOOLS, format_of
from moe_infinity.text.conversation import INVALID_JSON
from moe_infinity.text.parsing.reply import Reply
from moe_infinity.text.syntax.writing import ToolCall, write_calls

XML, JSON, GLM = "Qwen3.5-4B", "Qwen-Qwen3-0.6B", "GLM-4.7-Flash"
GEMMA, GRANITE = "google-gemma-4-31B-it", "ibm-granite-granite-3.3-2B-Instruct"
OSLO = ToolCall("get_weather", {"city": "Oslo"})
HEAD, CITY = "<tool_call>\n<function=get_weather>\n", "<parameter=city>\nOslo\n</parameter>\n"
TAIL, OBJECT = "</function>\n</tool_call>", '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
WHOLE = HEAD + CITY + TAIL


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (XML, WHOLE.removeprefix("<tool_call>\n")),
        (XML, WHOLE.removesuffix("</tool_call>")),
        (XML, WHOLE.replace("</function>\n", "")),
        (XML, HEAD + CITY),
        (XML, WHOLE.replace("\n</parameter>", "")),
        (XML, WHOLE.replace("\n", "")),
        (XML, f"<tool_call>\n{WHOLE}\n</tool_call>"),
        (XML, WHOLE.replace("=city", '="city"')),
        (XML, WHOLE.replace("=city", ' name="city"').replace("=get_weather", "='get_weather'")),
        (XML, HEAD + '{"city": "Oslo"}\n' + TAIL),
        (XML, f"<tool_call>\n{OBJECT}\n</tool_call>"),
        (GLM, "<tool_call>get_weather\n<arg_key>city</arg_key> <arg_value>Oslo</tool_call>"),
        (JSON, f"<tool_call>{OBJECT}"),
        (JSON, f"<tool_call>{OBJECT[:-1]}</tool_call>"),
        (JSON, f"<tool_call>{OBJECT}}}</tool_call>"),
        (JSON, f"<tool_call>[{OBJECT}]</tool_call>"),
        (JSON, "<tool_call>{'name': 'get_weather', 'parameters': {'city': 'Oslo',}}</tool_call>"),
        (JSON, r'<tool_call>{"name": "get_weather", "arguments": "{\"city\": \"Oslo\"}"}'),
        (JSON, '<tool_call>{"name": "get_weather", "city": "Oslo"}</tool_call>'),
        (GRANITE, '<tool_call>[{"arguments": {"city": "Oslo"}, "name": "get_weather"}]'),
        (GEMMA, '<|tool_call>call:get_weather{"city": "Oslo"}<tool_call|>'),
        ("MiniMax-M2", '<invoke name=get_weather><parameter name="city">Oslo</parameter></invoke>'),
        ("Mistral-Small-3.2-24B-Instruct-2506", '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}'),
    ],
)
def test_missing_and_misplaced_tags(name, text):
    assert parse(format_of(name), f"Let me see.\n{text}") == Reply("Let me see.", "", [OSLO])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.get_weather <|constrain|>json",
        "<|channel|>analysis to=functions.get_weather code",
        "<|channel|>commentary to=get_weather",
        " to=functions.get_weather<|channel|>commentary json",
    ],
)
def test_gpt_oss_s_channels(header):
    format, then = format_of("openai-gpt-oss-120b"), "<|end|><|start|>assistant"
    thought = f"<|channel|>analysis<|message|>Hm.{then}"
    call = f'{header}<|message|>{{"city": "Oslo"}}'
    assert parse(format, thought + call) == Reply("", "Hm.", [OSLO])
    preamble = f"<|channel|>commentary<|message|>So.{then}"
    assert parse(format, thought + preamble + call) == Reply("So.", "Hm.", [OSLO])
    answer = f"{thought}<|channel|>final<|message|>Go to=functions.x"
    assert parse(format, answer) == Reply("Go to=functions.x", "Hm.")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Hm.\n{WHOLE}", Reply("", "Hm.", [OSLO])),
        (f"Hm.\n{WHOLE}\n{WHOLE}\n</think>\n", Reply("", "Hm.", [OSLO, OSLO])),
        (f"Try {WHOLE} or not.", Reply("", f"Try {WHOLE} or not.")),
        (f"Try {WHOLE}</think>No.", Reply("No.", f"Try {WHOLE}")),
        (
            f"{HEAD}<parameter=city>no</think>{WHOLE}",
            Reply("", f"{HEAD}<parameter=city>no", [OSLO]),
        ),
    ],
)
def test_a_call_inside_the_reasoning_counts_only_if_the_answer_ends_with_it(text, expected):
    assert parse(format_of(XML), text, reasons=True) == expected


@pytest.mark.parametrize(
    "value",
    [
        "a </parameter> b",
        "a\n</parameter>\nb",
        "</function>\n</tool_call> b",
        "Write <parameter=days>1</parameter></function></tool_call> to ask.",
        "\n a\n",
        f"As in:\n{WHOLE}\n{HEAD}{CITY}<parameter=days>\n1\n</parameter>\n{TAIL}",
    ],
)
def test_markup_inside_a_value_stays_there(value):
    calls = [ToolCall("get_weather", {"city": value, "days": 2})]
    text = write_calls(format_of(XML).calls, calls)
    assert parse(format_of(XML), f"{text}\nThere.") == Reply("There.", "", calls)


@pytest.mark.parametrize("name", [XML, GLM, "MiniMax-M2", "deepseek-ai-DeepSeek-V4", "Kimi-K3"])
@pytest.mark.parametrize("unclosed", ["Oslo", "2"])
def test_a_value_that_is_not_closed_ends_where_the_next_begins(name, unclosed):
    call, syntax = ToolCall("get_weather", {"city": "Oslo", "days": 2}), format_of(name).calls
    whole = write_calls(syntax, [call])
    text = whole.replace(unclosed + syntax.closes_text.rstrip(), unclosed)
    assert text != whole
    assert parse(format_of(name), text) == Reply(tool_calls=[call])


def test_gemma_s_keys_need_not_be_words():
    reply = parse(format_of(GEMMA), "<|tool_call>call:get_weather{a-b:1,c d:{1:[]}}<tool_call|>")
    assert reply == Reply(tool_calls=[ToolCall("get_weather", {"a-b": 1, "c d": {"1": []}})])


def test_an_unknown_escape_keeps_its_backslash():
    text = r'<tool_call>{"name": "grep", "arguments": {"for": "\d\x41\ud83d\ude00\ud83d"}}'
    assert parse(format_of(JSON), text).tool_calls[0].arguments == {"for": "\\d\\x41😀\ufffd"}


@pytest.mark.parametrize("name", [x for x in TEMPLATES if not format_of(x).calls.is_bare])
def test_an_unlisted_tool_is_called_but_not_one_that_the_client_rules_out(name):
    format, unlisted = format_of(name), [ToolCall("other", {"a": "b"})]
    assert parse(format, write_calls(format.calls, unlisted)) == Reply(tool_calls=unlisted)
    assert not parse(format, write_calls(format.calls, [ToolCall("barred", {})])).tool_calls


def test_allowed_tools_rules_the_others_out():
    tools = [*TOOLS, {"function": {"name": "erase"}}]
    choice = {"allowed_tools": {"mode": "auto", "tools": TOOLS}}
    _, prepared = prepare("Qwen3-Coder", {"tools": tools, "tool_choice": choice})
    text = write_calls(format_of(XML).calls, [ToolCall("erase", {})])
    assert prepared.new_parser().feed(text, "stop") == Reply(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (JSON, "  No call <tool\n"),
        (JSON, "Write <tool_call> and then JSON."),
        (JSON, '<tool_call>{"name": "get_weather", "planet": "Mars"}</tool_call>'),
        (JSON, '<tool_call>{"name": "get_weather", "arguments": [1]}</tool_call>'),
        (GLM, "The <tool_call> tag opens one."),
        (XML, "As in <function=other>\n</function>"),
        ("meta-llama-Llama-3.1-8B-Instruct", '{"name": "Ada", "parameters": {}}'),
        ("meta-llama-Llama-3.1-8B-Instruct", f"Send {OBJECT}"),
        ("meetkai-functionary-medium-v3.2", "Type >>> print\n{1}"),
    ],
)
def test_what_is_no_call_is_content(name, text):
    assert parse(format_of(name), text) == Reply(text)


@pytest.mark.parametrize(
    ("name", "text", "arguments", "rest"),
    [
        (XML, f"{HEAD}<parameter=city>\nOs", '{"city": "Os', ""),
        (JSON, f"<tool_call>{OBJECT[:-2]} or so}}", '{"city": "Oslo"', "or so}"),
        (JSON, '<tool_call>{"name": "get_weather", "arguments": {"days": 1e999', '{"days": ', ""),
    ],
)
def test_a_malformed_call_is_never_completed(name, text, arguments, rest):
    broken = ToolCall("get_weather", {INVALID_JSON: arguments})
    assert parse(format_of(name), text) == Reply(rest, "", [broken])


@pytest.mark.parametrize("name", [x for x in TEMPLATES if not format_of(x).calls.is_bare])
def test_a_call_that_is_cut_off_leaves_no_markup(name):
    format = format_of(name)
    text = write_calls(format.calls, [OSLO])
    said = f"{format.content.opens}So.{format.content.boundary}"
    for end in range(4, text.index("Oslo") + 4):
        assert parse(format, said + text[:end], ending="length", cuts=()) == Reply("So.")


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("arguments", [{"city": "Oslo " * 400}, {"hours": [True] * 400}])
def test_a_long_call_gives_its_name_and_then_its_arguments_as_they_come(name, arguments):
    syntax = format_of(name).calls
    _, prepared = prepare(name, {"tools": TOOLS, "reasoning_effort": "none"})
    text = write_calls(syntax, [ToolCall("get_weather", arguments)])
    text = after_reasoning(name, text, reasoning_effort="none")
    (delta,) = prepared.new_parser().feed(text[: len(text) // 2]).deltas
    assert delta.name == "get_weather"
    assert len(delta.arguments) > 500 or (syntax.item and "hours" in arguments)


def test_calls_are_content_without_tools_and_stop_at_the_limit():
    assert parse(format_of(XML), WHOLE, schemas={}) == Reply(WHOLE)
    assert parse(format_of(XML), WHOLE * 2, most_calls=1) == Reply(tool_calls=[OSLO])
