"""From a GGUF file's metadata to transformers' config. Read a key only to apply it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig

from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.gguf.rope import rope_of
from moe_infinity.errors import CheckpointError

Settings = dict[str, Any]

_UNSTATED, _SOFTMAX, _SIGMOID, _SOFTMAX_OF_CHOSEN = range(4)  # of `expert_gating_func`


def _layers(keys: Keys) -> int:
    """Without those that only draft tokens for speculative decoding."""
    layers = int(keys["block_count"] - keys.get("nextn_predict_layers", 0))
    if not 0 < layers <= len(keys.tensors):
        raise keys.refusal("block_count", f"it cannot have {layers} layers")
    return layers


def _has(keys: Keys, part: str) -> bool:
    return any(part in name for name in keys.tensors)


def _common(keys: Keys) -> Settings:
    keys.expect("attention.causal", True)
    keys.expect("attention.rope_pattern", True)
    keys.expect("embedding_length_out", keys["embedding_length"], 0)
    is_narrow = any(x.span.size < 4 * math.prod(x.shape) for x in keys.tensors.values())
    return {
        "vocab_size": keys.tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": _layers(keys),
        "hidden_size": keys["embedding_length"],
        "num_attention_heads": keys["attention.head_count"],
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        "attention_bias": _has(keys, "attn_q.bias") or _has(keys, "attn_output.bias"),
        "dtype": torch.bfloat16 if is_narrow else torch.float32,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _head_dim(keys: Keys, suffix: str = "", partly_rotated: bool = False) -> int:
    usual = keys["embedding_length"] // keys["attention.head_count"]
    size: int = keys.get(f"attention.key_length{suffix}", usual)
    keys.expect(f"attention.value_length{suffix}", size)
    if not partly_rotated:
        keys.expect(f"rope.dimension_count{suffix}", size)
    return size


def _decoder(keys: Keys, family: str, partly_rotated: bool = False) -> Settings:
    """Layers like Llama's."""
    size, rope = _head_dim(keys, partly_rotated=partly_rotated), rope_of(keys)
    if partly_rotated:
        if not 0 < (rotated := keys.get("rope.dimension_count", size)) <= size:
            raise keys.refusal("rope.dimension_count", f"a head has {size} features")
        rope["partial_rotary_factor"] = rotated / size
    return {
        "model_type": family,
        "intermediate_size": keys.get("feed_forward_length", keys["embedding_length"]),
        "num_key_value_heads": keys.get("attention.head_count_kv", keys["attention.head_count"]),
        "head_dim": size,
        "rope_parameters": rope,
    }


def _experts(keys: Keys, count_as: str) -> Settings:
    return {count_as: keys["expert_count"], "num_experts_per_tok": keys["expert_used_count"]}


def _routes_by_softmax(keys: Keys, normalised: bool = True) -> None:
    keys.expect("expert_weights_norm", normalised)
    keys.expect("expert_gating_func", _SOFTMAX, _UNSTATED, *[_SOFTMAX_OF_CHOSEN] * normalised)


def _width(keys: Keys, tensor: str) -> int:
    """A feed-forward layer's, which older files have no key for."""
    return next((x.shape[-1] for name, x in keys.tensors.items() if name.endswith(tensor)), 0)


def _llama(keys: Keys) -> Settings:
    if not keys.get("expert_count"):
        return _decoder(keys, "llama")
    _routes_by_softmax(keys)
    return _decoder(keys, "mixtral") | _experts(keys, "num_local_experts")


def _granite(keys: Keys) -> Settings:
    keys.expect("rope.scaling.finetuned", True)  # Granite's switch for RoPE itself
    settings = _decoder(keys, "granite") | {
        "attention_multiplier": keys.get("attention.scale") or _head_dim(keys) ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys.get("logit_scale") or 1.0,
    }
    if not keys.get("expert_count"):
        return settings
    _routes_by_softmax(keys)
    settings |= _experts(keys, "num_local_experts") | {"model_type": "granitemoe"}
    if shared := _width(keys, "ffn_down_shexp.weight"):
        settings |= {"model_type": "granitemoeshared", "shared_intermediate_size": shared}
    return settings


def _qwen_experts(keys: Keys, normalised: bool = True) -> Settings:
    _routes_by_softmax(keys, normalised)
    shared = _width(keys, "ffn_down_shexp.weight")
    return {
        **_experts(keys, "num_experts"),
        "moe_intermediate_size": _width(keys, "ffn_down_exps.weight"),
        "norm_topk_prob": normalised,
        **({"shared_expert_intermediate_size": shared} if shared else {}),
    }


def _qwen_hybrid(keys: Keys, family: str) -> Settings:
    layers = _layers(keys)
    recurrent = [f"blk.{layer}.ssm_a" in keys.tensors for layer in range(layers)]
    key = "attention.recurrent_layers"
    if keys.file.get(key) is not None and keys.per_layer(key, layers) != recurrent:
        raise keys.refusal(key, "its tensors say otherwise")
    return {
        **_decoder(keys, family, partly_rotated=True),
        **(_qwen_experts(keys) if family != "qwen3_5_text" else {}),
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_num_value_heads": keys["ssm.time_step_rank"],
        "linear_value_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
    }


def _sliding(keys: Keys) -> Settings:
    """The pattern has a flag for each layer, or is a period whose last layer is full."""
    key, layers = "attention.sliding_window_pattern", _layers(keys)
    if isinstance(keys.file.get(key), list):
        slides = keys.per_layer(key, layers)
    else:
        period = keys.get(key, 2)
        slides = [not period or (layer + 1) % period for layer in range(layers)]
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": keys["attention.sliding_window"],
    }


