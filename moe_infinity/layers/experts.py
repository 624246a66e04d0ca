"""One layer's experts. The model routes; this computes each expert as it arrives from the cache."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_infinity.cache.pager import Pager
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.reference import Kernels, mix, swiglu

_MOST_GUESSING_TOKENS = 64  # so many already name nearly every expert that a prompt will use


@dataclass(frozen=True)
class ExpertSpec:
    """What an expert does around its two projections. The default is SwiGLU, which is fused."""

    activate: Callable[[Tensor], Tensor] | None = None
    up_bias: Tensor | None = None  # [E, outputs]
    down_bias: Tensor | None = None  # [E, H]
    finish: Callable[[Tensor, Tensor], Tensor] | None = None  # (outputs, their experts)

    def run(
        self,
        kernels: Kernels,
        x: Tensor,
        routes: Tensor,
        ready: Mapping[int, WeightBuffer],
        outputs: Tensor,
        shares: Tensor | None = None,
    ) -> Tensor | None:
        """As `Kernels.experts`, for any kind of expert."""
        if self.activate is None:
            return kernels.experts(x, routes, ready, outputs, shares)
        for expert, weights in ready.items():
            token, choice = torch.where(routes == expert)
            experts = routes[token, choice]
            outputs[token, choice] = self.apply(kernels, x[token], experts, [weights], [len(token)])
        return None if shares is None else mix(outputs, shares)

    def apply(
        self,
        kernels: Kernels,
        x: Tensor,
        experts: Tensor,
        weights: Sequence[WeightBuffer],
        counts: Sequence[int],
    ) -> Tensor:
        """[T, H] -> [T, H], grouped as in `Kernels.grouped`. `experts` has each row's expert."""
        ups, downs = zip(*(each.split_expert() for each in weights), strict=True)
        inner = _biased(kernels.grouped(x, ups, counts), self.up_bias, experts)
        y = kernels.grouped((self.activate or swiglu)(inner), downs, counts)
        y = _biased(y, self.down_bias, experts)
        return self.finish(y, experts) if self.finish else y


def _biased(y: Tensor, bias: Tensor | None, experts: Tensor) -> Tensor:
    return y if bias is None else y.add_(bias[experts])


ExpertsFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class Experts:
    """Stands in for the `forward` of transformers' experts modules."""

    def __init__(
        self,
        pager: Pager,
        layer: int,
        kernels: Kernels,
        spec: ExpertSpec,
        observe: Callable[[list[list[int]]], None] = lambda _: None,
        next_router: tuple[int, Tensor] | None = None,
    ) -> None:
        """`observe` is shown each token's experts. `next_router` is the next layer of experts, and
        its [E, H] router."""
        self._pager, self._layer, self._kernels, self._spec = pager, layer, kernels, spec
        self._keys, self._offset = pager.directory.keys[layer], pager.directory.offsets[layer]
        self._observe, self._next_router = observe, next_router

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, H], routed by [T, K] -> [T, H]. Routes to no expert of this rank add nothing."""
        pager, first = self._pager, self._offset
        chosen = top_k_index.tolist()
        votes = Counter(itertools.chain.from_iterable(chosen))
        counts = {first + e: count for e, count in votes.items() if first + e in self._keys}
        self._observe(chosen)
        pager.note(self._layer, counts, max(1, len(chosen)))
        if not counts:
            return torch.zeros_like(hidden_states)
        return self._compute(hidden_states, top_k_index, chosen, counts, top_k_weights)

    def _compute(
        self,
        x: Tensor,
        routes: Tensor,
        chosen: list[list[int]],
        counts: Mapping[int, int],
        shares: Tensor,
    ) -> Tensor:
        """`chosen` is `routes` as lists, and `counts` has each key's number of rows."""
        tokens, top_k, left, mixed = len(chosen), len(chosen[0]), len(counts), None
        all_ours = sum(counts.values()) == tokens * top_k
        outputs = (x.new_empty if all_ours else x.new_zeros)(tokens, top_k, x.shape[1])
        with self._pager.fetch(counts) as batches:
            self._look_ahead(x, top_k)
            for batch in batches:
                left -= len(batch)
                ready = {key - self._offset: weights for key, weights in batch.items()}
                mixed = self._spec.run(
                    self._kernels, x, routes, ready, outputs, None if left else shares
                )
        assert mixed is not None
        return mixed

    def _look_ahead(self, x: Tensor, top_k: int) -> None:
        """The residual stream changes slowly, so the next router can be asked already."""
        if not self._pager.wants_guesses:
            return
        if self._next_router is not None:
            layer, router = self._next_router
            stride = -(-x.shape[0] // _MOST_GUESSING_TOKENS)
            self._pager.guess(layer, self._kernels.rank(x, router, top_k, stride))
        self._pager.look_ahead(self._layer)
