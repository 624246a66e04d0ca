"""Google's Gemma 4."""

from typing import Any

import torch
from torch import Tensor

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    head_dim,
    layer_count,
    routes_by_softmax,
    sliding,
)
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.gguf.rope import ROPE_FACTORS, rope_of
from moe_infinity.errors import CheckpointError


def _gemma4(keys: Keys) -> Settings:
    routes_by_softmax(keys)
    if ROPE_FACTORS not in keys.tensors:
        raise CheckpointError(f"it lacks the tensor {ROPE_FACTORS}")
    keys.expect("rope.scaling.type", "none", "linear")
    settings, layers = sliding(keys), layer_count(keys)
    kinds = settings["layer_types"]
    if kinds[0] != "sliding_attention" or kinds[-1] != "full_attention":
        raise keys.refusal("attention.sliding_window_pattern", "it must begin true and end false")
    kv_heads, first_full = keys.per_layer("attention.head_count_kv", layers), kinds.index(kinds[-1])
    widths = keys.per_layer("feed_forward_length", layers)
    table = keys.tensors.get("per_layer_token_embd.weight", keys.tensors["token_embd.weight"])
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 1e4)}
    return settings | {
        "model_type": "gemma4_text",
        "head_dim": head_dim(keys, "_swa"),
        "global_head_dim": head_dim(keys),
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in keys.tensors,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[0] != widths[-1],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0],
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        "scales_in_experts": any(
            x.scales for name, x in keys.tensors.items() if "down_exps" in name
        ),
        "enable_moe_block": bool(keys.get("expert_count")),
        "num_experts": keys.get("expert_count"),
        "top_k_experts": keys.get("expert_used_count"),
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
        "rope_parameters": {
            "sliding_attention": local,
            # Its rope_freqs say which features turn.
            "full_attention": rope_of(keys)
            | {"rope_type": "proportional", "partial_rotary_factor": 1.0},
        },
    }


def _folded(module: Any, _: str, config: Any) -> Tensor | None:
    """The converter multiplies NVFP4 experts' own scales by the router's."""
    return torch.ones(config.num_experts) if config.scales_in_experts else None


_NAMES = {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
ARCHITECTURES = {
    "gemma4": Architecture(
        _gemma4,
        _NAMES,
        implied={"per_expert_scale": _folded},
        rope_factors="full_attention_inv_freq",
    )
}
