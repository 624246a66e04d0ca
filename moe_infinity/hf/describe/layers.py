"""Describe each layer that ops can compute.

A layer's parts say what it might be, and that is taken only if it reproduces the layer on a trial
input. The trial has the layer's real arguments, far into the context.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from moe_infinity.hf.describe import mixers, sparse
from moe_infinity.hf.describe.blocks import Layer, find_layer
from moe_infinity.hf.describe.moe import MoE
from moe_infinity.hf.describe.parts import Parts, require
from moe_infinity.hf.fallback.flat import FlatModel
from moe_infinity.hf.fallback.probe import first_output
from moe_infinity.hf.fallback.trial import failure_is_an_answer, far_batch, forward_as, layer_of
from moe_infinity.hf.rounding import TOLERANCE, Jittered, alike
from moe_infinity.hf.shapes import Shapes
from moe_infinity.memory.footprint import UNLIMITED
from moe_infinity.model import ops
from moe_infinity.state.batch import Batch

_LOUD = 16  # times the usual input, to reach any clamp
_MOST_TIED = 2  # tokens of a trial, whose choice of entries may have been a tie


@dataclass(frozen=True)
class DescribedLayer:
    sequence: list[ops.Op]
    passes_more: bool  # it also returns its indexer's choice, for later layers


def describe_layers(
    parts: Parts, flat: FlatModel, moes: Sequence[MoE], shapes: Shapes
) -> dict[nn.Module, DescribedLayer]:
    model, found, proved = parts.model, list[Layer](), {}
    blocks = {model.get_submodule(moe.block): moe for moe in moes}
    stacks = dict.fromkeys(layer_of(path).rpartition(".")[0] for path in flat.backends)
    for module in (x for stack in stacks for x in model.get_submodule(stack).children()):
        with failure_is_an_answer():
            found.append(find_layer(parts, module, flat.backends, blocks, shapes.hidden))
    # Frequencies that depend on the longest row are no weights.
    ropes = mixers.find_ropes(parts) if shapes.steady_length == UNLIMITED else []
    batch, winners = far_batch(flat, shapes), dict[object, int]()  # by kind of layer

    def check(
        layer: Layer, reference: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        with failure_is_an_answer():
            trial = _Trial(
                parts, layer, batch, lambda x: reference(x, *args, **kwargs), hidden_states
            )
            each = [*mixers.candidates(parts, layer.mixer, ropes)] if layer.mixer else [[]]
            kind = type(layer.mixer), *map(type, each[0])
            order = sorted(range(len(each)), key=lambda at: at != winners.get(kind))
            winners[kind] = best = order[trial.first_right(each[at] for at in order)]
            proved[layer.module] = DescribedLayer(layer.as_ops(each[best]), bool(trial.passed_on))
            return (hidden_states, *trial.passed_on) if trial.passed_on else hidden_states
        return reference(hidden_states, *args, **kwargs)

    with contextlib.ExitStack() as patches, failure_is_an_answer():
        for x in found:
            patches.enter_context(
                forward_as(x.module, functools.partial(check, x, x.module.forward))
            )
        if found:
            flat.run(batch, [])
    return proved


class _Trial:
    """Compares a layer's output, and the state that it leaves for a later step of either kind."""

    def __init__(
        self,
        parts: Parts,
        layer: Layer,
        batch: Batch,
        reference: Callable[[Tensor], Any],
        like: Tensor,
    ) -> None:
        self._parts, self._layer, self._batch, self._reference = parts, layer, batch, reference
        self._x, index = parts.noise(*like.shape), getattr(layer.mixer, "layer_idx", None)
        self._states = [each for (at, _), each in batch.memory.tensors.items() if at == index]
        self.passed_on: tuple[Any, ...] = ()  # what the layer returns beside its hidden states
        self._theirs = functools.cache(self._run_theirs)

    def first_right(self, candidates: Iterable[list[ops.Op]]) -> int:
        def is_right(mixer: list[ops.Op]) -> bool:
            with failure_is_an_answer():
                # So sharp a softmax magnifies rounding errors.
                agrees = self._agrees(mixer, 1, TOLERANCE) and self._agrees(mixer, _LOUD, 1e-2)
                return agrees and self._chooses_alike(mixer)
            return False

        with contextlib.ExitStack() as patches:
            feed_forward = self._layer.feed_forward
            for module, stand_in in feed_forward.stand_ins.items() if feed_forward else ():
                patches.enter_context(forward_as(module, stand_in))
            return next(at for at, mixer in enumerate(candidates) if is_right(mixer))

    def _results(self, output: Tensor) -> list[Tensor]:
        """Ranks have their own heads' states, but must all come to one verdict."""
        require(output.shape == self._x.shape, "hidden states and no more")
        add_up = self._parts.runtime.ranks.add_up
        return [output - self._x, *(add_up(each.float().clone()) for each in self._states)]

    def _run_theirs(self, loudness: float) -> list[Tensor]:
        def louder(_: object, __: object, x: Any) -> Any:
            return (loudness * x[0], *x[1:]) if isinstance(x, tuple) else loudness * x

        with self._layer.blocks[0].entry.register_forward_hook(louder):
            output = self._reference(self._x)
        self.passed_on = output[1:] if isinstance(output, tuple) else ()
        return self._results(first_output(output))

    def _run_ours(self, mixer: list[ops.Op], loudness: float) -> list[Tensor]:
        sequence, x = self._layer.as_ops(mixer, loudness), self._x[0].flatten(1)
        return self._results(self._parts.run(sequence, x, self._batch).view_as(self._x))

    def _chooses_alike(self, mixer: list[ops.Op]) -> bool:
        if not any(isinstance(op, ops.Indexer) for op in mixer):
            return True
        passed_on = self.passed_on
        with sparse.choosing_one(self._layer.module, mixer) as choosy:
            theirs, ours = self._run_theirs(1)[0][0], self._run_ours(choosy, 1)[0][0]
        self.passed_on = passed_on
        return sum(not alike(a, b, 1e-2) for a, b in zip(ours, theirs, strict=True)) <= _MOST_TIED

    def _agrees(self, mixer: list[ops.Op], loudness: float, tolerance: float) -> bool:
        layer, theirs, ours = self._layer, self._theirs(loudness), self._run_ours(mixer, loudness)
        jittered = Jittered(layer.module, lambda: self._run_theirs(loudness))
        return all(
            alike(ours[at], theirs[at], tolerance, (each[at] for each in jittered))
            for at in range(len(ours))
        )
