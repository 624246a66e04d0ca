"""Zyphra's ZAYA1."""

from typing import Any

from torch import Tensor

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    decoder,
    expert_widths,
    experts,
    layer_count,
    zeros,
)
from moe_infinity.checkpoint.gguf.changes import (
    of_values,
)
from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.errors import CheckpointError


def _zaya(keys: Keys) -> Settings:
    keys.expect("expert_used_count", 1)
    settings = decoder(keys, "zaya", partly_rotated=True)
    return settings | {
        **experts(keys, "num_experts") | expert_widths(keys),
        **dict.fromkeys(("cca_time0", "cca_time1"), keys["ssm.conv_kernel"]),
        "router_hidden_size": keys["router_hidden_size"],
        "layer_types": ["hybrid"] * layer_count(keys),
        "rope_parameters": {"hybrid": settings["rope_parameters"]},
    }


def _unscale_biases(_: Gguf, model: Any) -> None:
    """The file has one bias for each sum, which transformers adds before a scale."""
    for name, module in model.named_modules():
        if name.endswith("_residual_scale"):
            if not module.residual_scale.all():
                raise CheckpointError(f"{name} has a scale of zero, which is not supported")
            module.residual_bias.data /= module.residual_scale


def _taps_last(x: Tensor, config: Any) -> Tensor:
    return x.view(config.cca_time1, -1).T


_SCALES = {"hidden_states_scale": "res_scale_hs", "residual_scale": "resid_scale"}
_SCALES |= {"residual_bias": "resid_scale.bias"}
_NAMES = {
    "input_hidden_states_scale": "res_scale_in",
    "input_hidden_states_bias": "res_scale_in.bias",
    **{f"self_attn.qkv_proj.{x}_proj": f"attn_{x}" for x in "qk"},
    **{f"self_attn.qkv_proj.v_proj_{x}": "attn_v" for x in ("current", "delayed")},
    "self_attn.qkv_proj.conv_qk_depthwise": "ssm_conv1d",
    "self_attn.qkv_proj.conv_qk_grouped": "cca_conv_grp",
    "self_attn.qk_norm.temp": "cca_temp",
    "gate.down_proj": "ffn_gate_inp",
    "gate.router_states_scale": "ffn_router_eda",
    "gate.balancing_biases": "exp_probs_b.bias",
    **{f"gate.router_mlp.{x}": f"ffn_router_{x}" for x in ("norm", "fc1", "fc2")},
    "gate.router_mlp.out_proj": "ffn_router_out",
    **{f"post_attention_residual_scale.{x}": f"attn_{its}" for x, its in _SCALES.items()},
    **{f"post_mlp_residual_scale.{x}": f"ffn_{its}" for x, its in _SCALES.items()},
}
ARCHITECTURES = {
    "zaya1": Architecture(
        _zaya,
        _NAMES,
        {r"conv_qk_grouped\.weight": of_values(_taps_last)},
        implied={r"scale\.hidden_states_bias": lambda module, name, _: zeros(module, name)},
        adapt=_unscale_biases,
    )
}
