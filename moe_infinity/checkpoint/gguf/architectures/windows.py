"""Families whose sliding layers have other heads or another RoPE than their full ones."""

import math

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    decoder,
    expert_widths,
    experts,
    flagged,
    for_each_layer,
    grouped_experts,
    groups,
    local_rope,
    mlp_layers,
    of_kind,
    partial_rope,
    routes_by_sigmoid,
    sliding,
    swiglu_limits,
    weights_scale,
    width,
)
from moe_infinity.checkpoint.gguf.architectures.latent import (
    INDEXER_NAMES,
    indexer,
    latent_sizes,
)
from moe_infinity.checkpoint.gguf.changes import (
    of_values,
    one_added,
)
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.gguf.rope import rope_of

_FULL, _SLIDING = "full_attention", "sliding_attention"


def _mimo(keys: Keys) -> Settings:
    routes_by_sigmoid(keys, normalised=True)
    settings, size = sliding(keys), keys["attention.key_length"]
    kinds, key = settings["layer_types"], "attention.head_count_kv"
    full, local = (of_kind(keys, key, kinds, kind) for kind in (_FULL, _SLIDING))
    if local != 2 * full:
        raise keys.refusal(key, "sliding layers must have twice as many")
    ropes = {_FULL: rope_of(keys), _SLIDING: local_rope(keys)}
    return settings | {
        **experts(keys, "n_routed_experts") | groups(keys) | expert_widths(keys) | mlp_layers(keys),
        "model_type": "mimo_v2_flash",
        "intermediate_size": keys["feed_forward_length"],
        "num_key_value_heads": full,
        "head_dim": size,
        "v_head_dim": keys["attention.value_length"],
        "attention_value_scale": keys.get("attention.value_scale") or 1.0,
        "routed_scaling_factor": weights_scale(keys),
        "rope_parameters": {kind: partial_rope(keys, size, rope) for kind, rope in ropes.items()},
    }


def _laguna(keys: Keys) -> Settings:
    routes_by_sigmoid(keys, normalised=True)
    settings, counts = (
        decoder(keys, "laguna", partly_rotated=True),
        for_each_layer(keys, "attention.head_count"),
    )
    local = partial_rope(keys, settings["head_dim"], local_rope(keys), "_swa")
    return settings | {
        **experts(keys, "num_experts") | mlp_layers(keys),
        **expert_widths(keys, "shared_expert_intermediate_size"),
        **(sliding(keys, 4, full_first=True) if keys.get("attention.sliding_window") else {}),
        "num_attention_heads_per_layer": counts,
        "gating": keys.tensors["blk.0.attn_gate.weight"].shape[0] == counts[0] or "per-element",
        "moe_routed_scaling_factor": weights_scale(keys),
        "rope_parameters": {_FULL: settings["rope_parameters"], _SLIDING: local},
    }


def _step(keys: Keys) -> Settings:
    """Its full layers rotate half of a head."""
    routes_by_sigmoid(keys, normalised=True)
    keys.expect("moe_every_n_layers", 1)
    settings = decoder(keys, "step3p5") | sliding(keys)
    full, local = (
        of_kind(keys, "attention.head_count", settings["layer_types"], x) for x in (_FULL, _SLIDING)
    )
    ropes = {_FULL: rope_of(keys) | {"partial_rotary_factor": 0.5}, _SLIDING: local_rope(keys)}
    return settings | {
        **experts(keys, "n_routed_experts") | mlp_layers(keys),
        **expert_widths(keys, "share_expert_dim"),
        "num_attention_heads": full,
        "num_sliding_attention_heads": local,
        "pad_token_id": 0,  # it must have one
        "query_pre_attn_scalar": settings["head_dim"],
        "moe_router_scaling_factor": weights_scale(keys),
        "swiglu_limits": swiglu_limits(keys, "swiglu_clamp_exp"),
        "swiglu_limits_shared": swiglu_limits(keys, "swiglu_clamp_shexp"),
        "rope_parameters": ropes,
    }


def _dots(keys: Keys) -> Settings:
    routes_by_sigmoid(keys)
    settings, key = sliding(keys), "attention.head_count"
    kinds = [kind.replace("full", "indexed") for kind in settings["layer_types"]]
    flagged(keys, "attention.indexer.types", [kind != _SLIDING for kind in kinds])
    keys.expect("attention.head_count_kv", 1)
    full, local = (of_kind(keys, key, kinds, kind) for kind in ("indexed_attention", _SLIDING))
    own = latent_sizes(keys, "_swa") | dict.fromkeys(
        ("num_attention_heads", "num_key_value_heads"), local
    )
    size = own["qk_nope_head_dim"] + own["qk_rope_head_dim"]
    ropes = {"indexed_attention": rope_of(keys), _SLIDING: local_rope(keys)}
    return settings | {
        **latent_sizes(keys) | grouped_experts(keys) | mlp_layers(keys) | indexer(keys),
        **{f"swa_{name}": value for name, value in own.items()},
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), full),
        **dict.fromkeys(("head_dim", "swa_head_dim"), size),
        "model_type": "dots3_note_text",
        "layer_types": kinds,
        "intermediate_size": keys["feed_forward_length"],
        "shared_experts_intermediate_size": width(keys, "ffn_down_shexp.weight"),
        "rope_parameters": {kind: partial_rope(keys, size, rope) for kind, rope in ropes.items()},
    }


_GATE = {"self_attn.g_proj": "attn_gate"}
_RESCALED = of_values(lambda x, config: x * math.sqrt(len(x) / config.hidden_size))
ARCHITECTURES = {
    "mimo2": Architecture(_mimo),
    "laguna": Architecture(_laguna, _GATE),
    "step35": Architecture(
        _step,
        _GATE,
        {r"norm\.weight": one_added},
        rope_factors="full_attention_inv_freq",
        wrapper="step3p7",
    ),
    "dots3note": Architecture(
        _dots,
        INDEXER_NAMES | _GATE | {"self_attn.k_rope_only_layernorm": "attn_k_norm"},
        {r"_a_layernorm\.weight": _RESCALED},
    ),
}
