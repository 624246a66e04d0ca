"""The families' real chat templates, on a tokenizer that has their markup as tokens."""

import functools

import regex
from tokenizers import AddedToken

from moe_infinity.text.conversation import Conversation
from moe_infinity.text.template import ChatTemplate
from moe_infinity.text.tokenizer import Tokenizer
from moe_perf import llama_build
from tiny import byte_tokenizer

SHIPPED = sorted(path.stem for path in llama_build.chat_templates().glob("*.jinja"))
NOT_FOR_CHATS = [x for x in SHIPPED if x.endswith("-tts")] + ["google-translategemma-4b-it"]
NAMES = [name for name in SHIPPED if name not in NOT_FOR_CHATS]
assert len(NAMES) >= 60, "an empty list would skip tests"
# One of each syntax.
TEMPLATES = [
    "Apertus-8B-Instruct",
    "ByteDance-Seed-OSS",
    "Cohere2MoE",
    "GLM-4.6",
    "GLM-4.7-Flash",
    "Kimi-K3",
    "LFM2.5-8B-A1B",
    "MiniMax-M1",
    "MiniMax-M2",
    "MiniMax-M3",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V4",
    "google-gemma-4-31B-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "meetkai-functionary-medium-v3.1",
    "meetkai-functionary-medium-v3.2",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "moonshotai-Kimi-K2",
    "muse-spark",
    "openai-gpt-oss-120b",
    "openbmb-MiniCPM5-1B",
    "tencent-Hy3",
    "thinkingmachines-Inkling",
    "upstage-Solar-Open-100B",
]
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name"},
        "days": {"type": "integer", "description": "How many"},
        "hours": {"type": "array", "items": {"type": "boolean"}, "description": "Which"},
    },
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "A forecast", "parameters": PARAMETERS},
    }
]
# What some templates raise an error without, in transformers too.
NEEDS = {name: {"tools": TOOLS} for name in NAMES if name.endswith("-tool_use")} | {
    "fireworks-ai-llama-3-firefunction-v2": {
        "chat_template_kwargs": {"functions": "[]", "datetime": "noon"}
    }
}
_MARKUP = (
    r"<\|[^<>]*>|<[^<>|]*\|>|<\uff5c[^<>D]*\uff5c>|\uff5cDSML\uff5c"
    r"|\[/?[A-Z_]+\]|</?think>|</?tool_call>"
)


def source_of(name):
    return (llama_build.chat_templates() / f"{name}.jinja").read_text()


def with_template(source, **attributes):
    reference = byte_tokenizer()
    vars(reference).update(chat_template=source, **attributes)
    return Tokenizer(reference)


def conversation_for(name, messages, **options):
    return Conversation.parse({"messages": messages} | NEEDS.get(name, {}) | options)


@functools.cache
def format_of(name):
    conversation = conversation_for(name, [{"role": "user"}])
    return ChatTemplate(with_template(source_of(name))).format(conversation)


@functools.cache
def tokenizer_for(name):
    reference, format = byte_tokenizer(), format_of(name)
    reference.chat_template = source_of(name)
    markup = set(regex.findall(_MARKUP, f"{format.markup()}\0{format.calls.ends_turn}"))
    reference.add_tokens([AddedToken(x, special="|" in x) for x in sorted(markup) if "\\" not in x])
    return Tokenizer(reference)


@functools.cache
def template_for(name):
    return ChatTemplate(tokenizer_for(name))
