"""Kimi Linear, and the GLM and Ling models that have its delta attention."""

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    expert_widths,
    for_each_layer,
    grouped_experts,
    groups,
    heads,
    layers_with,
    mlp_layers,
    routes_by_sigmoid,
    shared_experts,
    swiglu_limit,
    swiglu_limits,
    weights_scale,
)
from moe_infinity.checkpoint.gguf.architectures.latent import (
    INDEXER_NAMES,
    STREAM_NAMES,
    hyper_connections,
    indexer,
    latent_attention,
    with_its_own_epsilon,
)
from moe_infinity.checkpoint.gguf.changes import (
    negated_exponential,
    of_values,
)
from moe_infinity.checkpoint.gguf.keys import Keys


def _hybrid(keys: Keys, family: str, full: str, rotates: bool = False) -> Settings:
    return {
        **latent_attention(keys, family, rotates) | mlp_layers(keys),
        "layer_types": layers_with(keys, "ssm_a", "linear_attention", full),
        "linear_num_heads": heads(keys),
        "linear_head_dim": keys["kda.head_dim"],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
    }


def _experts(keys: Keys) -> Settings:
    routes_by_sigmoid(keys)
    return {
        **expert_widths(keys) | groups(keys, "num_expert_group"),
        "num_experts": keys["expert_count"],
        "num_experts_per_token": keys["expert_used_count"],
        "num_shared_experts": shared_experts(keys),
        "routed_scaling_factor": weights_scale(keys),
        "moe_renormalize": keys.get("expert_weights_norm", True),
    }


def _kimi(keys: Keys) -> Settings:
    return _hybrid(keys, "kimi_linear", "full_attention") | _experts(keys)


def _ling(keys: Keys) -> Settings:
    keys.expect("kda.safe_gate", True)
    return {
        **_hybrid(keys, "bailing_hybrid", "full_attention", rotates=True) | _experts(keys),
        "short_conv_kernel_size": keys["ssm.conv_kernel"],
        "head_dim": keys["kda.head_dim"],
        "kda_lower_bound": keys["kda.gate_lower_bound"],
        "expert_swiglu_limit_list": swiglu_limits(keys, "swiglu_clamp_exp"),
        "share_expert_swiglu_limit_list": swiglu_limits(keys, "swiglu_clamp_shexp"),
    }


def _glm(keys: Keys) -> Settings:
    routes_by_sigmoid(keys)
    settings = _hybrid(keys, "glm5_next_text", "indexed_attention")
    key, sparse = "attention.indexer.types", layers_with(keys, "attn_kv_a_mqa.weight")
    own = layers_with(keys, "indexer.attn_k.weight")
    stated = for_each_layer(keys, key) if keys.file.get(key) else own
    if any(is_sparse and a != b for is_sparse, a, b in zip(sparse, own, stated, strict=True)):
        raise keys.refusal(key, "its tensors say otherwise")
    return settings | {
        **grouped_experts(keys) | swiglu_limit(keys) | indexer(keys) | hyper_connections(keys),
        "indexer_types": ["full" if each else "shared" for each in stated],
        "index_kpool": keys["attention.indexer.kpool"],
        "index_kpool_always_select_tail": keys.get("attention.indexer.kpool_select_tail", True),
        "linear_lower_bound": keys.get("kda.gate_lower_bound"),
    }


_NAMES = {
    "self_attn.conv1d": "ssm_conv1d_q+ssm_conv1d_k+ssm_conv1d_v",
    "self_attn.forget_gate.A_log": "ssm_a",
    "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
    "self_attn.forget_gate.f_a_proj": "ssm_f_a",
    "self_attn.forget_gate.f_b_proj": "ssm_f_b",
}
_GLM_NAMES = {
    **_NAMES | INDEXER_NAMES | STREAM_NAMES,
    "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape",
    "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate",
}
_DECAY = {"A_log": negated_exponential}
_UNUSED = {"attention.value_length": "the converter fills it with another size"}
ARCHITECTURES = {
    "kimi-linear": Architecture(
        _kimi,
        _NAMES,
        _DECAY,
        adapt=with_its_own_epsilon,
        harmless=_UNUSED | {"rope.freq_base": "it does not rotate"},
    ),
    "bailingmoe3": Architecture(
        _ling,
        _NAMES
        | {"self_attn.forget_gate.f_proj": "ssm_f_a", "self_attn.g_proj": "attn_gate|ssm_g_a"},
        {"A_log": of_values(lambda x, _: x.log())},
        harmless=_UNUSED,
    ),
    "glm5-next": Architecture(_glm, _GLM_NAMES, _DECAY, wrapper="glm5_next"),
}
