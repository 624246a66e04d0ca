"""What a mixer might be, by its parts. Each candidate is a list of ops for a layer's trial."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from moe_infinity.hf.describe import sparse
from moe_infinity.hf.describe.parts import Parts, is_norm, parts_of, require
from moe_infinity.hf.fallback.native_scan import NativeScan, scan_op
from moe_infinity.kernels.native import NativeKernels
from moe_infinity.model import ops

_GROUPED_PARTS = {"q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "sinks"}
_LATENT_PARTS = {"kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"}
_LATENT_QUERIES = {"q_proj"}, {"q_a_proj", "q_a_layernorm", "q_b_proj"}
_KIMI_PARTS = {"q_proj", "k_proj", "v_proj", "b_proj", "g_a_proj", "g_b_proj", "o_proj"}
_KIMI_PARTS |= {"conv1d", "forget_gate", "o_norm"}


def find_ropes(parts: Parts) -> list[ops.Rope | None]:
    """Every rotation that the model's buffers could stand for, and none."""
    ropes: dict[object, tuple[ops.WeightId, float]] = {}
    for module in parts.model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name.endswith("inv_freq") and "original" not in name and buffer.ndim == 1:
                scale = getattr(module, name.replace("inv_freq", "attention_scaling"), 1)
                frequencies = parts.name(module, name, buffer.float())
                ropes.setdefault((*buffer.tolist(), scale), (frequencies, scale))
    return [
        *(ops.Rope(x, pairing, scale) for x, scale in ropes.values() for pairing in ops.Pairing),
        None,
    ]


def candidates(parts: Parts, mixer: Any, ropes: list[ops.Rope | None]) -> Iterator[list[ops.Op]]:
    own = parts_of(mixer) - {"indexer", "compressor"}
    if isinstance(scan := mixer.forward, NativeScan):
        sequence = [*parts.linear(*scan.projections), scan.op, *parts.linear(mixer.out_proj)]
        parts.weights |= scan.weights
        yield sequence
    elif own == sparse.COMPRESSED_PARTS:
        yield from sparse.compressed(parts, mixer, ropes)
    elif own == _KIMI_PARTS:
        yield _delta_by_channel(parts, mixer)
    elif any(own == _LATENT_PARTS | queries for queries in _LATENT_QUERIES):
        yield from _latent(parts, mixer, ropes)
    else:
        require(own <= _GROUPED_PARTS, "attention's parts and no others")
        yield from _grouped(parts, mixer, ropes)


def _temperatures(mixer: Any) -> list[ops.Temperature | None]:
    """Llama 4's or Mistral's, if it has the settings for one; and none."""
    rope = getattr(mixer.config, "rope_parameters", None) or {}
    if getattr(mixer, "attn_temperature_tuning", False):
        return [ops.Temperature(mixer.attn_scale, mixer.floor_scale, offset=1), None]
    if beta := rope.get("llama_4_scaling_beta"):
        return [ops.Temperature(beta, rope["original_max_position_embeddings"]), None]
    return [None]


def _grouped(parts: Parts, mixer: Any, ropes: list[ops.Rope | None]) -> Iterator[list[ops.Op]]:
    indexing = sparse.indexing_of(parts, mixer)
    linears = filter(None, (mixer.q_proj, mixer.k_proj, mixer.v_proj, *indexing.of_input))
    projections, output = parts.partial_linear(*linears)[0], parts.linear(mixer.o_proj)
    size, ranks = mixer.head_dim, parts.runtime.ranks.size if ops.AllReduce() in output else 1
    modules = (getattr(mixer, f"{x}_norm", None) for x in ("q", "k", "v", "qk"))
    q_norm, k_norm, v_norm, both = (parts.norm(x, size) if is_norm(x) else None for x in modules)
    value_size = getattr(mixer, "v_head_dim", size)
    sinks: nn.Parameter | None = getattr(mixer, "sinks", None)
    for temperature, rope in itertools.product(_temperatures(mixer), ropes):
        attention = ops.Attention(
            layer=mixer.layer_idx,
            heads=mixer.o_proj.in_features // value_size // ranks,
            kv_heads=mixer.k_proj.out_features // size // ranks,
            head_size=size,
            value_size=value_size,
            value_scale=getattr(mixer, "v_scale", 1),
            scale=mixer.scaling,
            rope=rope,
            q_norm=q_norm or both,
            k_norm=k_norm or both,
            v_norm=v_norm,
            sinks=None if sinks is None else parts.name(mixer, "sinks", sinks),
            gated=mixer.q_proj.out_features // size == 2 * mixer.o_proj.in_features // value_size,
            values_are_keys=mixer.v_proj is None,
            temperature=temperature,
            most_seen=indexing.most_seen,
        )
        column = projections.outputs - sum(x.out_features for x in indexing.of_input)
        for choice in indexing.candidates(parts, column, rope):
            yield [projections, *choice, attention, *output]


