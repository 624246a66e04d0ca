"""What a layer might be, by its parts. recognition.py tries each description."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_infinity.distributed.ranks import Ranks
from moe_infinity.hf.native_blocks import NativeLayer, NativeNorm
from moe_infinity.hf.native_scan import NativeScan
from moe_infinity.kernels.block import Block, GroupedHeads, LatentHeads, Pairing
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.recurrent import Scan
from moe_infinity.layers.latent import LatentAttention
from moe_infinity.layers.linear import Resident, Sharded, resident_weights, side_by_side

_GROUPED_PARTS = {"q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "sinks"}
_LATENT_PARTS = {"kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"}
_LATENT_QUERIES = {"q_proj"}, {"q_a_proj", "q_a_layernorm", "q_b_proj"}


def describe_layer(layer: Any, mixer: Any) -> Iterator[NativeLayer]:
    """None at all, unless it has the parts that the C core computes, and no others."""
    own = layer.input_layernorm, mixer, layer.post_attention_layernorm
    others, norms = [x for x in layer.children() if x not in own], _norms(own[::2])
    linears = _linears(mixer)
    if len(others) != 1 or not norms or not (projections := _projections(linears)):
        return
    weights, biases, ranks = projections
    for described in _mixers(mixer, weights):
        block = Block(
            input_norm=norms[0].weight,
            input=side_by_side(weights[:-1]),
            input_bias=None if all(x is None for x in biases[:-1]) else torch.cat(biases[:-1]),
            mixer=described,
            output=weights[-1],
            output_bias=biases[-1],
            output_norm=norms[1].weight,
            eps=norms[0].eps,
            residual_scale=getattr(layer, "residual_multiplier", 1.0),
            input_scale=float(ranks is None or ranks.index == 0),  # their sum counts the input once
        )
        yield NativeLayer(layer.forward, block, mixer.layer_idx, others[0], ranks)


def _norms(modules: Sequence[Any]) -> list[NativeNorm] | None:
    """If all are native, and share their epsilon."""
    norms = [module.forward for module in modules]
    return norms if all(type(x) is NativeNorm and x.eps == norms[0].eps for x in norms) else None


def _linears(mixer: Any) -> list[Any]:
    """Those that take the layer's input, and then the one that gives its output."""
    parts = {name.partition(".")[0] for name, _ in mixer.named_parameters()}
    if isinstance(mixer.forward, NativeScan):
        return [*mixer.forward.projections, mixer.out_proj]
    if parts <= _GROUPED_PARTS:
        return [mixer.q_proj, mixer.k_proj, mixer.v_proj, mixer.o_proj]
    if any(parts == _LATENT_PARTS | queries for queries in _LATENT_QUERIES):
        return [mixer.q_a_proj or mixer.q_proj, mixer.kv_a_proj_with_mqa, mixer.o_proj]
    return []


def _projections(
    linears: Sequence[Any],
) -> tuple[list[WeightBuffer], list[Any], Ranks | None] | None:
    """This rank's weights and biases, if they are in memory; and the ranks, if they divide them."""
    backings, biases = [x.weight.backing for x in linears], [x.bias for x in linears]
    ranks = backings[-1].ranks if backings and isinstance(backings[-1], Sharded) else None
    if ranks is not None:
        biases = [backing.own_bias(bias) for backing, bias in zip(backings, biases, strict=True)]
        backings = [backing.part for backing in backings]
    if not (backings and all(isinstance(backing, Resident) for backing in backings)):
        return None
    return [backing.weights for backing in backings], biases, ranks


def _mixers(
    mixer: Any, weights: Sequence[WeightBuffer]
) -> Sequence[GroupedHeads | LatentHeads | Scan]:
    if isinstance(mixer.forward, NativeScan):
        return [mixer.forward.scan]
    return _latent(mixer) if hasattr(mixer, "kv_b_proj") else _grouped(mixer, weights)


def _grouped(attention: Any, weights: Sequence[WeightBuffer]) -> list[GroupedHeads]:
    width, inner = attention.head_dim, weights[-1].inputs
    has_norms = any(name.startswith("q_norm.") for name, _ in attention.named_parameters())
    norms = _norms([attention.q_norm, attention.k_norm] if has_norms else [])
    sinks: Tensor | None = getattr(attention, "sinks", None)
    if norms is None or any(len(norm.weight) != width for norm in norms):
        return []
    if sinks is not None and sinks.shape != (inner // width,):
        return []
    return [
        GroupedHeads(
            q_norm=norms[0].weight if norms else None,
            k_norm=norms[1].weight if norms else None,
            sinks=sinks,
            heads=inner // width,
            width=width,
            gated=weights[0].outputs == 2 * inner,
            eps=norms[0].eps if norms else 0,
            scale=attention.scaling,
            pairs_per_angle=pairs_per_angle,
        )
        for pairs_per_angle in (0.5, 1, 0)
    ]


def _latent(attention: Any) -> list[LatentHeads]:
    low_rank = attention.q_a_proj is not None
    norms = _norms([attention.kv_a_layernorm, *[attention.q_a_layernorm] * low_rank])
    query = resident_weights([attention.q_b_proj]) if low_rank else None
    expansion = resident_weights([attention.kv_b_proj])
    sizes = attention.num_heads, attention.qk_nope_head_dim
    if not (norms and expansion and LatentAttention.takes(expansion, *sizes)):
        return []
    if low_rank and not (query and query.inputs == len(norms[1].weight)):
        return []
    matrices = LatentAttention(expansion, *sizes)
    return [
        LatentHeads(
            query=query,
            q_norm=norms[1].weight if low_rank else None,
            latent_norm=norms[0].weight,
            absorb=matrices.absorb,
            values=matrices.values,
            heads=attention.num_heads,
            eps=norms[0].eps,
            scale=attention.scaling,
            pairing=pairing,
        )
        for pairing in Pairing
    ]
