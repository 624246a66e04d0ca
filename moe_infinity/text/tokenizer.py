"""A checkpoint's tokenizer, with the limits that a server needs."""

import functools
import itertools
import logging
import os
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import regex
from transformers.convert_slow_tokenizer import bytes_to_unicode

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.config import Config
from moe_infinity.errors import ConfigError, RequestError, TooLongError
from moe_infinity.hf.tokenizer import chats_begin_with_bos, load_tokenizer
from moe_infinity.text.windows import WINDOW, encode_in_windows

log = logging.getLogger(__name__)

MOST_CHARACTERS_PER_TOKEN = 16  # on average; longer text is refused without being tokenized
# `guard` puts a seam inside each control token. It is a lone surrogate, which no valid text has.
_SEAM = "\udfd0"
_ESCAPED_SEAM = r"\udfd0"  # as a template writes it, in a dict's `repr` or in ASCII JSON
_SEAMS = re.compile(f"{_SEAM}|{re.escape(_ESCAPED_SEAM)}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        _drop_training_settings(wrapped)
        named = wrapped.chat_template if isinstance(wrapped.chat_template, dict) else None
        self.template: str = "\0".join(named.values()) if named else wrapped.chat_template or ""
        self.special = {
            x.content: at for at, x in wrapped.added_tokens_decoder.items() if x.special
        }
        self.added: dict[int, str] = {
            at: x.content for at, x in wrapped.added_tokens_decoder.items()
        }
        # What a chat template's markup is made of.
        self.control = self.special | {
            text: at for at, text in self.added.items() if text.strip() and text in self.template
        }
        self._special_ids = set(self.special.values())
        guarded = _any_of([*filter(None, self.control), _ESCAPED_SEAM])
        self._control_start = regex.compile(f"(?={guarded}).", regex.S)

    @classmethod
    def load(cls, checkpoint: Checkpoint, config: Config) -> "Tokenizer | None":
        """Without one, a model still serves token ids."""
        template = config.chat_template and _read_template(config.chat_template)
        try:
            wrapped = load_tokenizer(checkpoint, config.trust_remote_code)
            wrapped.chat_template = template or wrapped.chat_template
            return cls(wrapped)
        except Exception as error:  # each kind of tokenizer fails in its own way
            log.warning("Serving token ids only: %s", error)
            return None

    def decode(self, tokens: list[int], shown: Container[int] = ()) -> str:
        """Special tokens are left out, but for those `shown`."""
        kept = [token for token in tokens if token not in self._special_ids or token in shown]
        return self.spell(kept)

    def spell(self, tokens: list[int]) -> str:
        text: str = self.wrapped.decode(tokens, clean_up_tokenization_spaces=False)
        return text

    def bytes_of(self, token: int) -> bytes:
        """The token's own, which may be part of a character."""
        if token in self.added:
            return self.added[token].encode()
        piece: str = self.wrapped.convert_ids_to_tokens(token) or ""
        if self._is_byte_level:
            return b"".join(bytes([_BYTE_OF[x]]) if x in _BYTE_OF else x.encode() for x in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        return "\u0120" in "".join(self.wrapped.tokenize("a b"))

    def guard(self, value: Any) -> Any:
        """Users' text, or JSON of it, made so that `encode_chat` finds no control token in it."""
        if isinstance(value, dict):
            return {self.guard(key): self.guard(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.guard(each) for each in value]
        if isinstance(value, str):
            _check_unicode(value)
            return self._control_start.sub(rf"\g<0>{_SEAM}", value, concurrent=True)
        return value

    def encode(self, text: str, most_tokens: int, *, special: bool = True) -> list[int]:
        """A raw prompt: whatever spells a control token is one."""
        check_text(text, most_tokens)
        if len(text) <= WINDOW or not special:
            return self._bounded(text, most_tokens, special)
        bare, framed = (self._whole("a", each) for each in (False, True))
        at = framed.index(bare[0])
        return framed[:at] + self._bounded(text, most_tokens) + framed[at + len(bare) :]

    def encode_chat(self, text: str, most_tokens: int) -> list[int]:
        """What a template has made of guarded text."""
        check_text(text.replace(_SEAM, ""), most_tokens)
        pieces = _between_seams(text)
        tokens = self._bounded(first := next(pieces), most_tokens)
        if chats_begin_with_bos(self.wrapped) and not first.lstrip().startswith(
            self.wrapped.bos_token
        ):
            tokens.insert(0, self.wrapped.bos_token_id)
        for piece in pieces:
            _check_count(len(tokens), most_tokens)
            tokens += self._inside(piece, most_tokens)
        return tokens

    def count(self, text: str) -> int:
        """The tokens of a part of what `encode_chat` has taken."""
        return sum(len(self.encode_markup(x)) for x in _between_seams(text))

    def encode_markup(self, text: str) -> list[int]:
        """From the middle of an answer."""
        return self._inside(text, len(text) * 4 + 9)

    def encode_plain(self, text: str) -> list[int]:
        """From the middle of an answer, with no control token."""
        pieces = _between_seams(self.guard(text))
        return [token for piece in pieces for token in self.encode_markup(piece)]

    def _inside(self, text: str, most_tokens: int) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        tokens, start = self._bounded("\0" + text, most_tokens), self._start
        if tokens[: len(start)] == start:
            return tokens[len(start) :]
        return self._bounded(text, most_tokens)

    @functools.cached_property
    def _start(self) -> list[int]:
        return self._whole("\0")

    def _whole(self, text: str, special: bool = False) -> list[int]:
        tokens: list[int] = self.wrapped.encode(text, add_special_tokens=special, verbose=False)
        return tokens

    def _bounded(self, text: str, most_tokens: int, special: bool = False) -> list[int]:
        if len(text) <= WINDOW or not self.wrapped.is_fast:
            return self._whole(text, special)
        tokens: list[int] = []
        for more in encode_in_windows(self.wrapped, text):
            tokens += more
            _check_count(len(tokens), most_tokens)
        return tokens


def _drop_training_settings(wrapped: Any) -> None:
    """A tokenizer is saved with whatever its last user had set."""
    wrapped.split_special_tokens = False
    if wrapped.is_fast:
        backend = wrapped.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None


def _any_of(texts: list[str]) -> str:
    """A regex that matches where any begins. It is a trie, as thousands may begin alike."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)
    rests = sorted(text.removeprefix(shared) for text in texts)
    groups = itertools.groupby(rests, lambda rest: rest[0]) if rests[0] else ()
    return f"{regex.escape(shared)}(?:{'|'.join(_any_of(list(x)) for _, x in groups)})"


def _between_seams(text: str) -> Iterator[str]:
    start = 0
    for seam in _SEAMS.finditer(text):
        yield text[start : seam.start()]
        start = seam.end()
    yield text[start:]


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read the chat template {path} as UTF-8: {error}") from None


def check_length(characters: int, most_tokens: int) -> None:
    if characters > MOST_CHARACTERS_PER_TOKEN * most_tokens + 4096:
        raise TooLongError(
            f"the prompt is too long: {characters} characters "
            f"cannot fit max_input_len of {most_tokens}"
        )


def check_text(text: str, most_tokens: int) -> None:
    if not text:
        raise RequestError("the prompt is empty")
    check_length(len(text), most_tokens)
    _check_unicode(text)


def _check_unicode(text: str) -> None:
    if _SURROGATE.search(text):
        raise RequestError("the prompt is not valid Unicode")


def _check_count(count: int, most_tokens: int) -> None:
    if count > most_tokens:
        raise TooLongError(
            f"the prompt is too long: its tokens exceed max_input_len of {most_tokens}"
        )
