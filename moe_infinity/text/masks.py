"""Grammars as token masks, by llguidance."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self

import llguidance
import torch
from torch import Tensor

from moe_infinity.errors import RequestError
from moe_infinity.text.tokenizer import Tokenizer

MOST_GRAMMAR_BYTES = 256 << 10
_LIMITS = llguidance.LLParserLimits(max_lexer_states=20_000, verbose_errors=False)
_MATCHER_BYTES, _BYTES_PER_LETTER = 256 << 10, 64
_TRIE_BYTES = 640  # for each token, while it is built; two thirds of that stay

Growing = Callable[[int, str], AbstractContextManager[object]]  # as an engine's


@dataclass(frozen=True)
class Mask:
    """A `Constraint`."""

    matcher: llguidance.LLMatcher
    size: int

    def fork(self) -> Self:
        return type(self)(self.matcher.deep_copy(), self.size)

    def forbidden(self) -> Tensor:
        allowed = bytearray(self.matcher.compute_logit_bias())
        _check(self.matcher)
        return torch.frombuffer(allowed, dtype=torch.uint8) == 0

    def accept(self, token: int) -> None:
        self.matcher.consume_token(token)
        _check(self.matcher)


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0]
        raise RequestError(f"the schema, regex or tools cannot be enforced: {reason:.300}")


class _Vocabulary:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, end_tokens[0]
        known = min(size, len(tokenizer.stock))
        self.tokens = [*map(tokenizer.bytes_of, range(known)), *[b""] * (size - known)]
        self.special_token_ids = [x for x in {*tokenizer.control.values(), *end_tokens} if x < size]

    def __call__(self, text: str | bytes) -> list[int]:
        if isinstance(text, bytes):
            raise TypeError("so it asks whether to give us bytes or text")
        return self._tokenizer.encode_plain(text)


class Masks:
    """Compiles on the caller's thread. The vocabulary's trie is built for the first grammar."""

    def __init__(
        self, tokenizer: Tokenizer, size: int, end_tokens: Sequence[int], growing: Growing
    ) -> None:
        self._growing = growing
        self._tokenizer, self._size, self._end_tokens = tokenizer, size, list(end_tokens)
        self.compile = functools.lru_cache(4)(self._compile)  # agents and batches repeat theirs

    @functools.cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        if not self._end_tokens:
            raise RequestError("structured output needs an end token, and this checkpoint has none")
        with self._growing(self._size * _TRIE_BYTES, "structured output"):
            vocabulary = _Vocabulary(self._tokenizer, self._size, self._end_tokens)
            wrapper = llguidance.TokenizerWrapper(vocabulary)
            trie = llguidance.LLTokenizer(wrapper, eos_token=self._end_tokens)
            vocabulary.tokens.clear()
        return trie

    def _compile(self, grammar: str) -> Mask:
        if len(grammar) > MOST_GRAMMAR_BYTES:
            raise RequestError(
                f"the schema, regex or tools are too large: the limit is {MOST_GRAMMAR_BYTES} bytes"
            )
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        _check(matcher)
        return Mask(matcher, _MATCHER_BYTES + _BYTES_PER_LETTER * len(grammar))
