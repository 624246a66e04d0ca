"""End an answer's reasoning once it has used its tokens."""

import codecs
import copy
from typing import Self

import torch
from torch import Tensor

from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.sampling import Constraint
from moe_infinity.text.opening import Opening
from moe_infinity.text.tokenizer import Tokenizer


class ThinkingBudget:
    """A `Constraint`, which then forces the closing tokens. `inner` holds throughout."""

    def __init__(
        self,
        params: SamplingParams,
        opening: Opening,
        tokenizer: Tokenizer,
        vocabulary: int,
        inner: Constraint | None,
    ) -> None:
        syntax = opening.format.reasoning
        assert syntax
        self._opens, self._closes = syntax.opens.strip().encode(), syntax.closes.encode()
        self._message = tokenizer.encode_plain(params.reasoning_budget_message)
        self._closer = tokenizer.encode_markup(syntax.closes)
        self._answer = tokenizer.encode_markup(opening.format.content.opens)
        self._bytes_of, self._vocabulary, self._inner = tokenizer.bytes_of, vocabulary, inner
        self.size, self.ends = inner.size if inner else 0, bool(inner and inner.ends)
        self._is_open, self._left = opening.in_reasoning, params.thinking_token_budget or 0
        self._text = b""  # the end of the reasoning; outside it, the start of what follows
        self._recent: list[int] = []
        self._forced: list[int] = []
        self._was_cut = False
        self._cut_if_due()

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._inner = self._inner and self._inner.fork()
        return twin

    def forbidden(self) -> Tensor | None:
        forbidden = self._inner.forbidden() if self._inner else None
        if not self._forced or (forbidden is not None and forbidden[self._forced[0]]):
            return forbidden
        return torch.arange(self._vocabulary) != self._forced[0]

    def accept(self, token: int) -> None:
        if self._inner:
            self._inner.accept(token)
        self._forced = self._forced[1:] if self._forced[:1] == [token] else []
        self._recent = [*self._recent, token][-len(self._closer) :]
        if self._is_open:
            self._left -= 1
            text, closer, rest = (self._text + self._bytes_of(token)).partition(self._closes)
            self._is_open, self._text = (
                not closer,
                rest if closer else text[-len(self._closes) - 3 :],
            )
        elif len(self._text) < len(self._opens):
            self._text = (self._text + self._bytes_of(token)).lstrip()
            self._is_open = self._text.startswith(self._opens)
        self._cut_if_due()

    def _cut_if_due(self) -> None:
        """A model that begins to reason again is also led into its answer, or it might for ever."""
        if (
            self._is_open
            and self._left <= 0
            and not (self._forced or _ends_mid_character(self._text))
        ):
            closer = self._closer
            begun = max(n for n in range(len(closer)) if not n or self._recent[-n:] == closer[:n])
            closing = closer[begun:] if begun else self._message + closer
            self._forced, self._was_cut = closing + self._answer * self._was_cut, True


def _ends_mid_character(text: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(text[-3:])
    return bool(decoder.getstate()[0])
