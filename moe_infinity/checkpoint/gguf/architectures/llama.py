"""Llama, Mixtral, and the families with plain layers like theirs."""

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    SOFTMAX,
    UNSTATED,
    decoder,
    expert_widths,
    experts,
    flagged,
    layer_count,
    layers_with,
    local_rope,
    mlp_layers,
    routes_by_sigmoid,
    routes_by_softmax,
    sliding,
)
from moe_infinity.checkpoint.gguf.changes import (
    QUERIES_AND_KEYS,
    STACKED_EXPERTS,
    rotates_neighbours,
    transposed,
)
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.gguf.rope import rope_of


def _llama(keys: Keys) -> Settings:
    if not keys.get("expert_count"):
        return decoder(keys, "llama")
    routes_by_softmax(keys)
    return decoder(keys, "mixtral") | experts(keys, "num_local_experts")


def _llama4(keys: Keys) -> Settings:
    """Its chunks, and the temperature of its other layers, are transformers' defaults."""
    routes_by_sigmoid(keys, normalised=False)
    keys.expect("attention.sliding_window", 8192)
    rotated = [bool((layer + 1) % 4) for layer in range(layer_count(keys))]
    settings, sparse = decoder(keys, "llama4_text"), layers_with(keys, "ffn_down_exps.weight")
    return settings | {
        **experts(keys, "num_local_experts"),
        "intermediate_size": keys["expert_feed_forward_length"],
        "intermediate_size_mlp": settings["intermediate_size"],
        "moe_layers": [layer for layer, is_sparse in enumerate(sparse) if is_sparse],
        "no_rope_layers": [*map(int, flagged(keys, "attention.rope_pattern", rotated))],
        "use_qk_norm": keys["expert_count"] != 128,  # Scout has it, and Maverick has not
    }


def _olmoe(keys: Keys) -> Settings:
    routes_by_softmax(keys, normalised=False)
    return decoder(keys, "olmoe") | experts(keys, "num_experts")


def _mellum(keys: Keys) -> Settings:
    keys.expect("expert_gating_func", SOFTMAX, UNSTATED)
    ropes = {"full_attention": rope_of(keys), "sliding_attention": local_rope(keys)}
    return {
        **decoder(keys, "mellum") | experts(keys, "num_local_experts"),
        **expert_widths(keys) | mlp_layers(keys),
        **(sliding(keys, 4) if keys.get("attention.sliding_window") else {}),
        "norm_topk_prob": keys.get("expert_weights_norm", True),
        "rope_parameters": ropes,
    }


_PERMUTED = {QUERIES_AND_KEYS: rotates_neighbours}
ARCHITECTURES = {
    "llama": Architecture(_llama, changes=_PERMUTED, rope_factors="inv_freq"),
    "llama4": Architecture(_llama4, changes={STACKED_EXPERTS: transposed}, rope_factors="inv_freq"),
    "olmoe": Architecture(_olmoe),
    "mellum": Architecture(_mellum),
}
