"""A GGUF file's vocabulary, with the defaults and the end tokens that llama.cpp gives it."""

from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.splits import ADD_BOS
from moe_infinity.errors import CheckpointError

_SPACE = "\u2581"  # as SentencePiece writes it
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # types of token
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file names one or two end tokens. The others are known by their text.
_END_TOKENS = """
    </s> <eos> [EOS] <|endoftext|> <|end_of_text|> <\uff5cend\u2581of\u2581sentence\uff5c>
    <|end|> <|im_end|> <|ifm|im_end|> <|eot|> <|eot_id|> <EOT> _<EOT> [EOT] [e~[
    <end_of_turn> <turn|> <end_of_utterance>
    <|eom_id|> <|return|> <|call|> <|calls|> <|flush|> <|tool_response> <|observation|>
"""
# Those of fill-in-the-middle, by text only where the file has no id for the role.
_FIM_END_TOKENS = {
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}


class Vocabulary:
    def __init__(self, file: Gguf) -> None:
        self._metadata = file.metadata
        self.model: str = self.get("model", "none")
        self.tokens: list[str] = self.get("tokens", [])
        self.ids = {text: at for at, text in enumerate(self.tokens)}

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def id_of(self, role: str) -> int | None:
        """Older converters wrote an id past the end for a token that the model lacks."""
        usual = _SENTENCEPIECE_IDS.get(role) if self.model == "llama" else None
        stated: int | None = self.get(f"{role}_token_id")
        is_valid = stated is not None and (0 <= stated < len(self.tokens) or not self.tokens)
        return stated if is_valid else usual

    @property
    def adds_bos(self) -> bool:
        if self.model == "gemma4":  # its first files say no, in error
            return True
        return bool(self.get("add_bos_token", self.model == "llama" or self.get("pre") in ADD_BOS))

    @property
    def merges(self) -> list[tuple[str, str]]:
        spaces = ((merge, merge.index(" ", 1)) for merge in self.get("merges", ()))
        return [(merge[:at], merge[at + 1 :]) for merge, at in spaces]

    def end_tokens(self) -> list[int]:
        texts = set(_END_TOKENS.split())
        for role, names in _FIM_END_TOKENS.items():
            texts |= set(names.split() if self.id_of(role) is None else ())
        texts &= self.ids.keys()
        if texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}:
            texts.discard("<|end|>")  # in Harmony it ends a message, and the turn goes on
        if "<|tool_response>" in texts:
            texts.discard("</s>")  # in Gemma 4 it is HTML
        named = map(self.id_of, ("eos", "eot", "eom", *_FIM_END_TOKENS))
        ends = [*named, *sorted(self.ids[text] for text in texts)]
        return [token for token in dict.fromkeys(ends) if token is not None]

    def added_tokens(self) -> list[AddedToken]:
        """Those that are matched whole, before the rest of a text is tokenized."""
        types = dict(enumerate(self.get("token_type", ())))
        for token in self.end_tokens():
            # A byte-level vocabulary has learnt its normal tokens from text, as Qwen's has `</s>`.
            if self.model != "gpt2" or types.get(token) != _NORMAL:
                types[token] = _CONTROL
        name = str(self._metadata.get("general.name")).lower()
        strips = "phi-3" in name or "phi3" in name
        return [
            AddedToken(
                text,
                normalized=False,
                special=types[at] != _USER_DEFINED,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for at, text in enumerate(self.tokens)
            if types.get(at) in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]

    def check(self) -> None:
        if self.model not in ("gpt2", "llama", "gemma4"):
            raise CheckpointError(f"its tokenizer.ggml.model, {self.model!r}, is not supported")
        for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"):
            if self.get(key):
                raise CheckpointError(f"its tokenizer.ggml.{key} is not supported")
        if self.model == "gemma4" and self.get("metaspace.prepend_scheme", "never") != "never":
            raise CheckpointError("its tokenizer.ggml.metaspace.prepend_scheme is not supported")


def sentencepiece(vocabulary: Vocabulary) -> Any:
    """BPE on characters, with bytes for those that it lacks. Gemma 4 lists its merges."""
    is_gemma = vocabulary.model == "gemma4"
    merges = vocabulary.merges if is_gemma else _merges_by_score(vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if is_gemma:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    elif vocabulary.get("add_space_prefix", True):  # also after each added token
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the pair whose token scores best, and of equals the leftmost.

    Runs of spaces all score alike. Taking the longest left side first does the same for them.
    """
    scores = vocabulary.get("scores") or [0.0] * len(vocabulary.tokens)

    def rank(pair: tuple[str, str]) -> tuple[float, int, int]:
        token = vocabulary.ids[text := "".join(pair)]
        return -scores[token], token if text.strip(_SPACE) else len(scores), -len(pair[0])

    return sorted(possible_merges(vocabulary.tokens), key=rank)


def possible_merges(tokens: Iterable[str]) -> list[tuple[str, str]]:
    """Each way to make a token of two others, in the tokens' order."""
    known = dict.fromkeys(tokens)
    pairs = ((text[:at], text[at:]) for text in known for at in range(1, len(text)))
    return [(left, right) for left, right in pairs if left in known and right in known]
