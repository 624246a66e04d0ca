"""From a GGUF file's metadata to transformers' configs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig

from moe_infinity.checkpoint.gguf import Gguf
from moe_infinity.errors import CheckpointError

Settings = dict[str, Any]

_SIGMOID = 2  # of `expert_gating_func`
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# A file names one or two end tokens. llama.cpp knows the others by their text, and so must we.
_END_TOKENS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"}
_END_TOKENS |= {"<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|observation|>"}


def layers_of(file: Gguf) -> int:
    """Without those that only draft tokens for speculative decoding."""
    layers = int(file["block_count"] - file.get("nextn_predict_layers", 0))
    if not 0 < layers <= len(file.tensors):
        raise CheckpointError(f"it cannot have {layers} layers")
    return layers


def _has(file: Gguf, part: str) -> bool:
    return any(part in name for name in file.tensors)


def _rope(file: Gguf) -> Settings:
    kind = file.get("rope.scaling.type", "none")
    rope = {"rope_type": "default", "rope_theta": file.get("rope.freq_base", 1e4)}
    if kind == "none":
        return rope
    if kind not in ("linear", "yarn"):
        raise CheckpointError(f"its rotary scaling, {kind}, is not supported")
    names = {
        "factor": "factor",
        "original_context_length": "original_max_position_embeddings",
        "yarn_attn_factor": "attention_factor",
        "yarn_beta_fast": "beta_fast",
        "yarn_beta_slow": "beta_slow",
        "yarn_truncate": "truncate",
    }
    given = {ours: file.get(f"rope.scaling.{key}") for key, ours in names.items()}
    return rope | {"rope_type": kind} | {key: x for key, x in given.items() if x is not None}


def _common(file: Gguf) -> Settings:
    heads, hidden = file["attention.head_count"], file["embedding_length"]
    return {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": layers_of(file),
        "hidden_size": hidden,
        "intermediate_size": file.get("feed_forward_length", hidden),
        "num_attention_heads": heads,
        "num_key_value_heads": file.get("attention.head_count_kv", heads),
        "head_dim": file.get("attention.key_length", hidden // heads),
        "max_position_embeddings": file["context_length"],
        "rms_norm_eps": file["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(file),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": _has(file, "attn_q.bias") or _has(file, "attn_output.bias"),
        "dtype": torch.bfloat16 if _has_narrow_weights(file) else torch.float32,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _has_narrow_weights(file: Gguf) -> bool:
    return any(x.span.size < 4 * math.prod(x.shape) for x in file.tensors.values())


def _experts(file: Gguf, count_as: str) -> Settings:
    return {count_as: file["expert_count"], "num_experts_per_tok": file["expert_used_count"]}


def _llama_rope(file: Gguf) -> Settings:
    """Llama 3's scaling is stored as its result, which the usual constants must explain."""
    if (factors := file.tensors.get("rope_freqs.weight")) is None or not factors.span.path.exists():
        return {}
    stored, rope = factors.weight().read(), _rope(file)
    turns = 8192 / math.tau / rope["rope_theta"] ** (torch.arange(len(stored)) / len(stored))
    kept, factor = ((turns - 1) / 3).clamp(0, 1), float(stored.max())
    if not torch.allclose(stored, 1 / ((1 - kept) / factor + kept), rtol=1e-3):
        raise CheckpointError("its rope_freqs are not Llama 3's")
    limits = {
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    return {"rope_parameters": rope | limits | {"rope_type": "llama3", "factor": factor}}


def _llama(file: Gguf) -> Settings:
    if file.get("expert_count"):
        return {"model_type": "mixtral", **_experts(file, "num_local_experts")}
    return {"model_type": "llama", **_llama_rope(file)}


def _granite(file: Gguf) -> Settings:
    scales = {
        "attention_multiplier": file.get("attention.scale", 1.0),
        "embedding_multiplier": file.get("embedding_scale", 1.0),
        "residual_multiplier": file.get("residual_scale", 1.0),
        "logits_scaling": file.get("logit_scale", 1.0),
    }
    if not file.get("expert_count"):
        return {"model_type": "granite", **scales}
    shared = file.get("expert_shared_feed_forward_length")
    family = {"model_type": "granitemoeshared", "shared_intermediate_size": shared}
    return (
        (family if shared else {"model_type": "granitemoe"})
        | scales
        | _experts(file, "num_local_experts")
    )


def _qwen_moe(file: Gguf, family: str) -> Settings:
    shared = file.get("expert_shared_feed_forward_length")
    return {
        "model_type": family,
        **_experts(file, "num_experts"),
        "moe_intermediate_size": file["expert_feed_forward_length"],
        "norm_topk_prob": family != "qwen2_moe",
        **({"shared_expert_intermediate_size": shared} if shared else {}),
    }


def _partly_rotated(file: Gguf) -> Settings:
    share = file["rope.dimension_count"] / _common(file)["head_dim"]
    return {"rope_parameters": _rope(file) | {"partial_rotary_factor": share}}


def _qwen_hybrid(file: Gguf, family: str) -> Settings:
    recurrent = (f"blk.{layer}.ssm_a" in file.tensors for layer in range(layers_of(file)))
    return {
        **(_qwen_moe(file, family) if file.get("expert_count") else {"model_type": family}),
        **_partly_rotated(file),
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": file["ssm.conv_kernel"],
        "linear_key_head_dim": file["ssm.state_size"],
        "linear_num_key_heads": file["ssm.group_count"],
        "linear_num_value_heads": file["ssm.time_step_rank"],
        "linear_value_head_dim": file["ssm.inner_size"] // file["ssm.time_step_rank"],
    }


def _gpt_oss(file: Gguf) -> Settings:
    return {
        "model_type": "gpt_oss",
        **_experts(file, "num_local_experts"),
        "sliding_window": file["attention.sliding_window"],
        "rope_parameters": {"truncate": False} | _rope(file),
    }


def _grouped_experts(file: Gguf) -> Settings:
    return {
        **_experts(file, "n_routed_experts"),
        "moe_intermediate_size": file["expert_feed_forward_length"],
        "n_shared_experts": file["expert_shared_count"],
        "first_k_dense_replace": file.get("leading_dense_block_count", 0),
        "n_group": file.get("expert_group_count") or 1,
        "topk_group": file.get("expert_group_used_count") or 1,
        "routed_scaling_factor": file.get("expert_weights_scale", 1.0),
        "norm_topk_prob": file.get("expert_weights_norm", False),
    }


def _deepseek(file: Gguf) -> Settings:
    rope, rotary = _rope(file), file["rope.dimension_count"]
    if multiplier := file.get("rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
    settings, is_v3 = _grouped_experts(file), _has(file, "exp_probs_b")
    if is_v3 and settings["n_routed_experts"] == 256 and not file.get("expert_group_count"):
        settings |= {
            "n_group": 8,
            "topk_group": 4,
        }  # DeepSeek-V3's, which its first files leave out
    if file.get("expert_gating_func", _SIGMOID * is_v3) == _SIGMOID and not is_v3:
        raise CheckpointError("it routes by sigmoid, and has no correction bias")
    grouped = settings["topk_group"] < settings["n_group"]
    return settings | {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        **({} if is_v3 else {"topk_method": "group_limited_greedy" if grouped else "greedy"}),
        "num_key_value_heads": file["attention.head_count"],
        "q_lora_rank": file.get("attention.q_lora_rank") or None,
        "kv_lora_rank": file["attention.kv_lora_rank"],
        "head_dim": rotary,
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": file.get("attention.key_length_mla", file["attention.key_length"])
        - rotary,
        "v_head_dim": file.get("attention.value_length_mla", file["attention.value_length"]),
        "rope_parameters": rope,
    }


def _glm(file: Gguf) -> Settings:
    own = {"model_type": "glm4_moe", "use_qk_norm": _has(file, "attn_q_norm")}
    return own | _grouped_experts(file) | _partly_rotated(file)


def _gemma4(file: Gguf) -> Settings:
    sliding, kv_heads = file["attention.sliding_window_pattern"], file["attention.head_count_kv"]
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * len(sliding)
    widths, first_full = file["feed_forward_length"], sliding.index(False)
    factors, rotated = file.tensors["rope_freqs.weight"], 0.25
    if factors.span.path.exists():  # those of the features that do not turn are huge
        rotated = float((factors.weight().read() < 1e10).float().mean())
    return {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
        "sliding_window": file["attention.sliding_window"],
        "head_dim": file["attention.key_length_swa"],
        "global_head_dim": file["attention.key_length"],
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0] if isinstance(widths, list) else widths,
        "use_double_wide_mlp": isinstance(widths, list) and widths[0] != widths[-1],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": file.tensors.get(
            "per_layer_token_embd.weight", file.tensors["token_embd.weight"]
        ).shape[0],
        "final_logit_softcapping": file.get("final_logit_softcapping"),
        "enable_moe_block": bool(file.get("expert_count")),
        "num_experts": file.get("expert_count"),
        "top_k_experts": file.get("expert_used_count"),
        "moe_intermediate_size": file.get("expert_feed_forward_length"),
        "rope_parameters": {
            "sliding_attention": _rope(file) | {"rope_theta": file.get("rope.freq_base_swa", 1e4)},
            "full_attention": _rope(file)
            | {"rope_type": "proportional", "partial_rotary_factor": rotated},
        },
    }


