"""A checkpoint's tokenizer: its own files', or one built from a GGUF's or tiktoken's vocabulary."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.gguf import gguf_tokenizer_mapping as stock

from moe_infinity.checkpoint.gguf import Gguf, read_gguf
from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.errors import CheckpointError

_FILES = "tokenizer.json", "tokenizer_config.json", "vocab.json", "tokenizer.model", "spiece.model"
_CONTROL, _USER_DEFINED = 3, 4  # GGUF's types of token
_SPECIAL_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "pad_token": "padding",
    "unk_token": "unknown",
}

_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = (
    rf"[{x}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for x in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# How each vocabulary's text is cut into words, by GGUF's name for that. The cuts apply in turn.
_SPLITS: dict[str, Sequence[str]] = {
    **{name: [split] for name, split in stock.GGUF_PRE_TOKENIZER_SPLITS.items()},
    **dict.fromkeys(("gpt-2", "olmo"), (_GPT_2,)),
    **dict.fromkeys(("refact", "smollm", "starcoder"), (r"\p{N}", _GPT_2)),
    **dict.fromkeys(("glm4", "chatglm-bpe"), (stock.GGUF_PRE_TOKENIZER_SPLITS["llama3"],)),
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
        + _SPACES,
    ],
    "kimi-k2": [
        rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
    ],
}
_WHOLE_WORDS_FIRST = "llama3", "llama-v3", "llama-bpe", "tekken", "gpt-4o", "glm4", "kimi-k2"
_NORMALISED = "qwen2", "qwen35"


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool = False) -> Any:
    folder = checkpoint.folder
    if checkpoint.is_gguf:
        return _from_gguf(read_gguf(checkpoint.files))
    if not any((folder / name).exists() for name in _FILES):
        raise CheckpointError("the checkpoint has no tokenizer files")
    is_kimi = (folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists()
    if is_kimi and not trust_remote_code:
        return _from_kimi(folder)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _byte_level(vocabulary: dict[str, int], merges: Sequence[Any], kind: str) -> Any:
    if kind not in _SPLITS:
        raise CheckpointError(f"its way of cutting text into words, {kind!r}, is not supported")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=kind in _WHOLE_WORDS_FIRST))
    splits = [pre_tokenizers.Split(Regex(split), "isolated") for split in _SPLITS[kind]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if kind in _NORMALISED:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _from_gguf(file: Gguf) -> Any:
    prefix = "tokenizer.ggml."
    own = {
        key.removeprefix(prefix): x for key, x in file.metadata.items() if key.startswith(prefix)
    }
    tokens, kind = own["tokens"], own["model"]
    if kind == "gpt2":
        cut = own.get("pre", "gpt-2")
        if cut == "refact" and file.architecture.startswith("granite"):
            cut = "gpt-2"  # Granite has that vocabulary, but does not set digits apart first
        merges = [tuple(merge.split(" ")) for merge in own.get("merges", ())]
        backend = _byte_level({x: at for at, x in enumerate(tokens)}, merges, cut)
        for token, role in zip(tokens, own.get("token_type", ()), strict=False):
            if role in (_CONTROL, _USER_DEFINED):
                backend.add_tokens([AddedToken(token, normalized=False, special=role == _CONTROL)])
    else:
        backend, _ = stock.convert_gguf_tokenizer(file.architecture, own | {"tokenizer_type": kind})
    ids = {name: own.get(f"{key}_token_id") for name, key in _SPECIAL_TOKENS.items()}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=file.metadata.get("tokenizer.chat_template"),
        add_bos_token=own.get("add_bos_token", kind == "llama" or own.get("pre") == "llama-bpe"),
        add_eos_token=own.get("add_eos_token", False),
        **{name: tokens[at] for name, at in ids.items() if at is not None},
    )


def _from_kimi(folder: Path) -> Any:
    """tiktoken joins the pair that makes the earliest token, so each way to make one is a merge."""
    letters, config = (
        bytes_to_unicode(),
        json.loads((folder / "tokenizer_config.json").read_bytes()),
    )
    lines = map(bytes.split, (folder / "tiktoken.model").read_bytes().splitlines())
    ranks = {"".join(letters[b] for b in base64.b64decode(x)): int(rank) for x, rank in lines}
    pairs = (
        (x[:at], x[at:]) for x in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(x))
    )
    merges = [pair for pair in pairs if pair[0] in ranks and pair[1] in ranks]
    added = config.get("added_tokens_decoder", {})
    backend = _byte_level(
        ranks | {x["content"]: int(at) for at, x in added.items()}, merges, "kimi-k2"
    )
    for each in added.values():
        backend.add_tokens([AddedToken(each["content"], normalized=False, special=each["special"])])
    template = folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template.read_text("utf-8-sig")
        if template.exists()
        else config.get("chat_template"),
        **{name: config[name] for name in _SPECIAL_TOKENS if isinstance(config.get(name), str)},
    )
