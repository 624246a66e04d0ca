"""Choose one sequence's next token. It has its own random stream, so the batch cannot affect it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
import transformers
from torch import Tensor

from moe_infinity.engine.params import SamplingParams
from moe_infinity.errors import MoEError
from moe_infinity.hf.generate.finite import require_finite, require_finite_best

_GREEDY_BELOW = 1e-5
_BANDS, _BANDS_PER_NAT = 1024, 32


@dataclass(frozen=True, slots=True)
class Logprob:
    """Under the model's own distribution, before any penalty or temperature."""

    token: int
    logprob: float
    rank: int


class Constraint(Protocol):
    """Which tokens may come next in one answer."""

    @property
    def size(self) -> int:
        """About the bytes that it takes."""

    @property
    def ends(self) -> bool:
        """It comes to a point where only an end token is allowed."""

    def fork(self) -> Self: ...

    def forbidden(self) -> Tensor | None:
        """[V] booleans, if any token is."""

    def accept(self, token: int) -> None: ...


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        choice: int,
        end_tokens: Collection[int],
        constraint: Constraint | None = None,
    ) -> None:
        self._params, self._end_tokens = params, list(end_tokens)
        self._constraint = constraint and constraint.fork()
        self._generator = torch.Generator()
        if params.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed((params.seed + choice * 0x9E3779B97F4A7C15) % 2**64)
        self._filters: list[Any] = []
        if params.top_k > 0:
            self._filters.append(transformers.TopKLogitsWarper(params.top_k))
        if params.top_p < 1:
            self._filters.append(lambda _, scores: nucleus(scores, params.top_p))
        if params.min_p > 0:
            self._filters.append(transformers.MinPLogitsWarper(params.min_p))

    def sample(self, logits: Tensor, tokens: Sequence[int], prompt_length: int) -> int:
        """`logits` is [V], and is left as it is. `tokens` is the prompt and the answer so far."""
        best = _likeliest(logits)
        require_finite_best(logits.numpy()[best])
        scores = self._adjusted(logits, tokens, prompt_length)
        if self._constraint and (forbidden := self._constraint.forbidden()) is not None:
            scores = scores.masked_fill(forbidden, -torch.inf)
        if len(tokens) - prompt_length < self._params.min_tokens and self._end_tokens:
            going_on = scores.index_fill(0, torch.tensor(self._end_tokens), -torch.inf)
            scores = scores if going_on.max() == -torch.inf else going_on
        if scores is not logits and not scores[best := _likeliest(scores)].isfinite():
            raise MoEError("the model gives no chance to any token that may come next")
        token = best if self._params.temperature < _GREEDY_BELOW else self._draw(scores, best)
        if self._constraint:
            self._constraint.accept(token)
        return token

    def _draw(self, scores: Tensor, best: int) -> int:
        scores = ((scores - scores[best]) / min(self._params.temperature, 1e30))[None]
        for keep in self._filters:
            scores = keep(None, scores)
        return int(torch.multinomial(scores.softmax(dim=-1), 1, generator=self._generator))

    def _adjusted(self, scores: Tensor, tokens: Sequence[int], prompt_length: int) -> Tensor:
        params, answered = self._params, len(tokens) - prompt_length
        if params.logit_bias:
            ids, biases = map(torch.tensor, zip(*params.logit_bias.items(), strict=True))
            scores = scores.index_add(0, ids, biases)
        if params.repetition_penalty != 1 and params.repeat_last_n != 0:
            penalise: Any = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)
            recent = tokens[-(params.repeat_last_n or len(tokens)) :]
            scores = penalise(torch.tensor([recent]), scores[None])[0]
        if answered and (params.presence_penalty or params.frequency_penalty):
            counts = torch.tensor(tokens[prompt_length:]).bincount(minlength=len(scores))
            scores = (
                scores - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
            )
        return scores


def _likeliest(scores: Tensor) -> int:
    """Or the first NaN, if there is one."""
    return int(scores.numpy().argmax())


def nucleus(scores: Tensor, top_p: float) -> Tensor:
    """Keep the likeliest of [1, V] scores, whose largest is 0, until they hold `top_p` of the mass.

    The mass is summed in narrow bands of score, so only the band at the edge has to be sorted.
    """
    row = scores[0]
    mass, band = row.exp().double(), (row * -_BANDS_PER_NAT).clamp_(max=_BANDS).long()
    through = band.bincount(mass).cumsum(0)
    wanted = top_p * through[-1]
    edge = torch.searchsorted(through, wanted)
    at_edge = row[band == edge].sort(descending=True).values
    before = through[edge - 1] if edge else 0
    last = torch.searchsorted(before + at_edge.exp().double().cumsum(0), wanted)
    return scores.masked_fill(scores < at_edge[min(int(last), len(at_edge) - 1)], -torch.inf)


def log_probabilities(logits: Tensor, token: int, top: int) -> list[Logprob]:
    """The chosen token's, then those of the `top` likeliest others."""
    require_finite(logits)
    scores = logits.log_softmax(dim=-1)
    chosen = Logprob(token, float(scores[token]), int((scores > scores[token]).sum()) + 1)
    values, ids = (column.tolist() for column in scores.topk(min(top, len(scores))))
    best = [Logprob(*pair, rank + 1) for rank, pair in enumerate(zip(ids, values, strict=True))]
    return [chosen, *(entry for entry in best if entry.token != token)]