ARCHITECTURES: dict[str, Callable[[Gguf], Settings]] = {
    "llama": _llama,
    "granite": _granite,
    "granitemoe": _granite,
    "qwen2": lambda _: {"model_type": "qwen2"},
    "qwen3": lambda _: {"model_type": "qwen3"},
    "qwen2moe": lambda file: _qwen_moe(file, "qwen2_moe"),
    "qwen3moe": lambda file: _qwen_moe(file, "qwen3_moe"),
    "qwen3next": lambda file: _qwen_hybrid(file, "qwen3_next"),
    "qwen35": lambda file: _qwen_hybrid(file, "qwen3_5_text"),
    "qwen35moe": lambda file: _qwen_hybrid(file, "qwen3_5_moe_text"),
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek,
    "glm4moe": _glm,
    "gemma4": _gemma4,
}


def config_of(file: Gguf) -> Any:
    if file.architecture not in ARCHITECTURES:
        raise CheckpointError(
            f"the GGUF architecture {file.architecture!r} is not supported; use the model's "
            f"safetensors release. These are: {', '.join(ARCHITECTURES)}"
        )
    return AutoConfig.for_model(**_common(file) | ARCHITECTURES[file.architecture](file))


def generation_config_of(file: Gguf) -> GenerationConfig:
    def token(name: str) -> Any:
        return file.metadata.get(f"tokenizer.ggml.{name}_token_id")

    texts = enumerate(file.metadata.get("tokenizer.ggml.tokens", ()))
    ends = [*map(token, ("eos", "eot", "eom")), *(at for at, text in texts if text in _END_TOKENS)]
    stated = {ours: file.metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
    sampling = {key: round(value, 6) for key, value in stated.items() if value}
    return GenerationConfig(
        bos_token_id=token("bos"),
        pad_token_id=token("padding"),
        eos_token_id=[each for each in dict.fromkeys(ends) if each is not None] or None,
        repetition_penalty=file.metadata.get("general.sampling.penalty_repeat"),
        **(sampling | {"do_sample": True} if sampling else {}),
    )
