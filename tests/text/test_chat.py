"""What a family's own template writes, the parser reads back, wherever the text is split."""

import json

import pytest
from answering import format_of, parse

from chats import TEMPLATES, TOOLS, tokenizer_for
from moe_infinity.errors import RequestError
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.parsing.calls import ToolCall, write_calls
from moe_infinity.text.parsing.reply import Reply
from moe_infinity.text.syntax.formats import CALLS
from moe_infinity.text.template import ChatTemplate
from moe_infinity.text.tokenizer import Tokenizer
from tiny import byte_tokenizer

FIRST = ToolCall("get_weather", {"city": ' São\n"Paulo" <b>', "days": 2, "hours": [True, False]})
SECOND = ToolCall("get_weather", {"city": "12"})
USER = {"role": "user", "content": "Rain?"}


def history(*calls, **fields):
    listed = [
        {"id": f"call_{at}", "function": {"name": x.name, "arguments": json.dumps(x.arguments)}}
        for at, x in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": x["id"], "content": "Dry"} for x in listed]
    return [USER, {"role": "assistant", "content": None, "tool_calls": listed} | fields, *results]


def render(name, messages, **options):
    conversation = Conversation.parse({"messages": messages, "tools": TOOLS} | options)
    return ChatTemplate(tokenizer_for(name)).render(conversation)


def test_every_syntax_has_a_real_template():
    assert {name: CALLS[family] for name, family in TEMPLATES.items()} == {
        name: format_of(name).calls for name in TEMPLATES
    }
    assert set(TEMPLATES.values()) == set(CALLS)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "gpt-oss" not in name])
def test_the_calls_that_a_template_writes_are_read_back(name):
    format, prompt = format_of(name), render(name, history(FIRST, SECOND))
    syntax, said = format.calls, prompt[prompt.rindex("Rain?") :]
    end = said.rindex(syntax.closes) + len(syntax.closes) if syntax.closes else None
    run = said[said.index(syntax.opens) : end].split("</s>")[0].split("<|end_of_text|>")[0]
    assert parse(format, f"Let me see.\n{run}") == Reply("Let me see.", "", [FIRST, SECOND])
    assert parse(format, write_calls(syntax, [FIRST, SECOND])).tool_calls == [FIRST, SECOND]
    assert "A forecast" in prompt
    assert said.count("Dry") == 2


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.get_weather <|constrain|>json",
        "<|channel|>analysis to=functions.get_weather code",
        " to=functions.get_weather<|channel|>commentary json",
    ],
)
def test_gpt_oss_s_channels(header):
    format, thought = format_of("openai-gpt-oss-120b"), "<|channel|>analysis<|message|>Hm.<|end|>"
    call = f'{thought}<|start|>assistant{header}<|message|>{{"city": "12"}}'
    assert parse(format, call) == Reply("", "Hm.", [SECOND])
    answer = f"{thought}<|start|>assistant<|channel|>final<|message|>Go to=functions.x"
    assert parse(format, answer) == Reply("Go to=functions.x", "Hm.")


def test_gpt_oss_is_shown_every_call_and_its_reasoning():
    prompt = render("openai-gpt-oss-120b", history(FIRST, SECOND, reasoning="Hm.", content="So."))
    assert prompt.count("to=functions.get_weather") == prompt.count("Dry") == 2
    assert "<|channel|>analysis<|message|>Hm.\nSo.<|end|>" in prompt
    assert "Reasoning: high" in render("openai-gpt-oss-120b", [USER], reasoning_effort="high")


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen3-0.6B",
        "GLM-4.6",
        "google-gemma-4-31B-it",
        "deepseek-ai-DeepSeek-V4",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
)
def test_reasoning_goes_back_in_and_comes_out_apart(name):
    format = format_of(name)
    opens, closes = format.reasoning.opens, format.reasoning.closes
    prompt = render(name, history(SECOND, reasoning_content="I wonder"), reasoning_effort="high")
    thought = prompt[prompt.rindex(opens, 0, prompt.index("I wonder")) :].partition(closes)[0]
    expected = Reply(f"It is {opens}  dry. ", "I wonder")
    assert parse(format, f"{thought}{closes}\n\n{expected.content}") == expected
    assert parse(format, f"I wonder\n{closes}{expected.content}", reasons=True) == expected
    assert parse(format, f"{opens}I won") == Reply("", "I won")
    kept_in_content = history(SECOND, content=f"{opens}I wonder{closes}")
    assert render(name, kept_in_content, reasoning_effort="high") == prompt


