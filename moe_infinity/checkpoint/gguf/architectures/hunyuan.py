"""Tencent's Hunyuan."""

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    decoder,
    expert_widths,
    experts,
    grouped_experts,
    mlp_layers,
    routes_by_sigmoid,
    routes_by_softmax,
    shared_experts,
    swiglu_limit,
    weights_scale,
)
from moe_infinity.checkpoint.gguf.architectures.latent import (
    INDEXER_NAMES,
    STREAM_NAMES,
    indexer,
    latent_attention,
    shared_indexers,
)
from moe_infinity.checkpoint.gguf.keys import Keys


def _first(keys: Keys) -> Settings:
    routes_by_softmax(keys)
    counts = {"num_experts": keys["expert_count"], "moe_topk": keys["expert_used_count"]}
    return decoder(keys, "hunyuan_v1_moe") | counts


def _third(keys: Keys) -> Settings:
    routes_by_sigmoid(keys, normalised=True)
    return {
        **decoder(keys, "hy_v3") | experts(keys, "num_experts"),
        **expert_widths(keys) | mlp_layers(keys),
        "num_shared_experts": shared_experts(keys),
        "router_scaling_factor": weights_scale(keys),
    }


def _fourth(keys: Keys) -> Settings:
    routes_by_sigmoid(keys)
    return {
        **latent_attention(keys, "hy_v4") | grouped_experts(keys) | mlp_layers(keys),
        **indexer(keys) | shared_indexers(keys) | swiglu_limit(keys, shared_too=False),
        "hc_mult": keys["hyper_connection.count"],
        "hc_eps": keys["hyper_connection.epsilon"],
        "hc_magnitude": keys["hyper_connection.magnitude"],
    }


_HEAD = {f"hc_head.hc_{part}": f"output_hc_{part}" for part in ("fn", "base", "scale")}
ARCHITECTURES = {
    "hunyuan-moe": Architecture(_first, {"gate.wg": "ffn_gate_inp"}),
    "hy_v3": Architecture(_third),
    "hy_v4": Architecture(
        _fourth, INDEXER_NAMES | STREAM_NAMES | _HEAD | {"self_attn.gate_proj": "attn_gate"}
    ),
}
