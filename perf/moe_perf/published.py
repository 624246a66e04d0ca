"""How a publisher's checkpoint differs from one that transformers saves, for the converter."""

import re
from collections.abc import Callable
from typing import Any

Settings = dict[str, Any]


def _flags(kinds: list[str], kind: str) -> list[int]:
    return [int(each == kind) for each in kinds]


def _dense(c: Any) -> int:
    return int(c.mlp_layer_types.count("dense"))


def _kimi(c: Any) -> Settings:
    linear = {
        "full_attn_layers": [
            at for at, x in enumerate(c.layer_types, 1) if x != "linear_attention"
        ],
        "short_conv_kernel_size": c.linear_conv_kernel_dim,
        "head_dim": c.linear_head_dim,
        "num_heads": c.linear_num_heads,
        "gate_lower_bound": getattr(c, "linear_lower_bound", None),
    }
    return {"linear_attn_config": linear, "first_k_dense_replace": _dense(c)}


def _deepseek_v4(c: Any) -> Settings:
    rope = c.rope_parameters
    return {
        "compress_ratios": [c.compress_rates.get(kind, 0) for kind in c.layer_types],
        "num_hash_layers": c.mlp_layer_types.count("hash_moe"),
        "rope_parameters": rope["compress"] | {"rope_theta": rope["main"]["rope_theta"]},
    }


def _minimax_m3(c: Any) -> Settings:
    sparse = {
        "sparse_num_index_heads": c.index_n_heads,
        "sparse_index_dim": c.index_head_dim,
        "sparse_topk_blocks": c.index_topk_blocks,
        "sparse_block_size": c.index_block_size,
        "sparse_local_block": c.index_local_blocks,
        "sparse_attention_freq": _flags(c.layer_types, "indexed_attention"),
    }
    moe = {"n_shared_experts": 1, "moe_layer_freq": _flags(c.mlp_layer_types, "sparse")}
    return moe | {"sparse_attention_config": sparse, "scoring_func": "sigmoid", **_rotary(c)}


def _rotary(c: Any) -> Settings:
    size = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    return {"rotary_dim": int(size * c.rope_parameters.get("partial_rotary_factor", 1))}


def _minimax(c: Any) -> Settings:
    kinds = "full_attention", "linear_attention", "mlp"
    alphas = {f"layernorm_{kind}_alpha": c.mlp_alpha_factor for kind in kinds}
    betas = {f"layernorm_{kind}_beta": 1.0 for kind in kinds}
    return alphas | betas | _rotary(c) | {"architectures": ["MiniMaxM1ForCausalLM"]}


def _mimo(c: Any) -> Settings:
    full, sliding = (c.rope_parameters[f"{kind}_attention"] for kind in ("full", "sliding"))
    return {
        "hybrid_layer_pattern": _flags(c.layer_types, "sliding_attention"),
        "swa_num_key_value_heads": 2 * c.num_key_value_heads,
        "swa_head_dim": c.head_dim,
        "swa_v_head_dim": c.v_head_dim,
        "swa_num_attention_heads": c.num_attention_heads,
        "swa_rope_theta": sliding["rope_theta"],
        "rope_parameters": full,
        "layernorm_epsilon": c.rms_norm_eps,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    }


def _step(c: Any) -> Settings:
    ropes = [c.rope_parameters[kind] for kind in c.layer_types]
    return {
        "rope_theta": [rope["rope_theta"] for rope in ropes],
        "rope_parameters": ropes[0],
        "partial_rotary_factors": [rope.get("partial_rotary_factor", 1.0) for rope in ropes],
        "num_attention_groups": c.num_key_value_heads,
        "attention_other_setting": {"num_attention_heads": c.num_sliding_attention_heads},
        "moe_num_experts": c.n_routed_experts,
        "moe_top_k": c.num_experts_per_tok,
        "moe_layers_enum": ",".join(map(str, range(_dense(c), c.num_hidden_layers))),
        "norm_expert_weight": True,
    }


def _dots3(c: Any) -> Settings:
    sliding = c.per_layer_config[c.layer_types.index("sliding_attention")]
    names = (
        "num_attention_heads kv_lora_rank q_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim"
    )
    return {f"swa_{name}": getattr(sliding, name) for name in names.split()} | {
        "swa_head_dim": sliding.qk_nope_head_dim + sliding.qk_rope_head_dim,
        "sliding_window_size": c.sliding_window,
        "first_k_dense_replace": _dense(c),
        "scoring_func": "sigmoid",
        "apply_mla_qkv_lora_rescale": True,
        "rope_parameters": c.rope_parameters["indexed_attention"],
        "swa_rope_theta": c.rope_parameters["sliding_attention"]["rope_theta"],
    }


