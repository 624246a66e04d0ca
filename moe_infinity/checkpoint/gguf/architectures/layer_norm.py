"""Families that have LayerNorm: Cohere's, DBRX and Phi-3.5-MoE."""

from typing import Any

import torch

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    SIGMOID,
    SOFTMAX,
    UNSTATED,
    decoder,
    experts,
    has,
    mlp_layers,
    routes_by_softmax,
    shared_experts,
    sliding,
    unscaled,
    width,
)
from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.gguf.rope import rope_of
from moe_infinity.checkpoint.matrices import CheckpointWeight, Joined


def _cohere(keys: Keys) -> Settings:
    keys.expect("expert_gating_func", SIGMOID, SOFTMAX, UNSTATED)
    settings, is_softmax = decoder(keys, "cohere2_moe"), keys.get("expert_gating_func") == SOFTMAX
    return settings | {
        **experts(keys, "num_experts") | mlp_layers(keys) | sliding(keys, 4, full_first=True),
        "intermediate_size": width(keys, "ffn_down_exps.weight"),
        "prefix_dense_intermediate_size": settings["intermediate_size"],
        "num_shared_experts": shared_experts(keys),
        "expert_selection_fn": "softmax" if is_softmax else "sigmoid",
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "logit_scale": keys["logit_scale"],
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "layer_norm_eps": keys.get("attention.layer_norm_epsilon", 1e-5),
        "rope_theta": settings["rope_parameters"]["rope_theta"],
    }


def _dbrx(keys: Keys) -> Settings:
    routes_by_softmax(keys)
    keys.expect("attention.layer_norm_rms_epsilon", 0)
    keys.expect("attention.layer_norm_epsilon", float(torch.tensor(1e-5)))
    attention = {
        "kv_n_heads": keys["attention.head_count_kv"],
        "clip_qkv": keys["attention.clamp_kqv"],
        "rope_theta": keys["rope.freq_base"],
    }
    feed_forward = {
        "hidden_size": keys["embedding_length"],
        "ffn_hidden_size": keys["feed_forward_length"],
        "moe_num_experts": keys["expert_count"],
        "moe_top_k": keys["expert_used_count"],
    }
    rope = {"rope_parameters": rope_of(keys)}
    return rope | {
        "model_type": "dbrx",
        "d_model": keys["embedding_length"],
        "attn_config": attention,
        "ffn_config": feed_forward,
    }


def _one_below_another(weight: CheckpointWeight, config: Any) -> CheckpointWeight:
    """Each of DBRX's projections is one tall matrix in transformers, of [experts * width, H]."""
    flip = weight.shape[1] != config.ffn_config.ffn_hidden_size
    return Joined.side_by_side(weight.matrix(at).flipped(flip) for at in range(weight.shape[0]))


def _phi(keys: Keys) -> Settings:
    """Its factors are tensors, so these are placeholders for `_with_factors`."""
    keys.expect("expert_used_count", 2)
    unscaled(keys)
    settings = decoder(keys, "phimoe") | experts(keys, "num_local_experts")
    if has(keys, "rope_factors_long"):
        settings["rope_parameters"] |= {
            "rope_type": "longrope",
            "original_max_position_embeddings": keys["rope.scaling.original_context_length"],
            **{f"{x}_factor": [1.0] * (settings["head_dim"] // 2) for x in ("short", "long")},
            **{f"{x}_mscale": keys["rope.scaling.attn_factor"] for x in ("short", "long")},
        }
    window = keys.get("attention.sliding_window") or None
    return settings | {"sliding_window": window, "lm_head_bias": "output.bias" in keys.tensors}


def _with_factors(file: Gguf, model: Any) -> None:
    for kind in ("short", "long"):
        if factors := file.tensors.get(f"rope_factors_{kind}.weight"):
            model.config.rope_parameters[f"{kind}_factor"] = factors.weight().read().tolist()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)


_DBRX_NAMES = {
    f"ffn.experts.mlp.{ours}": f"ffn_{its}_exps"
    for ours, its in (("w1", "gate"), ("v1", "up"), ("w2", "down"))
}
ARCHITECTURES = {
    "cohere2moe": Architecture(_cohere),
    "dbrx": Architecture(
        _dbrx,
        _DBRX_NAMES | {"wte": "token_embd", "norm_f": "output_norm"},
        {r"experts\.mlp\.\w+": _one_below_another},
    ),
    "phimoe": Architecture(_phi, adapt=_with_factors, spare=r"rope_factors_(short|long)\.weight"),
}
