"""Grammars as token masks, by llguidance."""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import llguidance
import torch
from torch import Tensor

from moe_infinity.errors import RequestError
from moe_infinity.memory.host import trim_heap
from moe_infinity.memory.units import MIB
from moe_infinity.text.sandbox import Growing, JobError, Sandbox
from moe_infinity.text.sandboxed import GRAMMAR_LIMITS, STACK_BYTES
from moe_infinity.text.tokenizer import Tokenizer

_SUBJECT = "the grammar of the schema, regex or tools"
_SMALL = 4 * MIB  # such a grammar is compiled within the margin, and is kept
_MATCHER_BYTES, _BYTES_PER_LETTER = 256 << 10, 64
_TRIE_BYTES = 640  # for each token, while it is built; two thirds of that stay


@dataclass(frozen=True)
class Mask:
    """A `Constraint`."""

    matcher: llguidance.LLMatcher
    size: int
    ends = True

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
        raise _unenforceable(matcher.get_error())


def _unenforceable(error: str) -> RequestError:
    reason = error.partition("\n")[0]
    return RequestError(f"the schema, regex or tools cannot be enforced: {reason:.300}")


class _Vocabulary:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, end_tokens[0]
        known = min(size, len(tokenizer.wrapped))
        self.tokens = [*map(tokenizer.bytes_of, range(known)), *[b""] * (size - known)]
        self.special_token_ids = [x for x in {*tokenizer.control.values(), *end_tokens} if x < size]

    def __call__(self, text: str | bytes) -> list[int]:
        if isinstance(text, bytes):
            raise TypeError("so it asks whether to give us bytes or text")
        return self._tokenizer.encode_plain(text)


class Masks:
    """The vocabulary's trie is built for the first grammar."""

    def __init__(
        self, tokenizer: Tokenizer, size: int, end_tokens: Sequence[int], growing: Growing
    ) -> None:
        self._growing = growing
        self._tokenizer, self._size, self._end_tokens = tokenizer, size, list(end_tokens)
        self._lock = threading.Lock()  # one at a time, so that their peaks do not add up
        # Agents and batches repeat theirs.
        self._peak_bytes = functools.lru_cache(4)(self._try)
        self._kept = functools.lru_cache(4)(self._compile)

    @functools.cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        if not self._end_tokens:
            raise RequestError("structured output needs an end token, and this checkpoint has none")
        with self._growing(self._size * _TRIE_BYTES, "structured output", keeps=True):
            vocabulary = _Vocabulary(self._tokenizer, self._size, self._end_tokens)
            wrapper = llguidance.TokenizerWrapper(vocabulary)
            trie = llguidance.LLTokenizer(wrapper, eos_token=self._end_tokens)
            vocabulary.tokens.clear()
        return trie

    def compile(self, grammar: str) -> Mask:
        peak = self._peak_bytes(grammar)
        with self._lock:
            vocabulary = self._vocabulary
            if peak <= _SMALL:
                return self._kept(vocabulary, grammar)
            with self._growing(peak, _SUBJECT):
                try:
                    return self._compile(vocabulary, grammar)
                finally:
                    trim_heap()

    def _try(self, grammar: str) -> int:
        """A grammar is compiled here only after the sandbox has survived it."""
        sandbox = Sandbox(_SUBJECT, self._growing)
        try:
            sandbox.run("try_grammar", grammar)
        except JobError as error:
            raise _unenforceable(str(error)) from None
        return sandbox.peak_bytes

    @staticmethod
    def _compile(vocabulary: llguidance.LLTokenizer, grammar: str) -> Mask:
        """On a thread with more stack than the sandbox's, whatever `ulimit -s` is."""
        with ThreadPoolExecutor(1, "moe-grammar") as pool:
            usual = threading.stack_size(2 * STACK_BYTES)
            try:
                options: Any = {"log_level": 0, "limits": GRAMMAR_LIMITS}
                compiling = pool.submit(llguidance.LLMatcher, vocabulary, grammar, **options)
            finally:
                threading.stack_size(usual)
        _check(matcher := compiling.result())
        return Mask(matcher, _MATCHER_BYTES + _BYTES_PER_LETTER * len(grammar))
