"""Replace runs of small torch operations with one native call, where that gives the same numbers.

At one token a step they cost more in Python than in arithmetic. A module's parts say what it might
be, and it is replaced only if ours reproduces it on a trial input. Any other keeps its own code.
"""

import contextlib
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from moe_infinity.hf.flat import FlatModel
from moe_infinity.hf.hollow import HollowWeight
from moe_infinity.hf.layer_parts import describe_layer
from moe_infinity.hf.native_blocks import NativeLayer, NativeNorm
from moe_infinity.hf.rounding import TOLERANCE, Jittered, alike
from moe_infinity.hf.shapes import Shapes
from moe_infinity.hf.trial import PROMPTS, failure_is_an_answer, forward_as, lone_batch, noise
from moe_infinity.kernels.block import Rotation
from moe_infinity.state.batch import Batch

_LOUD = 16  # times the usual input, to reach any clamp; a power of two, so that it can be undone


def recognise_norms(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        with failure_is_an_answer():
            if "RMSNorm" in type(module).__name__ and (norm := _native_norm(module)):
                module.forward = norm


def _native_norm(module: Any) -> NativeNorm | None:
    weight, eps = module.weight, getattr(module, "variance_epsilon", None) or module.eps
    if isinstance(weight, HollowWeight) or len(inspect.signature(module.forward).parameters) != 1:
        return None
    # One row so quiet that epsilon decides, and one loud.
    x = noise(1, 3, len(weight)) * torch.tensor([[eps**0.5], [1], [1e4]])
    candidates = (NativeNorm(scale.contiguous(), eps) for scale in (weight.data, 1 + weight))
    return next((norm for norm in candidates if alike(norm(x), module(x), 1e-5)), None)


def recognise_layers(model: nn.Module, flat: FlatModel, shapes: Shapes) -> None:
    """Llama-style layers. The trial has each one's real arguments, far into the context."""
    candidates: dict[Any, list[NativeLayer]] = {}
    for path in (path for path, way in flat.ways.items() if not way.piecewise):
        layer = model.get_submodule(path.rpartition(".")[0])
        with failure_is_an_answer():
            if natives := list(describe_layer(layer, model.get_submodule(path))):
                candidates[layer] = natives
    proved: dict[Any, NativeLayer] = {}

    def check(layer: Any, stock: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        for native in () if args else candidates[layer]:
            with failure_is_an_answer():
                if _reproduces(native, layer, stock, hidden_states, kwargs):
                    proved[layer] = native
                    return hidden_states
        return stock(hidden_states, *args, **kwargs)

    with contextlib.ExitStack() as patches, failure_is_an_answer():
        for layer in candidates:
            patches.enter_context(forward_as(layer, functools.partial(check, layer, layer.forward)))
        if candidates:
            flat.run(far_batch(flat, shapes), [])
    for layer, native in proved.items():
        layer.forward = native


def far_batch(flat: FlatModel, shapes: Shapes, tokens: int = len(PROMPTS[1])) -> Batch:
    """Some families scale their queries, from some thousands of positions on."""
    batch = lone_batch(flat, PROMPTS[1][:tokens])
    batch.position_ids += max(0, min(shapes.context or 0, shapes.steady_length) - tokens)
    return batch


def _reproduces(native: NativeLayer, layer: Any, stock: Any, like: Tensor, kwargs: Any) -> bool:
    """In its output, and in the state that it leaves for a later step of either kind."""
    batch: Batch = kwargs["cache"].batch
    x, scale = noise(*like.shape), layer.input_layernorm.forward.weight
    states = [each for (at, _), each in batch.memory.tensors.items() if at == native.index]
    native.check(batch, rotation := Rotation(kwargs["position_embeddings"]))

    def results(output: Tensor) -> list[Tensor]:
        """Ranks have their own heads' states, but must all come to one verdict."""
        copies = [each.clone() for each in states]
        return [output - x, *(map(native.ranks.add_up, copies) if native.ranks else copies)]

    def agrees(tolerance: float) -> bool:
        ours, theirs = results(native.compute(x, batch, rotation)), results(stock(x, **kwargs))
        jittered = Jittered(layer, lambda: results(stock(x, **kwargs)))
        return all(
            alike(ours[at], theirs[at], tolerance, (each[at] for each in jittered))
            for at in range(len(ours))
        )

    def feed_forward(x: Tensor) -> Any:
        return (x.tanh(), None) if in_tuple else x.tanh()

    in_tuple = isinstance(native.feed_forward(x[:, :1]), tuple)
    with forward_as(native.feed_forward, feed_forward):
        if not agrees(TOLERANCE):
            return False
        scale *= _LOUD
        try:
            return agrees(1e-2)  # so sharp a softmax magnifies rounding errors
        finally:
            scale /= _LOUD
