"""Meta's Muse Spark."""

from typing import Any

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    decoder,
    expert_widths,
    experts,
    mlp_layers,
    routes_by_sigmoid,
    sliding,
    weights_scale,
)
from moe_infinity.checkpoint.gguf.changes import (
    QUERIES_AND_KEYS,
    of_values,
    one_added,
    rotates_neighbours,
)
from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.keys import Keys


def _muse(keys: Keys) -> Settings:
    routes_by_sigmoid(keys, normalised=True)
    settings = decoder(keys, "muse_spark_text") | sliding(keys)
    theta = settings["rope_parameters"]["rope_theta"]
    keys.expect("rope.freq_base_swa", theta)
    return settings | {
        **experts(keys, "num_local_experts") | expert_widths(keys) | mlp_layers(keys),
        "layer_rope_theta": [theta * (x != "full_attention") for x in settings["layer_types"]],
        "output_multiplier": keys["logit_scale"],
        "final_logit_softcapping": keys["final_logit_softcapping"],
        "post_norm_eps": keys["post_norm_epsilon"],
        "moe_hidden_size": keys["moe_latent_size"],
        "routed_scaling_factor": weights_scale(keys),
    }


def _adapt(file: Gguf, model: Any) -> None:
    """The routers' weights have their multiplier, and the queries' is their norm's weight."""
    for at, layer in enumerate(model.model.language_model.layers):
        layer.mlp.gate.output_multiplier = 1.0
        layer.self_attn.qk_scale_factor = float(
            file.tensors[f"blk.{at}.attn_q_norm.weight"].weight().read()[0]
        )


_NAMES = {
    "self_attn.gate_proj": "attn_gate",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "pre_expert_proj": "ffn_latent_down",
    "pre_expert_norm": "ffn_pre_exp_norm",
    "experts.post_expert_norm": "ffn_post_exp_norm",
    "post_expert_proj": "ffn_latent_up",
    "post_attention_residual_gate.gate": "attn_resid_beta",
    "post_feedforward_residual_gate.gate": "ffn_resid_beta",
}
_CHANGES = {
    r"(layernorm|expert_norm)\.weight": one_added,
    QUERIES_AND_KEYS: rotates_neighbours,
    r"residual_gate\.gate": of_values(
        lambda x, config: x.logit() * config.residual_gate_temperature
    ),
}
ARCHITECTURES = {
    "muse-spark": Architecture(
        _muse,
        _NAMES,
        _CHANGES,
        adapt=_adapt,
        wrapper="muse_spark",
        spare=r"(attn_[qk]_norm|resid_alpha)\.weight",
    )
}
