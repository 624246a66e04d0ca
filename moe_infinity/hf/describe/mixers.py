"""What a mixer might be, by its parts. Each candidate is a list of ops for a layer's trial."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from moe_infinity.hf.describe.parts import Parts, parts_of, require
from moe_infinity.hf.fallback.native_scan import NativeScan
from moe_infinity.model import ops

_GROUPED_PARTS = {"q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "sinks"}
_LATENT_PARTS = {"kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"}
_LATENT_QUERIES = {"q_proj"}, {"q_a_proj", "q_a_layernorm", "q_b_proj"}


def find_ropes(parts: Parts) -> list[ops.Rope | None]:
    """Every rotation that the model's buffers could stand for, and none."""
    ropes = []
    for module in parts.model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name.endswith("inv_freq") and "original" not in name and buffer.ndim == 1:
                scale = getattr(module, name.replace("inv_freq", "attention_scaling"), 1)
                frequencies = parts.name(module, name, buffer.float())
                ropes += [ops.Rope(frequencies, pairing, scale) for pairing in ops.Pairing]
    return [*ropes, None]


def candidates(parts: Parts, mixer: Any, ropes: list[ops.Rope | None]) -> Iterator[list[ops.Op]]:
    if isinstance(scan := mixer.forward, NativeScan):
        sequence = [*parts.linear(*scan.projections), scan.op, *parts.linear(mixer.out_proj)]
        parts.weights |= scan.weights
        yield sequence
    elif any(parts_of(mixer) == _LATENT_PARTS | queries for queries in _LATENT_QUERIES):
        yield from _latent(parts, mixer, ropes)
    else:
        require(parts_of(mixer) <= _GROUPED_PARTS, "attention's parts and no others")
        yield from _grouped(parts, mixer, ropes)


def _grouped(parts: Parts, mixer: Any, ropes: list[ops.Rope | None]) -> Iterator[list[ops.Op]]:
    linears = mixer.q_proj, mixer.k_proj, mixer.v_proj
    projections, output = parts.partial_linear(*linears)[0], parts.linear(mixer.o_proj)
    size, ranks = mixer.head_dim, parts.runtime.ranks.size if len(output) > 1 else 1
    norms: list[Any] = [mixer.q_norm, mixer.k_norm] if "q_norm" in parts_of(mixer) else []
    q_norm, k_norm = map(parts.norm, norms) if norms else (None, None)
    sinks: nn.Parameter | None = getattr(mixer, "sinks", None)
    for rope in ropes:
        attention = ops.Attention(
            layer=mixer.layer_idx,
            heads=mixer.o_proj.in_features // size // ranks,
            kv_heads=mixer.k_proj.out_features // size // ranks,
            head_size=size,
            scale=mixer.scaling,
            rope=rope,
            q_norm=q_norm,
            k_norm=k_norm,
            sinks=None if sinks is None else parts.name(mixer, "sinks", sinks),
            gated=mixer.q_proj.out_features == 2 * mixer.o_proj.in_features,
        )
        yield [projections, attention, *output]


def _latent(parts: Parts, mixer: Any, ropes: list[ops.Rope | None]) -> Iterator[list[ops.Op]]:
    low_rank = "q_a_proj" in parts_of(mixer)
    projections = parts.linear(
        mixer.q_a_proj if low_rank else mixer.q_proj, mixer.kv_a_proj_with_mqa
    )
    expansion = parts.partial_linear(mixer.kv_b_proj)[0]
    require(expansion.bias is None, "keys and values without a bias")
    for rope in ropes:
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
            q_norm=parts.norm(mixer.q_a_layernorm) if low_rank else None,
            query=parts.partial_linear(mixer.q_b_proj)[0] if low_rank else None,
        )
        yield [*projections, attention, *parts.linear(mixer.o_proj)]
