"""Replace runs of small torch operations with one native call, where that gives the same numbers.

At one token a step they cost more in Python than in arithmetic. A module's parts say what it might
be, and it is replaced only if ours reproduces it on a trial input. Any other keeps its own code.
"""

import contextlib
import functools
import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from moe_infinity.hf.flat import FlatModel
from moe_infinity.hf.flat_cache import FlatCache
from moe_infinity.hf.native_blocks import NativeLayer, NativeNorm
from moe_infinity.hf.shapes import Shapes
from moe_infinity.hf.trial import PROMPTS, alike, failure_is_an_answer, forward_as, noise
from moe_infinity.kernels.paged import AttentionBlock
from moe_infinity.layers.linear import HollowWeight, Resident, Sharded, side_by_side
from moe_infinity.state.batch import Batch, Segment
from moe_infinity.state.layout import StateLayout
from moe_infinity.state.memory import StateMemory
from moe_infinity.state.table import PageTable

_LOUD = 16  # times the usual input, to reach any clamp; a power of two, so that it can be undone
_PROJECTIONS = "q_proj", "k_proj", "v_proj", "o_proj"
_LAYER_PARTS = {"input_layernorm", "self_attn", "post_attention_layernorm"}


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
    candidates = {}
    for path in (path for path, way in flat.ways.items() if way.paged):
        layer = model.get_submodule(path.rpartition(".")[0])
        with failure_is_an_answer():
            if native := _native_layer(layer):
                candidates[layer] = native
    proved: dict[Any, NativeLayer] = {}

    def check(layer: Any, stock: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        for pairs_per_angle in () if args else (0.5, 1, 0):
            block = replace(candidates[layer].block, pairs_per_angle=pairs_per_angle)
            native = replace(candidates[layer], block=block)
            with failure_is_an_answer():
                if _reproduces(native, layer, stock, hidden_states, kwargs):
                    proved[layer] = native
                    return hidden_states
        return stock(hidden_states, *args, **kwargs)

    with contextlib.ExitStack() as patches, failure_is_an_answer():
        for layer in candidates:
            patches.enter_context(forward_as(layer, functools.partial(check, layer, layer.forward)))
        if candidates:
            flat.run(_far_batch(flat, shapes), [])
    for layer, native in proved.items():
        layer.forward = native


def trial_batch(flat: FlatModel) -> Batch:
    layout, tokens = StateLayout(flat.survey.states), PROMPTS[1]
    table = PageTable(layout.pools)
    state = table.new()
    table.extend(state, len(tokens))
    return Batch([Segment(tokens, 0, state.spans)], StateMemory(layout, table.tops))


def _far_batch(flat: FlatModel, shapes: Shapes) -> Batch:
    """Some families scale their queries, from some thousands of positions on."""
    batch, length = trial_batch(flat), min(shapes.context or 0, shapes.steady_length)
    batch.position_ids += max(0, length - batch.bounds[-1])
    return batch


def _reproduces(native: NativeLayer, layer: Any, stock: Any, like: Tensor, kwargs: Any) -> bool:
    cache: FlatCache = kwargs["cache"]
    x, scale = noise(*like.shape), layer.input_layernorm.forward.weight

    def agrees(tolerance: float) -> bool:
        ours = native.compute(x, cache.batch, *kwargs["position_embeddings"])
        return alike(ours - x, stock(x, **kwargs) - x, tolerance)

    def feed_forward(x: Tensor) -> Any:
        return (x.tanh(), None) if in_tuple else x.tanh()

    in_tuple = isinstance(native.feed_forward(x[:, :1]), tuple)
    with forward_as(native.feed_forward, feed_forward):
        if not agrees(1e-4):
            return False
        scale *= _LOUD
        try:
            return agrees(1e-2)  # so sharp a softmax magnifies rounding errors
        finally:
            scale /= _LOUD


def _native_layer(layer: Any) -> NativeLayer | None:
    """None unless the layer has the parts that the C core computes, and no others."""
    attention, parts = layer.self_attn, dict(layer.named_children())
    others = [part for name, part in parts.items() if name not in _LAYER_PARTS]
    owners = {name.partition(".")[0] for name, _ in attention.named_parameters()}
    if len(others) != 1 or owners - {*_PROJECTIONS, "q_norm", "k_norm", "sinks"}:
        return None
    head_norms = [attention.q_norm, attention.k_norm] if "q_norm" in owners else []
    norms = [
        x.forward for x in (layer.input_layernorm, layer.post_attention_layernorm, *head_norms)
    ]
    if not all(isinstance(norm, NativeNorm) and norm.eps == norms[0].eps for norm in norms):
        return None
    if any(len(norm.weight) != attention.head_dim for norm in norms[2:]):
        return None
    linears = [getattr(attention, name) for name in _PROJECTIONS]
    backings, biases = [x.weight.backing for x in linears], [x.bias for x in linears]
    ranks = backings[3].ranks if isinstance(backings[3], Sharded) else None
    if ranks is not None:
        biases = [backing.own_bias(bias) for backing, bias in zip(backings, biases, strict=True)]
        backings = [backing.part for backing in backings]
    if not all(isinstance(backing, Resident) for backing in backings):
        return None
    q, k, v, output = (backing.weights for backing in backings)
    heads, sinks = output.inputs // attention.head_dim, getattr(attention, "sinks", None)
    if sinks is not None and sinks.shape != (heads,):
        return None
    block = AttentionBlock(
        qkv=side_by_side([q, k, v]),
        output=output,
        input_norm=norms[0].weight,
        output_norm=norms[1].weight,
        qkv_bias=None if biases[0] is None else torch.cat(biases[:3]),
        output_bias=biases[3],
        q_norm=norms[2].weight if head_norms else None,
        k_norm=norms[3].weight if head_norms else None,
        sinks=sinks,
        heads=heads,
        gated=q.outputs == 2 * output.inputs,
        width=attention.head_dim,
        eps=norms[0].eps,
        scale=attention.scaling,
        residual_scale=getattr(layer, "residual_multiplier", 1.0),
        input_scale=float(ranks is None or ranks.index == 0),  # their sum must count the input once
    )
    return NativeLayer(layer.forward, block, attention.layer_idx, others[0], ranks)
