"""NVIDIA's Nemotron-H, AI21's Jamba and Liquid's LFM2, in which most layers are recurrent."""

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    decoder,
    epsilon,
    expert_widths,
    experts,
    groups,
    head_dim,
    heads,
    layers_with,
    routes_by_sigmoid,
    routes_by_softmax,
    weights_scale,
    width,
)
from moe_infinity.checkpoint.gguf.changes import (
    QUERIES_AND_KEYS,
    negated_exponential,
    rotates_neighbours,
)
from moe_infinity.checkpoint.gguf.keys import Keys


def _nemotron(keys: Keys) -> Settings:
    routes_by_sigmoid(keys)
    parts = {"ssm_a": "linear_attention", "attn_output.weight": "full_attention"}
    parts |= {"ffn_down_exps.weight": "moe"}
    kinds = zip(*(layers_with(keys, tensor, kind) for tensor, kind in parts.items()), strict=True)
    count = keys["ssm.time_step_rank"]
    return {
        **experts(keys, "n_routed_experts") | groups(keys),
        **expert_widths(keys, "moe_shared_expert_intermediate_size"),
        "model_type": "nemotron_h",
        "layers_block_type": [next(filter(None, each), "mlp") for each in kinds],
        "layer_norm_epsilon": epsilon(keys),
        "head_dim": head_dim(keys, partly_rotated=True),
        "num_key_value_heads": keys.where_set("attention.head_count_kv", heads(keys)),
        "intermediate_size": width(keys, "ffn_down.weight") or 1,
        "moe_latent_size": keys.get("moe_latent_size") or None,
        "routed_scaling_factor": weights_scale(keys),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "mamba_num_heads": count,
        "mamba_head_dim": keys["ssm.inner_size"] // count,
        "n_groups": keys["ssm.group_count"],
        "ssm_state_size": keys["ssm.state_size"],
        "conv_kernel": keys["ssm.conv_kernel"],
    }


def _period(flags: list[bool], name: str) -> Settings:
    """If the layers have no such period, their tensors will not fit the model."""
    first, second, *_ = [*(at for at, flag in enumerate(flags) if flag), len(flags), len(flags)]
    return {f"{name}_layer_offset": first, f"{name}_layer_period": max(second - first, first + 1)}


def _jamba(keys: Keys) -> Settings:
    routes_by_softmax(keys, normalised=False)
    if keys["ssm.inner_size"] % keys["embedding_length"]:
        raise keys.refusal("ssm.inner_size", "it must be a multiple of the embedding_length")
    return {
        **experts(keys, "num_experts"),
        **_period(layers_with(keys, "attn_output.weight"), "attn"),
        **_period(layers_with(keys, "ffn_down_exps.weight"), "expert"),
        "model_type": "jamba",
        "intermediate_size": keys["feed_forward_length"],
        "num_key_value_heads": keys.where_set("attention.head_count_kv", heads(keys)),
        "mamba_d_state": keys["ssm.state_size"],
        "mamba_d_conv": keys["ssm.conv_kernel"],
        "mamba_expand": keys["ssm.inner_size"] // keys["embedding_length"],
        "mamba_dt_rank": keys["ssm.time_step_rank"],
        "use_mamba_kernels": False,
    }


def _lfm2(keys: Keys) -> Settings:
    routes_by_sigmoid(keys, normalised=True)
    return {
        **decoder(keys, "lfm2_moe") | experts(keys, "num_experts") | expert_widths(keys),
        "layer_types": layers_with(keys, "attn_output.weight", "full_attention", "conv"),
        "num_dense_layers": layers_with(keys, "ffn_down_exps.weight").count(False),
        "norm_eps": epsilon(keys),
        "conv_L_cache": keys["shortconv.l_cache"],
        "routed_scaling_factor": weights_scale(keys),
    }


_DECAY = {"A_log": negated_exponential}
ARCHITECTURES = {
    "nemotron_h_moe": Architecture(
        _nemotron,
        names={"norm_f": "output_norm", "embeddings": "token_embd", "norm": "attn_norm"},
        changes=_DECAY | {QUERIES_AND_KEYS: rotates_neighbours},
        harmless=dict.fromkeys(("rope.dimension_count", "rope.freq_base"), "it does not rotate"),
    ),
    "jamba": Architecture(_jamba, names={"final_layernorm": "output_norm"}, changes=_DECAY),
    "lfm2moe": Architecture(_lfm2, names={"embedding_norm": "token_embd_norm"}),
}
