"""One layer's experts. The model routes; this computes each expert as it arrives from the cache."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from moe_infinity.cache.pager import Pager
from moe_infinity.kernels.experts import ExpertSpec, SharedExpert
from moe_infinity.kernels.reference import Kernels
from moe_infinity.kernels.router import Router

_MOST_GUESSING_TOKENS = 64  # so many already name nearly every expert that a prompt will use


ExpertsFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
RowChoice = Callable[[int], Sequence[int] | None]  # of so many rows; None for all


def all_rows(_: int) -> None:
    return None


class Experts:
    """Stands in for the `forward` of transformers' experts modules."""

    def __init__(
        self,
        pager: Pager,
        layer: int,
        kernels: Kernels,
        spec: ExpertSpec,
        observe: Callable[[list[list[int]]], None] = lambda _: None,
        next_router: tuple[int, Router] | None = None,
        wanted: RowChoice = all_rows,
    ) -> None:
        """`observe` is shown each token's experts. `next_router` is the next layer of experts, and
        its router. Rows that are not `wanted` give zeros."""
        self._pager, self._layer, self._kernels, self.spec = pager, layer, kernels, spec
        self._keys, self._offset = pager.directory.keys[layer], pager.directory.offsets[layer]
        self._observe, self._next_router, self._wanted = observe, next_router, wanted

    def __call__(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        shared: SharedExpert | None = None,
    ) -> Tensor:
        """[T, H], routed by [T, K] -> [T, H]. Routes to no expert of this rank add nothing. The
        weights have one more column for `shared`."""
        chosen = top_k_index.tolist()
        counts, rows = self.note(chosen), self._wanted(len(chosen))
        if not counts:
            return torch.zeros_like(hidden_states)
        if rows is None:
            return self._compute(hidden_states, top_k_index, chosen, counts, top_k_weights, shared)
        output, chosen = torch.zeros_like(hidden_states), [chosen[row] for row in rows]
        if counts := self._counts(chosen):
            at = top_k_index.new_tensor(rows, dtype=torch.int64)
            x, routes, shares = hidden_states[at], top_k_index[at], top_k_weights[at]
            output[at] = self._compute(x, routes, chosen, counts, shares, shared)
        return output

    def note(self, chosen: list[list[int]]) -> dict[int, int]:
        """Tell the cache of each token's experts. Returns each key's number of rows."""
        pager, counts = self._pager, self._counts(chosen)
        self._observe(chosen)
        pager.note(self._layer, counts, max(1, len(chosen)))
        if streams := pager.streams:  # a prompt's many tokens must not outvote them
            pager.cache.observe(self._layer, self._counts(chosen[:streams]), streams)
        return counts

    def _counts(self, chosen: list[list[int]]) -> dict[int, int]:
        first, votes = self._offset, Counter(itertools.chain.from_iterable(chosen))
        return {first + e: count for e, count in votes.items() if first + e in self._keys}

    def table(self) -> int:
        """Where its part of the cache's `addresses` lies."""
        addresses = self._pager.cache.addresses
        return addresses.buffer_info()[0] + self._offset * addresses.itemsize

    def _compute(
        self,
        x: Tensor,
        routes: Tensor,
        chosen: list[list[int]],
        counts: Mapping[int, int],
        shares: Tensor,
        shared: SharedExpert | None,
    ) -> Tensor:
        """`chosen` is `routes` as lists, and `counts` has each key's number of rows."""
        left, mixed, run = len(counts), None, self._kernels.experts
        all_ours = sum(counts.values()) == routes.numel()
        outputs = (x.new_empty if all_ours else x.new_zeros)(*shares.shape, x.shape[1])
        with self._pager.fetch(counts) as batches:
            self._look_ahead(x)
            for batch in batches:
                left -= len(batch)
                ready = {key - self._offset: weights for key, weights in batch.items()}
                mixed = run(self.spec, x, routes, ready, outputs, None if left else shares, shared)
                shared = None
                for key, weights in batch.items():
                    self._pager.cache.addresses[key] = weights.expert_address
        assert mixed is not None
        return mixed

    def _look_ahead(self, x: Tensor) -> None:
        """The residual stream changes slowly, so the next router can be asked already."""
        if not self._pager.wants_guesses:
            return
        if self._next_router is not None:
            layer, router = self._next_router
            some = x[:: -(-x.shape[0] // _MOST_GUESSING_TOKENS)]
            self._pager.guess(layer, self._kernels.route(router, some)[0].tolist())
        self._pager.look_ahead(self._layer)
