"""Settings of latent attention, and of what the models that have it put beside it."""

from typing import Any

from moe_infinity.checkpoint.gguf.architecture import Settings
from moe_infinity.checkpoint.gguf.architectures.common import flagged, heads, layers_with
from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.gguf.rope import rope_of

INDEXER_NAMES = {
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
}
STREAM_NAMES = {
    f"{block}_hc.{part}": f"hc_{block}_{part}"
    for block in ("attn", "ffn")
    for part in ("fn", "base", "scale")
}


def latent_sizes(keys: Keys, suffix: str = "") -> Settings:
    rank, rotary = keys[f"attention.kv_lora_rank{suffix}"], keys["rope.dimension_count"]
    own = f"_mla{suffix}" if keys.get(f"attention.key_length_mla{suffix}") else ""
    if own:  # and the plain keys describe the absorbed form
        keys.expect(f"attention.key_length{suffix}", rank + rotary)
        if f"attention.value_length{suffix}" not in keys.harmless:
            keys.expect(f"attention.value_length{suffix}", rank)
    return {
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": rank,
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": keys[f"attention.key_length{own}"] - rotary,
        "v_head_dim": keys[f"attention.value_length{own}"],
    }


def latent_attention(keys: Keys, family: str, rotates: bool = True) -> Settings:
    if keys.where_set("attention.head_count_kv", 1) not in (1, heads(keys)):
        raise keys.refusal("attention.head_count_kv", "latent attention has one")
    settings = latent_sizes(keys) | {"model_type": family, "num_key_value_heads": heads(keys)}
    settings["intermediate_size"] = keys["feed_forward_length"]
    if not rotates:
        return settings
    rope = rope_of(keys)
    is_scaled = rope["rope_type"] != "default"
    if is_scaled and (multiplier := keys.get("rope.scaling.yarn_log_multiplier")):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
    return settings | {"rope_parameters": rope, "head_dim": settings["qk_rope_head_dim"]}


def with_its_own_epsilon(_: Gguf, model: Any) -> None:
    """transformers gives the norms inside latent attention a fixed one."""
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = model.config.get_text_config().rms_norm_eps


def indexer(keys: Keys) -> Settings:
    if keys["attention.indexer.key_length"] < keys["rope.dimension_count"]:
        raise keys.refusal("rope.dimension_count", "the indexer's keys are not so wide")
    return {
        "index_n_heads": keys["attention.indexer.head_count"],
        "index_head_dim": keys["attention.indexer.key_length"],
        "index_topk": keys["attention.indexer.top_k"],
    }


def shared_indexers(keys: Keys) -> Settings:
    """A layer without one takes the last one's choice."""
    own = flagged(keys, "attention.indexer.types", layers_with(keys, "indexer.attn_k.weight"))
    return {"indexer_types": ["full" if each else "shared" for each in own]}


def hyper_connections(keys: Keys) -> Settings:
    return {
        "hc_mult": keys["hyper_connection.count"],
        "hc_eps": keys["hyper_connection.epsilon"],
        "hc_sinkhorn_iters": keys["hyper_connection.sinkhorn_iterations"],
    }
