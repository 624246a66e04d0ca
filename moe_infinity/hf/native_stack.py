"""Consecutive native layers, as one call to the C core while their experts are in memory.

A layer's weights sweep Python out of the CPU's caches, so even a few calls between layers cost
more than a narrow layer's arithmetic.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from moe_infinity.cache.pager import Pager
from moe_infinity.hf.flat import FlatModel
from moe_infinity.hf.flat_cache import FlatCache
from moe_infinity.hf.native_blocks import NativeLayer, NativeMoE
from moe_infinity.hf.recognition import far_batch
from moe_infinity.hf.shapes import Shapes
from moe_infinity.hf.trial import forward_as
from moe_infinity.kernels.block import Rotation
from moe_infinity.kernels.stack import Stack, WholeLayer
from moe_infinity.layers.experts import Experts
from moe_infinity.state.batch import Batch

MOST_STACKED_TOKENS = 64  # in a step, past which Python's share is too small to matter


class NativeStack:
    """The first layer's `forward`, which computes them all. Either way gives the same bits."""

    def __init__(self, layers: Sequence[NativeLayer], pager: Pager) -> None:
        self._layers, self._pager = layers, pager
        moes: list[Any] = [layer.feed_forward.forward for layer in layers]
        self._hooks = [hooks for moe in moes for hooks in moe.hooks]
        self._experts: list[Experts] = [moe.experts.forward for moe in moes]
        self._stack = Stack(
            [
                WholeLayer(layer.block, moe.router, experts.spec, moe.shared, experts.table())
                for layer, moe, experts in zip(layers, moes, self._experts, strict=True)
            ]
        )

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        cache, x, layers = kwargs.get("cache"), hidden_states, self._layers
        if not (isinstance(cache, FlatCache) and all(each.takes(cache.batch) for each in layers)):
            return layers[0](x, *args, **kwargs)
        cache.computed.update(layers)
        rotation = Rotation(kwargs["position_embeddings"])
        if not (self._pager.wants_guesses or x.shape[1] > MOST_STACKED_TOKENS or any(self._hooks)):
            return self._at_once(x, cache.batch, rotation)
        for layer in layers:
            x = layer.compute(x, cache.batch, rotation)
        return x

    def _at_once(self, x: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        cache, memories, at = self._pager.cache, [layer.memory(batch) for layer in self._layers], 0
        cache.expect([])
        while at < len(self._layers):
            routes, x, normed = self._stack(x, rotation, at, memories[at:])
            for chosen in routes:
                cache.stats.hits += len(self._experts[at].note(chosen))
                at += 1
            if at < len(self._layers):
                x, at = self._layers[at].finish(x, normed), at + 1
        return x


def _top_k(layer: NativeLayer) -> int | None:
    """Which the layers of a stack must share. None if this one cannot be in any."""
    moe = layer.feed_forward.forward
    if not isinstance(moe, NativeMoE) or isinstance(moe.shared, nn.Module) or layer.ranks:
        return None
    experts = moe.experts.forward
    if not isinstance(experts, Experts) or not experts.spec.is_described or experts.spec.finish:
        return None
    return moe.router.top_k


def find_chains(model: nn.Module, flat: FlatModel, shapes: Shapes) -> list[list[Any]]:
    """Runs of native layers, of which each gets the very output and angles of the one before."""
    chains: list[list[Any]] = []
    last: list[Any] = []  # a copy of the last output, and then that output and its angles

    def watch(layer: Any, hidden_states: Tensor, *_: Any, **kwargs: Any) -> Tensor:
        x, angles = hidden_states, kwargs["position_embeddings"]
        if not (last and x is last[1] and angles is last[2] and x.equal(last[0])):
            chains.append([])
        chains[-1].append(layer)
        last[:] = x + 1, (output := x + 1), angles
        return output

    layers = [layer for layer in model.modules() if isinstance(layer.forward, NativeLayer)]
    with contextlib.ExitStack() as patches:
        for layer in layers:
            patches.enter_context(forward_as(layer, functools.partial(watch, layer)))
        if layers:
            flat.run(far_batch(flat, shapes), [])
    return chains


def stack_up(chains: Sequence[Sequence[Any]], pager: Pager) -> None:
    """Once the layers have their experts."""
    for chain in chains:
        for top_k, alike in itertools.groupby(chain, lambda layer: _top_k(layer.forward)):
            first, *rest = alike
            if top_k and rest:
                first.forward = NativeStack([layer.forward for layer in (first, *rest)], pager)
