"""Families with plain attention whose routers are like DeepSeek-V3's."""

import torch

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    decoder,
    expert_widths,
    experts,
    flagged,
    grouped_experts,
    groups,
    has,
    layer_count,
    layers_with,
    local_rope,
    mlp_layers,
    routes_by_sigmoid,
    routes_by_softmax,
    shared_experts,
    sliding,
    unscaled,
    weights_scale,
)
from moe_infinity.checkpoint.gguf.keys import Keys


def _glm(keys: Keys) -> Settings:
    routes_by_sigmoid(keys)
    settings = decoder(keys, "glm4_moe", partly_rotated=True) | grouped_experts(keys)
    return settings | {"use_qk_norm": has(keys, "attn_q_norm")}


def _dots(keys: Keys) -> Settings:
    routes_by_sigmoid(keys)
    full = {"layer_types": ["full_attention"] * layer_count(keys)}
    return decoder(keys, "dots1") | grouped_experts(keys) | full


def _ernie(keys: Keys) -> Settings:
    """Its scores are a softmax."""
    routes_by_softmax(keys)
    sparse = [at for at, flag in enumerate(layers_with(keys, "ffn_down_exps.weight")) if flag]
    return {
        **decoder(keys, "ernie4_5_moe") | expert_widths(keys),
        "moe_num_experts": keys["expert_count"],
        "moe_k": keys["expert_used_count"],
        "moe_num_shared_experts": shared_experts(keys),
        "moe_layer_start_index": sparse[0],
        "moe_layer_end_index": sparse[-1],
        "moe_layer_interval": sparse[1] - sparse[0] if sparse[1:] else 1,
    }


def _exaone(keys: Keys) -> Settings:
    routes_by_sigmoid(keys)
    return {
        **decoder(keys, "exaone_moe") | experts(keys, "num_experts") | groups(keys),
        **expert_widths(keys) | mlp_layers(keys) | sliding(keys, 4),
        "num_shared_experts": shared_experts(keys),
        "routed_scaling_factor": weights_scale(keys),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
    }


def _afmoe(keys: Keys) -> Settings:
    routes_by_sigmoid(keys, normalised=True)
    return {
        **decoder(keys, "afmoe") | experts(keys, "num_experts"),
        **expert_widths(keys) | sliding(keys, 4),
        "num_dense_layers": layers_with(keys, "ffn_down_exps.weight").count(False),
        "num_shared_experts": shared_experts(keys),
        "route_scale": weights_scale(keys),
        "mup_enabled": True,
    }


def _kolibri(keys: Keys) -> Settings:
    routes_by_sigmoid(keys)
    return {
        **decoder(keys, "kolibri1") | experts(keys, "num_local_experts") | sliding(keys),
        **expert_widths(keys, "shared_expert_intermediate_size"),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
    }


def _flint(keys: Keys) -> Settings:
    routes_by_sigmoid(keys)
    settings, sparse = sliding(keys), layers_with(keys, "ffn_down_exps.weight")
    flagged(
        keys, "attention.rope_pattern", [x != "full_attention" for x in settings["layer_types"]]
    )
    return settings | {
        **decoder(keys, "flint") | experts(keys, "num_experts"),
        **expert_widths(keys, "shared_expert_intermediate_size"),
        "mlp_only_layers": [layer for layer, is_sparse in enumerate(sparse) if not is_sparse],
        "norm_topk_prob": keys.get("expert_weights_norm", False),
    }


def _beam(keys: Keys) -> Settings:
    routes_by_sigmoid(keys)
    keys.expect("attention.temperature_scale", float(torch.tensor(0.1)))
    keys.expect("attention.temperature_length", 2048)
    keys.expect("rope.freq_base", local_rope(keys)["rope_theta"])
    unscaled(keys)
    return {
        **decoder(keys, "beam") | experts(keys, "num_experts") | groups(keys),
        **expert_widths(keys) | mlp_layers(keys) | sliding(keys),
        "routed_scaling_factor": weights_scale(keys),
        "norm_topk_prob": keys.get("expert_weights_norm", True),
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        "rope_parameters": {"sliding_attention": local_rope(keys), "full_attention": None},
    }


_GATE = {"self_attn.gate_proj": "attn_gate"}
_AFTER_BLOCKS = {"pre_mlp_layernorm": "ffn_norm", "post_mlp_layernorm": "post_ffw_norm"}
_AFTER_ATTENTION = {
    "post_self_attn_layernorm": "post_attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
ARCHITECTURES = {
    "glm4moe": Architecture(_glm),
    "dots1": Architecture(_dots),
    "ernie4_5-moe": Architecture(_ernie),
    "exaone-moe": Architecture(_exaone, rope_factors="inv_freq"),
    "afmoe": Architecture(_afmoe, _GATE | _AFTER_BLOCKS | {"router.gate": "ffn_gate_inp"}),
    "kolibri1": Architecture(_kolibri, _AFTER_BLOCKS | _AFTER_ATTENTION),
    "flint": Architecture(_flint),
    "beam": Architecture(_beam, _GATE | _AFTER_BLOCKS | {"self_attn.gate_bias": "attn_gate.bias"}),
}