def _bailing(c: Any) -> Settings:
    return {
        "architectures": ["BailingMoeV3ForCausalLM"],
        "no_kda_lora": True,
        "gated_attention_proj_granularity_type": "head_wise",
        "head_dim": c.linear_head_dim,
        "moe_shared_expert_intermediate_size": c.moe_intermediate_size,
        "norm_topk_prob": c.moe_renormalize,
        "n_group": c.num_expert_group,
        "score_function": "sigmoid",
        "max_position_embeddings": c.model_max_length,
    }


def _mistral_large(c: Any) -> Settings:
    """What Mistral's params.json has."""
    rope, sharing = c.rope_parameters, ",".join(c.indexer_types)
    indexer = {"n_heads": c.index_n_heads, "head_dim": c.index_head_dim, "topk": c.index_topk}
    return {
        "moe": {},
        "nope": ",".join("rope" if each else "nope" for each in c.no_rope_layers),
        "dsa": indexer | {"sharing": sharing, "match_nope": True, "ssmax_scaling": True},
        "kv_sharing": {"source_layers_str": ",".join(map(str, c.kv_source_layers))},
        "yarn": rope
        | {"apply_scale": False, "beta": rope["beta_fast"], "alpha": rope["beta_slow"]},
        "rope_parameters": {"rope_theta": rope["rope_theta"]},
        "softmax_tanh_gating": c.final_logit_softcapping,
    }


def _renamed(kinds: list[str], **names: str) -> list[str]:
    return [names.get(kind, kind) for kind in kinds]


# By the text model's type.
_PUBLISHED: dict[str, Callable[[Any], Settings]] = {
    "afmoe": lambda _: {"route_norm": True, "score_func": "sigmoid"},
    "bailing_hybrid": _bailing,
    "deepseek_v4": _deepseek_v4,
    "dots3_note_text": _dots3,
    "flint": lambda c: {
        "no_rope_layer_indices": [
            at for at, x in enumerate(c.layer_types) if x == "full_attention"
        ],
        "router_expert_bias": True,
    },
    "glm5_next_text": lambda c: _kimi(c) | {"mla_use_nope": True, "scoring_func": "sigmoid"},
    "granitemoehybrid": lambda c: {
        "layer_types": _renamed(c.layer_types, full_attention="attention", linear_attention="mamba")
    },
    "hunyuan_v1_moe": lambda c: {
        "moe_intermediate_size": [c.intermediate_size],
        "moe_topk": [c.moe_topk],
        "num_shared_expert": [1],
    },
    "inkling2_loop_text": lambda c: {
        "loop_config": {
            "core_start": c.loop_layer_index_start,
            "core_end": c.loop_layer_index_end,
            "num_passes": c.loop_num_passes,
            "gate_rank": c.loop_gate_rank,
            "is_varloop": False,
        }
    },
    "kimi_linear": lambda c: _kimi(c) | {"moe_router_activation_func": "sigmoid"},
    "mimo_v2_flash": _mimo,
    "minimax": _minimax,
    "minimax_m2": lambda c: _rotary(c) | {"scoring_func": "sigmoid"},
    "minimax_m3_vl_text": _minimax_m3,
    "mistral4": lambda _: {"architectures": ["Mistral3ForConditionalGeneration"]},
    "mistral_large4_text": _mistral_large,
    "phimoe": lambda _: {"architectures": ["PhiMoEForCausalLM"]},
    "qwen4_exp_text": lambda c: {
        "layer_types": _renamed(c.layer_types, indexed_attention="full_attention")
    },
    "step3p5": _step,
}


# transformers does not save every tensor under the name that it reads it by. One with no name goes.
_NAMES = {
    "deepseek_v4": {
        r"^model\.": "",
        "embed_tokens": "embed",
        r"attn\.norm": "attn.kv_norm",
        r"hc_head\.hc_": "hc_head_",
    },
    "hy_v4": {
        r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre",
        r"hc_pre\.hc_head": "hc_head",
        r"(mlp|experts)\.linear_gate": r"\1.gate_proj",
    },
    "kimi_linear": {r"block_sparse_moe\.(\w+_proj)": r"mlp.\1"},
    "minimax": {r".*(_decay|slope_rate)$": ""},
}


def published_name(family: str, name: str) -> str:
    for pattern, replacement in _NAMES.get(family, {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def published_settings(config: Any) -> Settings:
    text = config.get_text_config()
    return _PUBLISHED[text.model_type](text) if text.model_type in _PUBLISHED else {}
