"""Thinking Machines' Inkling 2."""

from typing import Any

import torch

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    expert_widths,
    experts,
    head_dim,
    of_kind,
    routes_by_sigmoid,
    sliding,
    zeros,
)
from moe_infinity.checkpoint.gguf.changes import of_values
from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.matrices import CheckpointWeight, Joined

_SIZES = {
    "unpadded_vocab_size": "vocab_size_unpadded",
    "sliding_window_size": "attention.sliding_window",
    "conv_kernel_size": "shortconv.l_cache",
    "route_scale": "expert_weights_scale",
    "mlp_gate_softcap": "activation.situ_beta",
    "mlp_up_softcap": "activation.situ_linear_beta",
    "n_layers_per_attn_res_block": "attn_res.block_size",
    "final_logit_softcapping": "final_logit_softcapping",
    "d_rel": "attention.relative_length",
    "rel_extent": "attention.relative_extent",
    "qk_l2_clip_threshold": "attention.qk_clip",
    "rel_l2_clip_threshold": "attention.relative_clip",
    "log_scaling_n_floor": "attention.log_scale_floor",
    "log_scaling_alpha": "attention.log_scale_alpha",
}


def _inkling(keys: Keys, family: str = "inkling2_text") -> Settings:
    routes_by_sigmoid(keys)
    names = {"sliding_attention": "hybrid_sliding", "full_attention": "hybrid"}
    kinds = [names[kind] for kind in sliding(keys)["layer_types"]]
    settings = {name: keys[key] for name, key in _SIZES.items()}
    for prefix, suffix, kind in (("", "", "hybrid"), ("swa_", "_swa", "hybrid_sliding")):
        settings |= {
            f"{prefix}num_attention_heads": of_kind(keys, "attention.head_count", kinds, kind),
            f"{prefix}num_key_value_heads": of_kind(keys, "attention.head_count_kv", kinds, kind),
            f"{prefix}head_dim": head_dim(keys, suffix, partly_rotated=True),
        }
    own = {"model_type": family, "layer_types": kinds}
    return settings | own | experts(keys, "n_routed_experts") | expert_widths(keys)


def _looped(keys: Keys) -> Settings:
    return _inkling(keys, "inkling2_loop_text") | {
        "loop_layer_index_start": keys["loop.start"],
        "loop_layer_index_end": keys["loop.end"],
        "loop_num_passes": keys["loop.count"],
        "loop_gate_rank": keys["loop.gate_rank"],
    }


def _unpadded(weight: CheckpointWeight, config: Any) -> CheckpointWeight:
    return Joined.side_by_side(
        [weight.matrix().rows(0, min(config.unpadded_vocab_size, weight.shape[0]))]
    )


def _gather_queries(file: Gguf, model: Any) -> None:
    """Each layer of the loop has its own in the file."""
    layers = range(model.config.loop_layer_index_start, model.config.loop_layer_index_end)
    queries = [file.tensors[f"blk.{at}.loop_msg_query.weight"].weight().read() for at in layers]
    model.model.message_input.query.data = torch.stack(queries).float()


_NAMES = {
    "embed_tokens.embed_norm": "token_embd_norm",
    "final_input.query": "output_res_query",
    "attention_input.query": "attn_res_query",
    "mlp_input.query": "ffn_res_query",
    **{f"{x}_input_layernorm": f"attn_{x}_inp_norm" for x in "qkv"},
    **{f"self_attn.{x}_proj.linear": f"attn_{x}" for x in "qkv"},
    **{
        f"self_attn.{x}_proj.sconv.{part}": f"attn_{x}_conv"
        for x in "kv"
        for part in ("conv1d", "static_weight")
    },
    **{f"self_attn.{x}_proj.sconv.weight_proj": f"attn_{x}_conv_proj" for x in "kv"},
    "self_attn.q_proj.norm.scale": "attn_q_clip",
    "self_attn.o_proj.gate_proj": "attn_gate",
    "self_attn.o_proj.linear": "attn_output",
    "self_attn.sink_proj": "attn_sink_proj",
    "self_attn.relative_position_bias.proj": "attn_rel_bias",
    "self_attn.relative_position_bias.linear": "attn_rel",
    "self_attn.relative_position_bias.norm.scale": "attn_rel_clip",
    "post_attention_convolution.conv1d": "attn_post_conv",
    "post_mlp_convolution.conv1d": "ffn_post_conv",
}
_GATES = {"down_proj": "down", "forget_gate_proj": "forget", "message_gate_proj": "gain"}
_NAMES |= {
    f"{block}_message_gate.{part}": f"loop_{block.replace('mlp', 'ffn')}_ctrl_{its}"
    for block in ("q", "k", "v", "mlp")
    for part, its in _GATES.items()
}
_CHANGES = {
    r"lm_head\.weight": _unpadded,
    r"position_bias\.proj": of_values(lambda x, _: x.T, transposes=True),
    "static_weight": of_values(lambda x, _: x.T.flip(0), transposes=True),
}
ARCHITECTURES = {
    "inkling2": Architecture(_inkling, _NAMES, _CHANGES),
    "inkling2_loop": Architecture(
        _looped,
        _NAMES,
        _CHANGES,
        implied={r"message_input\.query": lambda module, name, _: zeros(module, name)},
        adapt=_gather_queries,
        spare=r"loop_msg_query\.weight",
    ),
}
