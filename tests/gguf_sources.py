"""A tiny model for each of GGUF's architectures, for llama.cpp's converter to write.

Each optional key has a value that matters. What GGUF leaves unsaid is as the real models have it.
"""

import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tiny import save_byte_tokenizer, save_tiny

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
DELTA = {"linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
LATENT = {"qk_nope_head_dim": 32, "v_head_dim": 32}
HALF = {"rope_type": "default", "rope_theta": 3e4, "partial_rotary_factor": 0.5}
WHOLE = HALF | {"rope_theta": 700.0, "partial_rotary_factor": 1.0}
SCALED_YARN = YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0}
ALTERNATING = {"layer_types": ["full_attention", "sliding_attention"] * 2}
FIRST_FULL = {"layer_types": ["full_attention", *["sliding_attention"] * 3]}
FIRST_DENSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
ONE_GROUP = {"n_group": 1}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3, "max_position_embeddings": 16384, "attention_bias": True},
    "mixtral": {"sliding_window": None, "num_key_value_heads": 2},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"rope_parameters": YARN},
    "qwen2_moe": {"use_sliding_window": False},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": DELTA,
    "qwen3_5_moe_text": DELTA,
    "gpt_oss": {},
    "deepseek_v2": {
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
        "rope_parameters": SCALED_YARN,
    },
    "deepseek_v3": LATENT,
    "glm4_moe": {"use_qk_norm": True, "head_dim": 64, "attention_bias": True},
    "glm4_moe_lite": LATENT,
    "glm4v_moe": {"hidden_size": 128, "rope_parameters": HALF | {"mrope_section": [4, 6, 6]}},
    "solar_open": {"head_dim": 64, "rope_parameters": WHOLE},
    "granitemoe": GRANITE,
    "granite": {"attention_multiplier": 0.1, "residual_multiplier": 0.5},
    "qwen3_5_text": DELTA,
    "granitemoeshared": {"attention_multiplier": 0.1},
    "gemma4_text": {
        "num_kv_shared_layers": 0,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "vocab_size": 262,
    },
    "qwen4_exp_text": DELTA
    | {"output_gate_type": "sigmoid", "seed": 7, "rope_parameters": HALF, "ple_embed_dim": 512},
    "qwen3_vl_moe": {"moe_intermediate_size": 96},
    "deepseek_v32": LATENT | {"rope_parameters": SCALED_YARN},
    "deepseek_v4": {
        "compress_ratios": [0, 4, 128, 4],
        "index_topk": 5,
        "num_hash_layers": 2,
        "swiglu_limit": 1.5,
        "o_lora_rank": 32,
        "hc_sinkhorn_iters": 2,
        "hc_eps": 1e-3,
        "rope_parameters": YARN,
    },
    "glm_moe_dsa": LATENT | {"indexer_types": ["full", "shared"] * 2},
    "glm5_next": LATENT
    | {
        "swiglu_limit": 1.5,
        "hc_sinkhorn_iters": 2,
        "hc_eps": 1e-3,
        "linear_lower_bound": -2.0,
        "linear_head_dim": 32,
    },
    "kimi_linear": LATENT | {"q_lora_rank": None, "num_expert_group": 1},
    "bailing_hybrid": LATENT | {"layer_group_size": 2, "expert_swiglu_limit_list": [0, 0, 1.5, 1]},
    "mistral4": {
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
        "head_dim": 38,
        "rope_parameters": YARN
        | {
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
            "original_max_position_embeddings": 16,
        },
    }
    | ONE_GROUP,
    "minimax": {
        "mlp_alpha_factor": 1.5,
        "full_attn_alpha_factor": 1.5,
        "linear_attn_alpha_factor": 1.5,
        "head_dim": 64,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    },
    "minimax_m2": {"rope_parameters": HALF},
    "minimax_m3_vl": FIRST_DENSE | {"rope_parameters": HALF},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
        "moe_latent_size": 64,
        "routed_scaling_factor": 2.0,
        "mamba_num_heads": 4,
    },
    "granitemoehybrid": GRANITE | {"mamba_n_heads": 4, "logits_scaling": 2.0},
    "granitemoe_swa": GRANITE | {"shared_intermediate_size": 64},
    "llama4_text": {
        "rope_parameters": LLAMA_3,
        "max_position_embeddings": 16384,
        "attention_chunk_size": 8192,
        "floor_scale": 8192,
        "interleave_moe_layer_step": 2,
    },
    "mimo_v2_flash": {"v_head_dim": 32} | ONE_GROUP,
    "afmoe": {"mup_enabled": True, "route_scale": 2.0},
    "laguna": FIRST_FULL
    | {"num_attention_heads_per_layer": [2, 4, 4, 4], "moe_routed_scaling_factor": 2.0},
    "flint": {},
    "beam": FIRST_DENSE | {"final_logit_softcapping": 3.0},
    "cohere2_moe": FIRST_FULL
    | FIRST_DENSE
    | {
        "num_shared_experts": 1,
        "expert_selection_fn": "sigmoid",
        "prefix_dense_intermediate_size": 64,
    },
    "dbrx": {"attn_config": {"kv_n_heads": 1, "clip_qkv": 1.5, "rope_theta": 1e4}},
    "dots1": {"routed_scaling_factor": 2.0, "norm_topk_prob": True},
    "dots3_note_text": {"swa_head_dim": 38, "swa_qk_nope_head_dim": 32} | LATENT | ONE_GROUP,
    "ernie4_5_moe": {},
    "exaone_moe": {},
    "hunyuan_v1_moe": {},
    "hy_v3": {},
    "hy_v4": LATENT | {"swiglu_limit": 1.5, "hc_magnitude": 3.0, "hc_eps": 1e-3},
    "jamba": {},
    "kolibri1": ALTERNATING,
    "lfm2_moe": {},
    "mellum": ALTERNATING,
    "olmoe": {},
    "phimoe": {
        "sliding_window": None,
        "attention_bias": True,
        "lm_head_bias": True,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "original_max_position_embeddings": 16,
            "short_factor": [1.5] * 32,
            "long_factor": [4.0] * 32,
            "short_mscale": 1.5,
            "long_mscale": 1.5,
        },
    },
    "step3p7": {
        "rope_parameters": {
            "full_attention": LLAMA_3 | {"partial_rotary_factor": 0.5},
            "sliding_attention": WHOLE,
        },
        "max_position_embeddings": 16384,
        "swiglu_limits": [0, 0, 1.5, 1],
        "swiglu_limits_shared": [0, 1, 0, 1.5],
        "moe_router_scaling_factor": 2.0,
    },
    "zaya": {"vocab_size": 259},
    "muse_spark": {"qk_scale_factor": 2.0, "final_logit_softcapping": 3.0},
    "mistral_large4": LATENT
    | {"kv_source_layers": [0, 0, 2, 3], "indexer_types": ["full", "shared", "full", "full"]},
    "inkling2_text": {
        "unpadded_vocab_size": 259,
        "layer_types": ["hybrid_sliding", "hybrid"] * 2,
        "sliding_window_size": 7,
        "n_layers_per_attn_res_block": 2,
        "log_scaling_n_floor": 8,
        "rel_extent": 16,
        "qk_l2_clip_threshold": 4.0,
        "rel_l2_clip_threshold": 2.0,
        "final_logit_softcapping": 3.0,
    },
}
FAMILIES["inkling2_loop_text"] = FAMILIES["inkling2_text"] | {
    "num_hidden_layers": 6,
    "layer_types": ["hybrid_sliding", "hybrid"] * 3,
    "loop_layer_index_start": 2,
    "loop_layer_index_end": 4,
    "loop_num_passes": 2,
}
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save_source(root, family):
    """In a folder of the family's name. Returns the folder to convert."""
    folder = save_tiny(root / family, family, wide=True, **{"vocab_size": 272} | FAMILIES[family])
    save_byte_tokenizer(folder, byte_fallback=family in ("gemma4_text", "zaya"))
    if family.startswith("glm4"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(["[gMASK]", "<|endoftext|>", "<|user|>", "<|observation|>"])
        tokenizer.save_pretrained(folder)
    if (
        family == "qwen3_vl_moe"
    ):  # as Qwen publishes its experts; transformers reads them either way
        tensors = load_file(path := folder / "model.safetensors")
        flipped = {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}
        save_file(tensors | flipped, path, {"format": "pt"})
    if family == "mistral_large4":
        (folder / "consolidated.safetensors").symlink_to("model.safetensors")
    return _with_mxfp4_experts(folder) if family == "deepseek_v4" else folder


def _with_mxfp4_experts(folder):
    """DeepSeek-V4's converter takes no others. The source gets the same values."""
    plain, packed = load_file(folder / "model.safetensors"), {}
    for name in [name for name in plain if ".experts." in name]:
        codes = torch.randint(16, plain[name].shape)
        plain[name] = _FP4[codes] / 32
        packed[name] = (codes[:, ::2] | codes[:, 1::2] << 4).byte().view(torch.int8)
        packed[name.replace(".weight", ".scale")] = torch.full_like(codes[:, ::32], 122).byte()
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    copy = shutil.copytree(folder, folder.with_name("packed"), dirs_exist_ok=True)
    save_file(plain | packed, copy / "model.safetensors")
    return copy
