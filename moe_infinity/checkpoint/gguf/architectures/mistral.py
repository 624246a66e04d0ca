"""Mistral Large 4. The smaller ones are like Mixtral or like DeepSeek."""

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    SOFTMAX,
    for_each_layer,
    grouped_experts,
    mlp_layers,
)
from moe_infinity.checkpoint.gguf.architectures.latent import (
    INDEXER_NAMES,
    indexer,
    latent_attention,
    shared_indexers,
)
from moe_infinity.checkpoint.gguf.changes import (
    of_values,
)
from moe_infinity.checkpoint.gguf.keys import Keys


def _large_4(keys: Keys) -> Settings:
    keys.expect("expert_gating_func", SOFTMAX)
    keys.expect("expert_weights_norm", True)
    keys.expect("attention.q_lora_rank", 0)
    keys.expect("rope.scaling.yarn_attn_factor", 1)
    keys.expect("rope.scaling.yarn_log_multiplier", 1)  # Mistral's word for no scale at all
    settings = latent_attention(keys, "mistral_large4_text") | grouped_experts(keys)
    rope = settings["rope_parameters"]
    if rope["rope_type"] == "yarn":
        rope |= {"attention_factor": 1.0, "mscale": 0.0, "mscale_all_dim": 0.0}
    return settings | {
        **mlp_layers(keys) | indexer(keys) | shared_indexers(keys),
        "no_rope_layers": [*map(int, for_each_layer(keys, "attention.rope_pattern"))],
        "kv_source_layers": for_each_layer(keys, "attention.kv_source_map"),
        "final_logit_softcapping": keys["final_logit_softcapping"],
    }


_NAMES = INDEXER_NAMES | {
    "rotary_emb.alpha": "rope_freqs",
    "self_attn.softmax_scaling": "attn_ssmax",
    "self_attn.softmax_scaling.scale": "attn_ssmax",
    "self_attn.indexer.softmax_scaling": "indexer.ssmax",
    "self_attn.indexer.softmax_scaling.scale": "indexer.ssmax",
    "self_attn.indexer.q_input_norm": "indexer.q_norm",
}
ARCHITECTURES = {
    "mistral-large4": Architecture(
        _large_4,
        _NAMES,
        {r"rotary_emb\.alpha": of_values(lambda x, _: -x.log())},
        wrapper="mistral_large4",
    )
}
