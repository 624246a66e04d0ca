"""What a conversation's parts and options become in a prompt."""

import json

import pytest
from answering import parse, prepare

from chats import TOOLS, format_of, template_for, tokenizer_for
from moe_infinity.errors import RequestError
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.parsing.reply import Reply
from moe_infinity.text.syntax.writing import ToolCall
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
    return template_for(name).render(conversation)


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


def test_options_reach_the_template():
    name, off = "Qwen-Qwen3-0.6B", "<think>\n\n</think>\n\n"
    assert render(name, [USER], chat_template_kwargs={"enable_thinking": False}).endswith(off)
    assert render(name, [USER], reasoning_effort="none").endswith(off)
    assert not render(name, [USER]).endswith(off)
    begun = [USER, {"role": "assistant", "content": "Roses are"}]
    assert render(name, begun, continue_final_message=True).endswith("Roses are")


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("tencent-Hy3", "medium", "reasoning_effort:high"),
        ("tencent-Hy3", "minimal", "reasoning_effort:low"),
        ("tencent-Hy3", "none", "reasoning_effort:no_think"),
        ("tencent-Hy3", "no_think", "reasoning_effort:no_think"),
        ("openai-gpt-oss-120b", "xhigh", "Reasoning: high"),
        ("openai-gpt-oss-120b", "none", "Reasoning: low"),
        ("deepseek-ai-DeepSeek-V4", "xhigh", "Absolute maximum"),
        ("Kimi-K3", "minimal", "thinking_effort=low"),
        ("thinkingmachines-Inkling", "xhigh", "level: 0.99"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(name, effort, expected):
    assert expected in render(name, [USER], reasoning_effort=effort)


def test_an_effort_s_own_tags_are_read():
    _, prepared = prepare("IFM-K2-Horizon", {"reasoning_effort": "medium"})
    assert prepared.new_parser().feed("Hm</ifm|think_fast>Dry", "stop") == Reply("Dry", "Hm")


def test_channel_tags_in_a_past_answer_are_read_as_its_parts():
    def prompt(**answer):
        return render("openai-gpt-oss-120b", [USER, {"role": "assistant", **answer}, USER])

    final = "<|channel|>final<|message|>Dry"
    raw = f"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{final}<|end|>"
    assert prompt(content=raw) == prompt(content=final) == prompt(content="Dry", reasoning="Hm")
    assert "as in" in prompt(content=f"It is as in {final}")


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", "null", "[" * 5000])
def test_broken_past_arguments_are_shown_as_they_were(arguments):
    messages = history(SECOND)
    messages[1]["tool_calls"][0]["function"]["arguments"] = arguments
    assert f"<parameter=INVALID_JSON>\n{arguments}\n" in render("Qwen3-Coder", messages)


def test_the_model_is_told_of_an_image_that_is_left_out():
    parts = [{"type": "text", "text": "A map"}, {"type": "image_url", "image_url": {"url": "x"}}]
    told = "A map\n[Content of type image_url was left out: this model reads only text.]"
    messages = history(SECOND)
    messages[2]["content"] = parts
    assert told in render("Qwen3-Coder", messages)
    assert told in render("Qwen3-Coder", [USER | {"content": parts}])
    assert told in render("Qwen3-Coder", [USER | {"content": parts}, USER], tools=None)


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
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}], "tools": None},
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
