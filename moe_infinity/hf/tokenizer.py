"""A checkpoint's tokenizer: its own files', or one built from a GGUF's or tiktoken's vocabulary."""

import base64
import json
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from moe_infinity.checkpoint.gguf.file import Gguf, read_gguf
from moe_infinity.checkpoint.gguf.splits import IGNORE_MERGES, NORMALISED, SPLITS
from moe_infinity.checkpoint.gguf.vocabulary import Vocabulary, possible_merges, sentencepiece
from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.errors import CheckpointError

_FILES = "tokenizer.json", "tokenizer_config.json", "vocab.json", "tokenizer.model", "spiece.model"
_SPECIAL_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "pad_token": "padding",
    "unk_token": "unknown",
}
_WRITE_BOS = "{{ bos_token }}{# so that the template still begins a line #}\n"

# These families come with a program in place of a chat template. By model type or architecture.
_OUR_TEMPLATES = {
    **dict.fromkeys(("deepseek_v32", "deepseek32"), "deepseek_v32.jinja"),
    **dict.fromkeys(("deepseek_v4", "deepseek4"), "deepseek_v4.jinja"),
}


def has_tokenizer(checkpoint: Checkpoint, file: Gguf | None) -> bool:
    if file is not None:
        return Vocabulary(file).model not in ("none", "no_vocab")
    return any((checkpoint.folder / name).exists() for name in _FILES)


def load_tokenizer(
    checkpoint: Checkpoint, trust_remote_code: bool = False, file: Gguf | None = None
) -> Any:
    """`file` is a GGUF's header, if it has been read."""
    folder = checkpoint.folder
    if checkpoint.is_gguf:
        return _from_gguf(file or read_gguf(checkpoint.files))
    if not has_tokenizer(checkpoint, None):
        raise CheckpointError("the checkpoint has no tokenizer files")
    is_kimi = (folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists()
    if is_kimi and not trust_remote_code:
        return _from_kimi(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    family = json.loads(checkpoint.config_bytes()).get("model_type")
    tokenizer.chat_template = tokenizer.chat_template or _our_template(family)
    return tokenizer


def _our_template(family: str | None) -> str | None:
    if family not in _OUR_TEMPLATES:
        return None
    return (resources.files(__package__) / "templates" / _OUR_TEMPLATES[family]).read_text("utf-8")


def _byte_level(vocabulary: dict[str, int], merges: Sequence[Any], kind: str) -> Any:
    if kind not in SPLITS:
        raise CheckpointError(f"its pre-tokenizer, {kind!r}, is not supported")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=kind in IGNORE_MERGES))
    splits = [pre_tokenizers.Split(Regex(split), "isolated") for split in SPLITS[kind]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if kind in NORMALISED:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _from_gguf(file: Gguf) -> Any:
    vocabulary = Vocabulary(file)
    vocabulary.check()
    if vocabulary.model == "gpt2":
        kind = vocabulary.get("pre") or "default"
        if kind == "refact" and file.architecture.startswith("granite"):
            kind = "gpt-2"  # Granite has that vocabulary, but does not set digits apart first
        backend = _byte_level(vocabulary.ids, vocabulary.merges, kind)
    else:
        backend = sentencepiece(vocabulary)
    if vocabulary.get("normalizer.nfc"):
        backend.normalizer = normalizers.Sequence(
            [normalizers.NFC(), backend.normalizer or normalizers.Sequence([])]
        )
    backend.add_tokens(vocabulary.added_tokens())
    ids = {name: vocabulary.id_of(role) for name, role in _SPECIAL_TOKENS.items()}
    special = {name: vocabulary.tokens[at] for name, at in ids.items() if at is not None}
    bos = special.get("bos_token") if vocabulary.adds_bos else None
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_template(file, bos) or _our_template(file.architecture),
        add_bos_token=bos is not None,
        add_eos_token=vocabulary.get("add_eos_token", False),
        chats_begin_with_bos=bos is not None,
        **special,
    )


def chats_begin_with_bos(tokenizer: Any) -> bool:
    """With any template. llama.cpp adds BOS to a chat, where transformers leaves that to it."""
    return bool(tokenizer.init_kwargs.get("chats_begin_with_bos"))


def _chat_template(file: Gguf, bos: str | None) -> str | dict[str, str] | None:
    """Or several, by name. Each writes `bos`, for those who call `apply_chat_template`."""
    templates = {}
    for key, text in file.metadata.items():
        if found := re.fullmatch(r"tokenizer\.chat_template(?:\.(.+))?", key):
            lacks_bos = bos and text and bos not in text and "bos_token" not in text
            templates[found[1] or "default"] = _WRITE_BOS + text if lacks_bos else text
    return templates if templates.keys() - {"default"} else templates.get("default")


def _from_kimi(folder: Path) -> Any:
    """tiktoken joins the pair that makes the earliest token, so each way to make one is a merge."""
    letters, config = (
        bytes_to_unicode(),
        json.loads((folder / "tokenizer_config.json").read_bytes()),
    )
    lines = map(bytes.split, (folder / "tiktoken.model").read_bytes().splitlines())
    ranks = {"".join(letters[b] for b in base64.b64decode(x)): int(rank) for x, rank in lines}
    merges = possible_merges(sorted(ranks, key=ranks.__getitem__))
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
