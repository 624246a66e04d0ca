"""The families' real chat templates, on a tokenizer that has their markup as tokens."""

import functools

import regex
from tokenizers import AddedToken

from moe_infinity.text.syntax.formats import Format
from moe_infinity.text.tokenizer import Tokenizer
from moe_perf import llama_build
from tiny import byte_tokenizer

TEMPLATES = {
    "Qwen-Qwen3-0.6B": "Qwen JSON",
    "ibm-granite-granite-4.0": "Qwen JSON",
    "Qwen3-Coder": "Qwen XML",
    "Qwen3.5-4B": "Qwen XML",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "Qwen XML",
    "openai-gpt-oss-120b": "gpt-oss",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "DeepSeek-V3 and R1",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeek-V3.2",
    "deepseek-ai-DeepSeek-V4": "DeepSeek-V4",
    "GLM-4.6": "GLM-4.5",
    "GLM-4.7-Flash": "GLM-4.7",
    "moonshotai-Kimi-K2": "Kimi-K2",
    "MiniMax-M2": "MiniMax-M2",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral Small 3.2",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral 3",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral Nemo",
    "google-gemma-4-31B-it": "Gemma 4",
    "ibm-granite-granite-3.3-2B-Instruct": "Granite 3",
}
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
_MARKUP = (
    r"<\|[^<>]*>|<[^<>|]*\|>|<\uff5c[^<>D]*\uff5c>|\uff5cDSML\uff5c"
    r"|\[/?[A-Z_]+\]|</?think>|</?tool_call>"
)


@functools.cache
def tokenizer_for(name):
    reference = byte_tokenizer()
    reference.chat_template = (llama_build.chat_templates() / f"{name}.jinja").read_text()
    markup = sorted(set(regex.findall(_MARKUP, Format.of(reference.chat_template).markup())))
    reference.add_tokens([AddedToken(x, special="|" in x) for x in markup if "\\" not in x])
    return Tokenizer(reference)
