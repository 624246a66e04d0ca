"""DeepSeek, and the Kimi, GLM and Mistral models that are built like it."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers.models.mistral4.modeling_mistral4 import Mistral4Attention, Mistral4TopkRouter

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    SIGMOID,
    SOFTMAX,
    SQRT_SOFTPLUS,
    UNSTATED,
    expert_widths,
    experts,
    for_each_layer,
    grouped_experts,
    has,
    head_dim,
    layers_with,
    partial_rope,
    routes_by_sigmoid,
    swiglu_limit,
    weights_scale,
    zeros,
)
from moe_infinity.checkpoint.gguf.architectures.latent import (
    INDEXER_NAMES,
    STREAM_NAMES,
    hyper_connections,
    indexer,
    latent_attention,
    shared_indexers,
    with_its_own_epsilon,
)
from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.gguf.rope import rope_of


def _temperature(keys: Keys) -> Settings:
    """For `_adapt`."""
    scale, length = (keys.get(f"attention.temperature_{x}") for x in ("scale", "length"))
    if scale and not length:
        raise keys.refusal("attention.temperature_scale", "that needs a temperature_length")
    return {"temperature_scale": scale, "temperature_length": length}


def _deepseek(keys: Keys) -> Settings:
    """DeepSeek-V3 routes by sigmoid and a bias; V2 by softmax; Mistral by normalised softmax."""
    settings = latent_attention(keys, "deepseek_v3") | grouped_experts(keys) | _temperature(keys)
    biased = has(keys, "exp_probs_b")
    keys.expect("expert_gating_func", SIGMOID if biased else SOFTMAX, UNSTATED)
    if biased and settings["n_routed_experts"] == 256 and not keys.get("expert_group_count"):
        settings |= {"n_group": 8, "topk_group": 4}  # which DeepSeek-V3's first files leave out
    is_mistral = not biased and bool(settings["norm_topk_prob"] or settings["temperature_scale"])
    settings["mistral_router"] = is_mistral
    if biased or is_mistral:
        return settings
    method = "group_limited_greedy" if settings["topk_group"] < settings["n_group"] else "greedy"
    return settings | {"model_type": "deepseek_v2", "topk_method": method}


def _mistral4(keys: Keys) -> Settings:
    """Its files do not state the temperature that Mistral Small 4 has."""
    settings = _deepseek(keys)
    if settings["temperature_scale"] is None:
        length = settings["rope_parameters"].get("original_max_position_embeddings")
        settings |= {"temperature_scale": length and 0.1, "temperature_length": length}
    return settings | {"model_type": "deepseek_v3", "mistral_router": True}


def _adapt(file: Gguf, model: Any) -> None:
    """Mistral's router and attention have the parameters of DeepSeek-V3's, so each can stand in."""
    with_its_own_epsilon(file, model)
    config = model.config
    if config.temperature_scale:  # RoPE has its frequencies by now, so only attention reads these
        config.rope_parameters["llama_4_scaling_beta"] = config.temperature_scale
        config.rope_parameters["original_max_position_embeddings"] = config.temperature_length
    for layer in model.model.layers:
        if config.temperature_scale:
            layer.self_attn.__class__ = Mistral4Attention
        if config.mistral_router and hasattr(layer.mlp, "gate"):
            layer.mlp.gate.__class__ = Mistral4TopkRouter


def _unused_bias(module: Any, name: str, config: Any) -> Tensor | None:
    return zeros(module, name) if config.mistral_router else None


def _sparse(keys: Keys, family: str) -> Settings:
    routes_by_sigmoid(keys)
    shared = shared_indexers(keys) if family == "glm_moe_dsa" else {}
    return latent_attention(keys, family) | grouped_experts(keys) | indexer(keys) | shared


def _version_4(keys: Keys) -> Settings:
    keys.expect("expert_gating_func", SQRT_SOFTPLUS)
    keys.expect("expert_weights_norm", True)
    keys.expect("attention.head_count_kv", 1)
    keys.expect("embedding_length_out", keys["embedding_length"] * keys["hyper_connection.count"])
    kinds = {0: "sliding", 4: "compressed_sparse", 128: "heavily_compressed"}
    ratios, size = (
        for_each_layer(keys, "attention.compress_ratios"),
        head_dim(keys, partly_rotated=True),
    )
    if not set(ratios) <= kinds.keys():
        raise keys.refusal("attention.compress_ratios", "each must be 0, 4 or 128")
    hashed = layers_with(keys, "ffn_gate_tid2eid.weight", "hash_moe", "moe")
    keys.expect("hash_layer_count", hashed.count("hash_moe"))
    scaled = partial_rope(keys, size, rope_of(keys))
    plain = {name: scaled[name] for name in ("rope_theta", "partial_rotary_factor")}
    scaled["rope_theta"] = keys["attention.compress_rope_freq_base"]
    if scaled["rope_type"] == "yarn":
        scaled.setdefault("attention_factor", 1.0)
    return {
        **experts(keys, "n_routed_experts") | expert_widths(keys) | swiglu_limit(keys),
        **indexer(keys) | hyper_connections(keys),
        "model_type": "deepseek_v4",
        "head_dim": size,
        "q_lora_rank": keys["attention.q_lora_rank"],
        "o_groups": keys["attention.output_group_count"],
        "o_lora_rank": keys["attention.output_lora_rank"],
        "sliding_window": keys["attention.sliding_window"],
        "layer_types": [f"{kinds[ratio]}_attention" for ratio in ratios],
        "mlp_layer_types": hashed,
        "routed_scaling_factor": weights_scale(keys),
        "rope_parameters": {"main": plain | {"rope_type": "default"}, "compress": scaled},
    }


_COMPRESSOR = {"kv_proj": "kv", "gate_proj": "gate", "position_bias": "ape", "kv_norm": "norm"}
_VERSION_4_NAMES = STREAM_NAMES | {
    **{f"hc_head.hc_{part}": f"output_hc_{part}" for part in ("fn", "base", "scale")},
    **{f"self_attn.compressor.{x}": f"attn_compressor_{its}" for x, its in _COMPRESSOR.items()},
    **{
        f"self_attn.compressor.indexer.{x}": f"indexer_compressor_{its}"
        for x, its in _COMPRESSOR.items()
    },
    "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
    "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
    "self_attn.q_a_norm": "attn_q_a_norm",
    "self_attn.kv_proj": "attn_kv",
    "self_attn.kv_norm": "attn_kv_a_norm",
    "self_attn.o_a_proj": "attn_output_a",
    "self_attn.o_b_proj": "attn_output_b",
    "gate.tid2eid": "ffn_gate_tid2eid",
}
_DEEPSEEK = Architecture(_deepseek, implied={"correction_bias": _unused_bias}, adapt=_adapt)
_SPARSE = Architecture(
    lambda keys: _sparse(keys, "deepseek_v32"), INDEXER_NAMES, adapt=with_its_own_epsilon
)
ARCHITECTURES = {
    "deepseek2": _DEEPSEEK,
    "mistral4": replace(_DEEPSEEK, settings=_mistral4),
    "deepseek32": _SPARSE,
    "glm-dsa": replace(_SPARSE, settings=lambda keys: _sparse(keys, "glm_moe_dsa")),
    "deepseek4": Architecture(_version_4, _VERSION_4_NAMES),
}