def _latent(parts: Parts, mixer: Any, ropes: list[ops.Rope | None]) -> Iterator[list[ops.Op]]:
    indexing = sparse.indexing_of(parts, mixer)
    if "q_a_proj" in parts_of(mixer):
        query = parts.partial_linear(mixer.q_b_proj, *indexing.of_query)[0]
        projections = parts.linear(mixer.q_a_proj, *indexing.of_input, mixer.kv_a_proj_with_mqa)
        norm = parts.norm(mixer.q_a_layernorm)
        projections.append(ops.LowRank(0, mixer.q_a_proj.out_features, query, norm))
    else:
        projections = parts.linear(mixer.q_proj, mixer.kv_a_proj_with_mqa)
    expansion = parts.partial_linear(mixer.kv_b_proj)[0]
    require(expansion.bias is None, "keys and values without a bias")
    for temperature, rope in itertools.product(_temperatures(mixer), ropes):
        attention = ops.LatentAttention(
            layer=mixer.layer_idx,
            heads=expansion.outputs // (mixer.qk_nope_head_dim + mixer.v_head_dim),
            key_size=mixer.qk_nope_head_dim,
            rotary_size=mixer.qk_rope_head_dim,
            value_size=mixer.v_head_dim,
            scale=mixer.scaling,
            latent_norm=parts.norm(mixer.kv_a_layernorm),
            expansion=expansion.weights[0],
            rope=rope,
            temperature=temperature,
            most_seen=indexing.most_seen,
        )
        column = attention.heads * (attention.key_size + attention.rotary_size)
        for choice in indexing.candidates(parts, column, rope):
            yield [*projections, *choice, attention, *parts.linear(mixer.o_proj)]


def _delta_by_channel(parts: Parts, mixer: Any) -> list[ops.Op]:
    """Its input has queries, keys and values; then steps, gates and betas."""
    is_fast = parts.runtime.gpu or isinstance(parts.runtime.kernels, NativeKernels)
    require(is_fast, "the C core or a GPU")  # torch's scan is slow
    forget, heads, size = mixer.forget_gate, mixer.num_heads, mixer.head_dim
    width, firsts = heads * size, torch.arange(heads)
    fields = {
        "rule": ops.Rule.DELTA_BY_CHANNEL,
        **dict.fromkeys(("heads", "groups"), heads),
        **dict.fromkeys(("key_width", "value_width", "norm_width"), size),
        "run_columns": torch.arange(0, 3 * width, size),
        "step_columns": 3 * width + size * firsts,
        "gate_columns": 4 * width + size * firsts,
        "beta_columns": 5 * width + firsts,
        "conv_weights": mixer.conv1d.weight[:, 0].T,
        "conv_bias": torch.zeros(3 * width),
        "step_bias": forget.dt_bias,
        "rates": -forget.A_log.exp().flatten(),
        "norm_weights": mixer.o_norm.weight.repeat(heads),
        "eps": mixer.o_norm.variance_epsilon,
        "gating": ops.Function.SIGMOID,
        "least_exponent": getattr(forget, "safe_gate_lower_bound", None) or 0,
    }
    halves = forget.f_a_proj, mixer.g_a_proj
    return [
        *parts.linear(mixer.q_proj, mixer.k_proj, mixer.v_proj, *halves, mixer.b_proj),
        ops.LowRank(3 * width, size, parts.partial_linear(forget.f_b_proj)[0]),
        ops.LowRank(4 * width, size, parts.partial_linear(mixer.g_b_proj)[0]),
        scan_op(mixer.layer_idx, parts.paths[mixer], fields, parts.runtime),
        *parts.linear(mixer.o_proj),
    ]