def _gpt_oss(keys: Keys) -> Settings:
    _routes_by_softmax(keys)
    rope = rope_of(keys, truncate=False)
    keys.expect("rope.freq_base_swa", rope["rope_theta"])
    own = {"intermediate_size": _width(keys, "ffn_down_exps.weight"), "rope_parameters": rope}
    return _decoder(keys, "gpt_oss") | _experts(keys, "num_local_experts") | _sliding(keys) | own


def _grouped_experts(keys: Keys) -> Settings:
    groups, used = (keys.get(f"expert_group_{x}") or 1 for x in ("count", "used_count"))
    if used > groups or keys["expert_count"] % groups:
        raise keys.refusal("expert_group_count", f"{used} equal groups cannot be chosen of those")
    return {
        **_experts(keys, "n_routed_experts"),
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "n_shared_experts": keys["expert_shared_count"],
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_group": groups,
        "topk_group": used,
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
    }


def _latent_attention(keys: Keys) -> Settings:
    rope, rotary = rope_of(keys), keys["rope.dimension_count"]
    is_scaled = rope["rope_type"] != "default"
    if is_scaled and (multiplier := keys.get("rope.scaling.yarn_log_multiplier")):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
    heads, rank = keys["attention.head_count"], keys["attention.kv_lora_rank"]
    keys.expect("attention.head_count_kv", 1, heads)
    suffix = "_mla" if keys.get("attention.key_length_mla") else ""
    if suffix:  # and the plain keys describe the absorbed form
        keys.expect("attention.key_length", rank + rotary)
        keys.expect("attention.value_length", rank)
    temperature = keys.get("attention.temperature_scale")
    if temperature and not keys.get("attention.temperature_length"):
        raise keys.refusal("attention.temperature_scale", "that needs a temperature_length")
    return {
        "num_key_value_heads": heads,
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": rank,
        "head_dim": rotary,
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": keys[f"attention.key_length{suffix}"] - rotary,
        "v_head_dim": keys[f"attention.value_length{suffix}"],
        "rope_parameters": rope,
        "temperature_scale": temperature,  # these two are for `gguf_adapt`
        "temperature_length": keys.get("attention.temperature_length"),
    }


def _deepseek(keys: Keys) -> Settings:
    """DeepSeek-V3 routes by sigmoid and a bias; V2 by softmax; Mistral by normalised softmax."""
    settings, biased = _latent_attention(keys) | _grouped_experts(keys), _has(keys, "exp_probs_b")
    keys.expect("expert_gating_func", _SIGMOID if biased else _SOFTMAX, _UNSTATED)
    if biased and settings["n_routed_experts"] == 256 and not keys.get("expert_group_count"):
        settings |= {"n_group": 8, "topk_group": 4}  # which DeepSeek-V3's first files leave out
    is_mistral = not biased and bool(settings["norm_topk_prob"] or settings["temperature_scale"])
    settings |= {"intermediate_size": keys["feed_forward_length"], "mistral_router": is_mistral}
    if biased or is_mistral:
        return settings | {"model_type": "deepseek_v3"}
    method = "group_limited_greedy" if settings["topk_group"] < settings["n_group"] else "greedy"
    return settings | {"model_type": "deepseek_v2", "topk_method": method}


def _glm(keys: Keys) -> Settings:
    keys.expect("expert_gating_func", _SIGMOID, _UNSTATED)
    settings = _decoder(keys, "glm4_moe", partly_rotated=True) | _grouped_experts(keys)
    return settings | {"use_qk_norm": _has(keys, "attn_q_norm")}


def _gemma4(keys: Keys) -> Settings:
    _routes_by_softmax(keys)
    keys.expect("rope.scaling.type", "none", "linear")
    settings, layers = _sliding(keys), _layers(keys)
    kinds = settings["layer_types"]
    if kinds[0] != "sliding_attention" or kinds[-1] != "full_attention":
        raise keys.refusal("attention.sliding_window_pattern", "it must begin true and end false")
    kv_heads, first_full = keys.per_layer("attention.head_count_kv", layers), kinds.index(kinds[-1])
    widths = keys.per_layer("feed_forward_length", layers)
    table = keys.tensors.get("per_layer_token_embd.weight", keys.tensors["token_embd.weight"])
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 1e4)}
    return settings | {
        "model_type": "gemma4_text",
        "head_dim": _head_dim(keys, "_swa"),
        "global_head_dim": _head_dim(keys),
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in keys.tensors,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[0] != widths[-1],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0],
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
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


ARCHITECTURES: dict[str, Callable[[Keys], Settings]] = {
    "llama": _llama,
    "granite": _granite,
    "granitemoe": _granite,
    "qwen2": lambda keys: _decoder(keys, "qwen2"),
    "qwen3": lambda keys: _decoder(keys, "qwen3"),
    "qwen2moe": lambda keys: _decoder(keys, "qwen2_moe") | _qwen_experts(keys, normalised=False),
    "qwen3moe": lambda keys: _decoder(keys, "qwen3_moe") | _qwen_experts(keys),
    "qwen3next": lambda keys: _qwen_hybrid(keys, "qwen3_next"),
    "qwen35": lambda keys: _qwen_hybrid(keys, "qwen3_5_text"),
    "qwen35moe": lambda keys: _qwen_hybrid(keys, "qwen3_5_moe_text"),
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
    keys = Keys(file)
    settings = _common(keys) | ARCHITECTURES[file.architecture](keys)
    keys.refuse_unread()
    return AutoConfig.for_model(**settings)