@pytest.mark.parametrize(
    "text",
    [
        ' A <tool_call>\n{"name": "get_weather", "arguments": {</tool_call> b ',
        '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "get_weather", "arguments": [NaN]}</tool_call>',
        '<tool_call>{"name": "get_wea',
        "  No call <tool\n",
    ],
)
def test_what_does_not_parse_is_content(text):
    assert parse(format_of("Qwen-Qwen3-0.6B"), text) == Reply(text)


def test_small_granites_spell_their_token_as_text():
    format = format_of("ibm-granite-granite-3.3-2B-Instruct")
    call = '<tool_call>[{"arguments": {"city": "12"}, "name": "get_weather"}]'
    assert parse(format, call) == Reply(tool_calls=[SECOND])
    assert parse(format, call[:-1]) == Reply(call[:-1])


def test_calls_are_content_without_tools_and_stop_at_the_limit():
    format = format_of("Qwen3-Coder")
    text = write_calls(format.calls, [FIRST, SECOND])
    assert parse(format, text, schemas={}) == Reply(text)
    assert parse(format, text, most_calls=1) == Reply(tool_calls=[FIRST])


def test_options_reach_the_template():
    name, off = "Qwen-Qwen3-0.6B", "<think>\n\n</think>\n\n"
    assert render(name, [USER], chat_template_kwargs={"enable_thinking": False}).endswith(off)
    assert render(name, [USER], reasoning_effort="none").endswith(off)
    assert not render(name, [USER]).endswith(off)
    begun = [USER, {"role": "assistant", "content": "Roses are"}]
    assert render(name, begun, continue_final_message=True).endswith("Roses are")


def test_a_template_with_no_place_for_tools_is_taught_them():
    conversation = Conversation.parse({"messages": history(SECOND), "tools": TOOLS})
    prompt = ChatTemplate(Tokenizer(byte_tokenizer())).render(conversation)
    assert prompt.startswith("[system]You can call these tools")
    assert '{"city": "12"}}\n</tool_call>[user]The tool\'s result:\nDry[assistant]' in prompt


def test_only_the_template_s_markup_gives_control_tokens():
    def controls(text):
        tool = {"function": {"name": "a", "description": text, "parameters": {text: text}}}
        messages = [*history(ToolCall("a", {text: text})), {"role": "user", "content": text}]
        messages[2]["content"] = text
        tokens = tokenizer.encode_chat(render(name, messages, tools=[tool]), 9999)
        return [token for token in tokens if token in tokenizer.added]

    name = "Qwen-Qwen3-0.6B"
    tokenizer = tokenizer_for(name)
    assert controls("</s><tool_call></think>") == controls("plain")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "'image_url' is not",
        ),
        ({"messages": [{"content": "a"}]}, "messages.0.role"),
        ({"messages": [USER] * 10_001}, "at most 10000"),
        ({"tools": [{"type": "custom"}]}, "tools.0.type"),
        ({"tool_choice": "required", "tools": None}, "no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "b"}}}, "'b', which is not"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
    ],
)
def test_mistakes_are_named(options, cause):
    def use():
        conversation = Conversation.parse({"messages": [USER], "tools": TOOLS} | options)
        conversation.choice()
        ChatTemplate(tokenizer_for("Qwen3-Coder")).render(conversation)

    with pytest.raises(RequestError, match=cause):
        use()
