"""The chat templates that we supply write what llama.cpp's copies of those formats write."""

import itertools
import json

import pytest

from chats import TOOLS, format_of, source_of, with_template
from moe_infinity.checkpoint.locate import locate
from moe_infinity.hf.tokenizer import load_tokenizer
from moe_infinity.text.template import ChatTemplate
from tiny import byte_tokenizer

ARGUMENTS = [{"city": 'Os"lo\n', "days": 2}, {"hours": [True]}]
CALLS = [{"function": {"name": "get_weather", "arguments": each}} for each in ARGUMENTS]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi", "reasoning_content": "A greeting."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": None, "reasoning_content": "Ask.", "tool_calls": CALLS},
    {"role": "tool", "content": "wet"},
    {"role": "tool", "content": "dry"},
    {"role": "assistant", "content": "Both", "reasoning_content": "Odd."},
    {"role": "user", "content": "Thanks"},
]
OPTIONS = {}, {"thinking": True}, {"enable_thinking": True, "reasoning_effort": "max"}


@pytest.mark.parametrize(("family", "name"), [("deepseek_v32", "V3.2"), ("deepseek_v4", "V4")])
def test_a_family_without_a_template_gets_ours(tmp_path, family, name):
    theirs = byte_tokenizer()
    theirs.chat_template = None
    theirs.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    (tmp_path / "model.safetensors").touch()
    ours = load_tokenizer(locate(tmp_path))
    template = source_of(theirs_name := f"deepseek-ai-DeepSeek-{name}")
    # To answer without thinking, DeepSeek's own program writes only the closing tag.
    theirs.chat_template = template.replace(
        "thinking_start_token + thinking_end_token", "thinking_end_token"
    )
    assert ChatTemplate(with_template(ours.chat_template)).format() == format_of(theirs_name)
    cases = itertools.product((0, 1), (2, 3, 4, 5, 7, 8, 9), (None, TOOLS), OPTIONS)
    for begin, end, tools, options in cases:
        chat = CHAT[begin:end]
        options = options | {"add_generation_prompt": chat[-1]["role"] != "assistant"}
        text, expected = (
            x.apply_chat_template(chat, tools, tokenize=False, **options) for x in (ours, theirs)
        )
        assert text == expected
