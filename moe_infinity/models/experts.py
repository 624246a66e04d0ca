"""One layer's experts. The model routes; this computes each expert as it arrives from the cache."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels.matrix import Weights
from moe_infinity.kernels.reference import Kernels, mix
from moe_infinity.offload.pager import Pager

LAYERS_AHEAD = 2
_MOST_GUESSING_TOKENS = 64  # so many already name nearly every expert that a prompt will use


@dataclass(frozen=True)
class Recipe:
    """What an expert does around its two projections. The default is plain SwiGLU, which is fused."""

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


class Experts:
    """Stands in for the `forward` of transformers' experts modules."""

    def __init__(
        self, pager: Pager, layer: int, kernels: Kernels, recipe: Recipe,
        next_routers: Sequence[tuple[int, Tensor]] = (),
    ) -> None:  # fmt: skip
        """`next_routers` has the layer and the [E, H] router of the next few layers of experts."""
        self._pager, self._layer, self._kernels, self._recipe = pager, layer, kernels, recipe
        self._keys, self._next_routers = pager.keys[layer], next_routers

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, H], routed by [T, K] -> [T, H]"""
        x, routes, first = hidden_states, top_k_index, self._keys.start
        if self._pager.skips_experts:
            return torch.zeros_like(x)
        counts, complete = self._count(routes, top_k_weights)
        if not counts:
            return torch.zeros_like(x)
        outputs = (x.new_empty if complete else x.new_zeros)(*routes.shape, x.shape[1])
        left, mixed = len(counts), None
        with self._pager.fetch(self._layer, counts, len(routes)) as batches:
            if self._pager.wants_guesses:
                self._pager.look_ahead(self._layer, self._guess(x, routes.shape[1]))
            for batch in batches:
                left -= len(batch)
                ready = {key - first: weights for key, weights in batch.items()}
                shares = None if left else top_k_weights
                mixed = self._recipe.run(self._kernels, x, routes, ready, outputs, shares)
        assert mixed is not None
        return mixed

    def _count(self, routes: Tensor, shares: Tensor) -> tuple[dict[int, int], bool]:
        """Tokens for each key, and whether that covers every route. A route leads nowhere if its
        share is zero, as for a token past an expert's capacity, or if it names no expert."""
        chosen = routes.numpy(force=True)
        live = (shares.numpy(force=True) != 0) & (chosen >= 0) & (chosen < len(self._keys))
        complete = bool(live.all())
        self._pager.note_routes(self._layer, chosen if complete else chosen.clip(0, len(self._keys) - 1))
        keys = (chosen if complete else chosen[live]) + self._keys.start
        return Counter(keys.ravel().tolist()), complete

    def _guess(self, x: Tensor, top_k: int) -> dict[int, list[list[int]]]:
        """The residual stream changes slowly, so the next routers can be asked already."""
        if len(x) > _MOST_GUESSING_TOKENS:
            x = x[:: -(-len(x) // _MOST_GUESSING_TOKENS)]
        return {
            layer: (F.linear(x, router).topk(top_k).indices + self._pager.keys[layer].start).tolist()
            for layer, router in self._next_routers
        }
