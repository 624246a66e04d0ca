"""IBM's Granite."""

from dataclasses import replace

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    decoder,
    experts,
    has,
    head_dim,
    layers_with,
    routes_by_softmax,
    sliding,
    unscaled,
    width,
)
from moe_infinity.checkpoint.gguf.changes import (
    QUERIES_AND_KEYS,
    negated_exponential,
    rotates_neighbours,
)
from moe_infinity.checkpoint.gguf.keys import Keys


def _multipliers(keys: Keys) -> Settings:
    return {
        "attention_multiplier": keys.get("attention.scale") or head_dim(keys) ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys.get("logit_scale") or 1.0,
    }


def _experts(keys: Keys) -> Settings:
    routes_by_softmax(keys)
    shared = width(keys, "ffn_down_shexp.weight")
    return experts(keys, "num_local_experts") | {"shared_intermediate_size": shared}


def _granite(keys: Keys) -> Settings:
    keys.expect("rope.scaling.finetuned", True)  # Granite's switch for RoPE itself
    settings = decoder(keys, "granite") | _multipliers(keys)
    if not keys.get("expert_count"):
        return settings
    family = "granitemoeshared" if has(keys, "shexp") else "granitemoe"
    return settings | _experts(keys) | {"model_type": family}


def _sliding(keys: Keys) -> Settings:
    keys.expect("rope.scaling.finetuned", True)
    settings = decoder(keys, "granitemoe_swa") | _multipliers(keys)
    keys.expect("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    return settings | _experts(keys) | sliding(keys, 4, full_first=True)


def _hybrid(keys: Keys) -> Settings:
    unscaled(keys)
    inner, count = keys["ssm.inner_size"], keys["ssm.time_step_rank"]
    return {
        **decoder(keys, "granitemoehybrid") | _multipliers(keys) | _experts(keys),
        "layer_types": layers_with(keys, "ssm_a", "linear_attention", "full_attention"),
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else None,
        "mamba_n_heads": count,
        "mamba_d_head": inner // count,
        "mamba_expand": inner // keys["embedding_length"],
        "mamba_n_groups": keys["ssm.group_count"],
        "mamba_d_state": keys["ssm.state_size"],
        "mamba_d_conv": keys["ssm.conv_kernel"],
        "mamba_conv_bias": has(keys, "ssm_conv1d.bias"),
    }


_GRANITE = Architecture(
    _granite, changes={QUERIES_AND_KEYS: rotates_neighbours}, rope_factors="inv_freq"
)
ARCHITECTURES = {
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granite_swa": replace(_GRANITE, settings=_sliding, rope_factors=None),
    "granitehybrid": Architecture(
        _hybrid,
        changes={**_GRANITE.changes, "A_log": negated_exponential},
        harmless={"rope.freq_base": "Granite 4's layers do not rotate"},
    ),
}
