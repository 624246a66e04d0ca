"""One layer's experts. The model routes; this computes each expert as it arrives from the cache."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_infinity.kernels.matrix import Weights
from moe_infinity.kernels.reference import Kernels, mix
from moe_infinity.offload.pager import Pager

_MOST_GUESSING_TOKENS = 64  # so many already name nearly every expert that a prompt will use


@dataclass(frozen=True)
class Recipe:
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
        ready: Mapping[int, Weights],
        outputs: Tensor,
        shares: Tensor | None = None,
    ) -> Tensor | None:
        """As `Kernels.experts`, for any kind of expert."""
        if self.activate is None:
            return kernels.experts(x, routes, ready, outputs, shares)
        for expert, weights in ready.items():
            token, choice = torch.where(routes == expert)
            up, down = weights.split_expert()
            inner = self.activate(kernels.linear(x[token], up, _row(self.up_bias, expert, x)))
            y = kernels.linear(inner, down, _row(self.down_bias, expert, x))
            outputs[token, choice] = self.finish(y, routes[token, choice]) if self.finish else y
        return None if shares is None else mix(outputs, shares)


def _row(bias: Tensor | None, expert: int, like: Tensor) -> Tensor | None:
    return None if bias is None else bias[expert].to(like)


ExpertsFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class Experts:
    """Stands in for the `forward` of transformers' experts modules."""

    def __init__(
        self, pager: Pager, layer: int, kernels: Kernels, recipe: Recipe,
        next_router: tuple[int, Tensor] | None = None,
    ) -> None:  # fmt: skip
        """`next_router` is the next layer of experts, and its [E, H] router."""
        self._pager, self._layer, self._kernels, self._recipe = pager, layer, kernels, recipe
        self._keys, self._next_router = pager.keys[layer], next_router

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, H], routed by [T, K] -> [T, H]. Routes to no expert of this rank add nothing."""
        x, routes, pager, first = (
            hidden_states,
            top_k_index,
            self._pager,
            self._pager.offsets[self._layer],
        )
        if pager.skips_experts:
            return torch.zeros_like(x)
        chosen = routes.tolist()
        votes = Counter(itertools.chain.from_iterable(chosen))
        counts = {first + e: count for e, count in votes.items() if first + e in self._keys}
        pager.note_routes(self._layer, chosen)
        if not counts:
            return torch.zeros_like(x)
        tokens, top_k, left, mixed = len(chosen), len(chosen[0]), len(counts), None
        outputs = (x.new_empty if left == len(votes) else x.new_zeros)(tokens, top_k, x.shape[1])
        with pager.fetch(self._layer, counts, tokens) as batches:
            if pager.wants_guesses:
                self._look_ahead(x, tokens, top_k)
            for batch in batches:
                left -= len(batch)
                ready = {key - first: weights for key, weights in batch.items()}
                shares = None if left else top_k_weights
                mixed = self._recipe.run(self._kernels, x, routes, ready, outputs, shares)
        assert mixed is not None
        return mixed

    def _look_ahead(self, x: Tensor, tokens: int, top_k: int) -> None:
        """The residual stream changes slowly, so the next router can be asked already."""
        if self._next_router is not None:
            layer, router = self._next_router
            stride = -(-tokens // _MOST_GUESSING_TOKENS)
            self._pager.guess(layer, self._kernels.rank(x, router, top_k, stride))
        self._pager.look_ahead(self._layer)
