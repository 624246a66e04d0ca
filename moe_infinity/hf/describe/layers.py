"""Describe layers that are made of residual blocks: a norm, and then a mixer or a feed-forward.

A layer's parts say what it might be, and that is taken only if it reproduces the layer on a trial
input. The trial has the layer's real arguments, far into the context.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from moe_infinity.hf.describe import mixers
from moe_infinity.hf.describe.moe import MoE
from moe_infinity.hf.describe.parts import Parts, is_norm, mlp_parts, require
from moe_infinity.hf.fallback.flat import FlatModel
from moe_infinity.hf.fallback.trial import failure_is_an_answer, far_batch, forward_as, layer_of
from moe_infinity.hf.rounding import TOLERANCE, Jittered, alike
from moe_infinity.hf.shapes import Shapes
from moe_infinity.memory.footprint import UNLIMITED
from moe_infinity.model import ops
from moe_infinity.state.batch import Batch

_LOUD = 16  # times the usual input, to reach any clamp
_STAND_IN = ops.Activation(gated=False)  # for a feed-forward, which has had its own trial


@dataclass(frozen=True)
class _Layer:
    """Either block may be missing."""

    module: Any
    norms: list[Any]  # the modules, and
    norm_ops: list[ops.Norm]
    mixer: Any | None
    feed_forward: list[ops.Op]
    stand_ins: dict[nn.Module, Callable[[Tensor], Any]]  # together they are `_STAND_IN`

    def with_blocks(self, mixer: list[ops.Op], feed_forward: list[ops.Op]) -> list[ops.Op]:
        add = ops.Add(getattr(self.module, "residual_multiplier", 1))
        blocks = zip(self.norm_ops, filter(None, (mixer, feed_forward)), strict=True)
        return [op for norm, block in blocks for op in (norm, *block, add)]


def describe_layers(
    parts: Parts, flat: FlatModel, moes: Sequence[MoE], shapes: Shapes
) -> dict[nn.Module, list[ops.Op]]:
    model, found, proved = parts.model, list[_Layer](), {}
    blocks = {model.get_submodule(moe.block): moe for moe in moes}
    stacks = dict.fromkeys(layer_of(path).rpartition(".")[0] for path in flat.backends)
    for module in (x for stack in stacks for x in model.get_submodule(stack).children()):
        with failure_is_an_answer():
            found.append(_find(parts, module, flat, blocks, shapes.hidden))
    # Frequencies that depend on the longest row are no weights.
    ropes = mixers.find_ropes(parts) if shapes.steady_length == UNLIMITED else []
    batch = far_batch(flat, shapes)

    def check(
        layer: _Layer, reference: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        with failure_is_an_answer():
            trial = _Trial(
                parts, layer, batch, lambda x: reference(x, *args, **kwargs), hidden_states
            )
            each = mixers.candidates(parts, layer.mixer, ropes) if layer.mixer else iter([[]])
            proved[layer.module] = layer.with_blocks(trial.first_right(each), layer.feed_forward)
            return hidden_states
        return reference(hidden_states, *args, **kwargs)

    with contextlib.ExitStack() as patches, failure_is_an_answer():
        for x in found:
            patches.enter_context(
                forward_as(x.module, functools.partial(check, x, x.module.forward))
            )
        if found:
            flat.run(batch, [])
    return proved


def _find(
    parts: Parts, module: Any, flat: FlatModel, moes: dict[nn.Module, MoE], hidden: int
) -> _Layer:
    """Raises unless it has the parts that ops compute, and no others."""
    children = [child for child in module.children() if [*child.parameters()]]
    norms = [child for child in children if is_norm(child)]
    own = [child for child in children if parts.paths[child] in flat.backends]
    rest = [child for child in children if child not in (*norms, *own)]
    require(len(own) <= 1 and len(norms) == len(own) + bool(rest), "a norm for each block")
    require(
        not any(flat.backends[parts.paths[x]].chunked for x in own), "a mixer on the whole batch"
    )
    require(all(child in moes or mlp_parts(child) for child in rest), "known feed-forwards")
    norms.sort(
        key=lambda norm: any(x in parts.paths[norm].rpartition(".")[2] for x in ("post", "ff"))
    )
    sequence, stand_ins = _feed_forward(parts, rest, moes, hidden) if rest else ([], {})
    return _Layer(
        module, norms, [*map(parts.norm, norms)], next(iter(own), None), sequence, stand_ins
    )


def _feed_forward(
    parts: Parts, modules: list[nn.Module], moes: dict[nn.Module, MoE], hidden: int
) -> tuple[list[ops.Op], dict[nn.Module, Callable[[Tensor], Any]]]:
    """An MLP, a block of experts, or that and a shared expert beside it."""
    first, *others = sorted(modules, key=lambda module: module not in moes)
    if first not in moes:
        require(not others, "one MLP")
        mlp, is_partial = parts.mlp(first, hidden)
        return [mlp.up, mlp.activation, mlp.down, *[ops.AllReduce()] * is_partial], {first: F.silu}
    moe, ranks, share = moes[first], parts.runtime.ranks, 0.25 if others else 1
    require(moe.is_described and len(others) + bool(moe.shared) <= 1, "one shared expert at most")

    def stand_in(x: Tensor) -> Any:
        return (share * F.silu(x), None) if moe.returns_tuple else share * F.silu(x)

    stand_ins: dict[nn.Module, Callable[[Tensor], Any]] = {first: stand_in}
    for shared in others:
        moe = replace(moe, shared=parts.mlp(shared, hidden))
        stand_ins[shared] = lambda x: (1 - share) * F.silu(x)
    return list(moe.as_ops(ranks.size, ranks.index)), stand_ins


class _Trial:
    """Compares a layer's output, and the state that it leaves for a later step of either kind."""

    def __init__(
        self,
        parts: Parts,
        layer: _Layer,
        batch: Batch,
        reference: Callable[[Tensor], Any],
        like: Tensor,
    ) -> None:
        self._parts, self._layer, self._batch, self._reference = parts, layer, batch, reference
        self._x, index = parts.noise(*like.shape), getattr(layer.mixer, "layer_idx", None)
        self._states = [each for (at, _), each in batch.memory.tensors.items() if at == index]
        self._theirs = functools.cache(self._run_theirs)

    def first_right(self, candidates: Iterator[list[ops.Op]]) -> list[ops.Op]:
        def is_right(mixer: list[ops.Op]) -> bool:
            with failure_is_an_answer():
                # So sharp a softmax magnifies rounding errors.
                return self._agrees(mixer, 1, TOLERANCE) and self._agrees(mixer, _LOUD, 1e-2)
            return False

        with contextlib.ExitStack() as patches:
            for module, stand_in in self._layer.stand_ins.items():
                patches.enter_context(forward_as(module, stand_in))
            return next(filter(is_right, candidates))

    def _results(self, output: Tensor) -> list[Tensor]:
        """Ranks have their own heads' states, but must all come to one verdict."""
        require(output.shape == self._x.shape, "hidden states and no more")
        add_up = self._parts.runtime.ranks.add_up
        return [output - self._x, *(add_up(each.clone()) for each in self._states)]

    def _run_theirs(self, loudness: float) -> list[Tensor]:
        with self._layer.norms[0].register_forward_hook(lambda *call: loudness * call[2]):
            return self._results(self._reference(self._x))

    def _agrees(self, mixer: list[ops.Op], loudness: float, tolerance: float) -> bool:
        layer, weights, theirs = self._layer, self._parts.weights, self._theirs(loudness)
        _, *rest = layer.with_blocks(mixer, [_STAND_IN] * bool(layer.feed_forward))
        weights["trial"] = loudness * weights[layer.norm_ops[0].weight]
        sequence = [replace(layer.norm_ops[0], weight="trial"), *rest]
        ours = self._results(self._parts.run(sequence, self._x[0], self._batch)[None])
        jittered = Jittered(layer.module, lambda: self._run_theirs(loudness))
        return all(
            alike(ours[at], theirs[at], tolerance, (each[at] for each in jittered))
            for at in range(len(ours))
        )
