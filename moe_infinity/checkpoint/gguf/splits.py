"""How each byte-level vocabulary cuts text into words, by the name in `tokenizer.ggml.pre`."""

from collections.abc import Sequence

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as _OWN

_CONTRACTION, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s+(?!\S)|\s+"
_SPACES = rf"\s*[\r\n]+|{_BLANKS}"
_OTHERS, _MARKS = r" ?[^\s\p{L}\p{N}]+", r" ?[\p{P}\p{S}]+[\r\n]*"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+|" + f"{_OTHERS}|{_BLANKS}"
_THREE_DIGITS, _DIGIT = r"\p{N}{1,3}", r"\p{N}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # counted from the right
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|" + f"{_MARKS}|{_SPACES}"
)
# Cased letters, but for those that Unicode gained after DeepSeek's list was made.
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff]]"
)
_ASIAN_SCRIPTS = (
    "[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff"
    "\u3400-\u4dbf\u4e00-\ufaff\uff65-\uff9f]+"
)


def _cased_words(suffix: str = f"{_CONTRACTION}?", only: str = "") -> str:
    """A capital begins a new word."""
    upper, lower = (rf"[{x}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]" for x in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


_BY_NAMES: dict[str, Sequence[str]] = {
    "default": [r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9]{3}"],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}"],
    "gpt-2 olmo mpt phi-2 gigachat a.x-4.0 mellum exaone4": [_GPT_2],
    "refact smollm starcoder command-r codeshell exaone mellum2": [_DIGIT, _GPT_2],
    "glm4 glm5 chatglm-bpe": [_OWN["llama3"]],
    "stablelm2 hunyuan solar-open": [_OWN["qwen2"]],
    "laguna": [r"\n+", _OWN["qwen2"]],
    "inkling2": [_OWN["gpt-4o"]],
    "tiny_aya cohere2moe": [r"\d{1,3}(?=(?:\d{3})*\b)", _OWN["gpt-4o"]],
    "pixtral": [_OWN["tekken"]],
    "tekken-num3": [
        rf"{_cased_words('')}|{_THOUSANDS}|{_OTHERS}[\r\n/]*|{_SPACES}",
    ],
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?{_DEEPSEEK_LETTERS}+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _DEEPSEEK_CJK,
        r"\p{N}+",
    ],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT],
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": [_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_WORDS],
    "afmoe": [_THOUSANDS, _ASIAN_SCRIPTS, _DEEPSEEK_WORDS],
    "flint": [_THREE_DIGITS, _HAN_AND_KANA, f"{_cased_words()}|{_MARKS}|{_SPACES}"],
    "kimi-k2": [
        r"\p{Han}+|"
        + _cased_words(only=r"&&[^\p{Han}]")
        + rf"|{_THREE_DIGITS}|{_OTHERS}[\r\n]*|{_SPACES}"
    ],
    "bailingmoe bailingmoe2": [
        rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}|{_OTHERS}[\r\n]*|\s*[\r\n]|{_BLANKS}"
    ],
    "exaone-moe": [
        rf"{_CONTRACTION}|{_LEAD}(?:\p{{L}}\p{{M}}*(?: \p{{L}}\p{{M}}*)*)+|{_DIGIT}"
        rf"|{_OTHERS}[\r\n/]?|\s*[\r\n]|{_BLANKS}"
    ],
    "minicpm5": [_THREE_DIGITS, _OWN["llama3"]],
}
# They apply in turn, each to the pieces of the one before.
SPLITS: dict[str, Sequence[str]] = {name: [split] for name, split in _OWN.items()}
SPLITS |= {name: splits for names, splits in _BY_NAMES.items() for name in names.split()}

ADD_BOS = {"llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano"}
ADD_BOS |= {"lfm2", "tekken", "tekken-num3", "pixtral"}
# A word that is a token is taken whole, whatever the merges would make of it.
IGNORE_MERGES = ADD_BOS | {"gpt-4o", "inkling2", "glm4", "glm5", "kimi-k2", "minicpm5"}
NORMALISED = {"qwen2", "qwen35"}  # to NFC
