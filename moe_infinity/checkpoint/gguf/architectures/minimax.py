"""MiniMax's models."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    decoder,
    experts,
    flagged,
    layers_with,
    mlp_layers,
    routes_by_sigmoid,
    routes_by_softmax,
    unscaled,
    weights_scale,
    width,
)
from moe_infinity.checkpoint.gguf.changes import (
    QUERIES_AND_KEYS,
    one_added,
    shuffled,
)
from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.matrices import CheckpointWeight


def _m1(keys: Keys) -> Settings:
    routes_by_softmax(keys)
    unscaled(keys)
    settings = decoder(keys, "minimax", partly_rotated=True)
    kinds = "full_attn", "linear_attn", "mlp"
    return {
        **settings | experts(keys, "num_local_experts"),
        "rotated": int(settings["head_dim"] * settings["rope_parameters"]["partial_rotary_factor"]),
        **{f"{kind}_alpha_factor": keys["residual_scale"] for kind in kinds},
        "layer_types": layers_with(keys, "attn_gate.weight", "linear_attention", "full_attention"),
    }


def _rotated_to_each_half(weight: CheckpointWeight, config: Any) -> CheckpointWeight:
    """transformers rotates all of a head, and MiniMax only a part. So that part's halves move to
    the starts of the head's, and the other frequencies become zero."""
    rotated, rest = torch.arange(config.head_dim).tensor_split([config.rotated])
    return shuffled(
        weight.matrix(), torch.cat([rotated.view(2, -1), rest.view(2, -1)], 1).flatten()
    )


def _rotate_a_part(_: Gguf, model: Any) -> None:
    rotary, config = model.model.rotary_emb, model.config
    own = config.rope_parameters["rope_theta"] ** -(
        torch.arange(0, config.rotated, 2) / config.rotated
    )
    rotary.inv_freq = F.pad(own, (0, config.head_dim // 2 - len(own)))


def _decays(module: Any, name: str, _: Any) -> Tensor:
    rates: Tensor = module.get_slope_rate()
    names = "slope_rate", "query_decay", "key_decay", "diagonal_decay"
    return dict(zip(names, (rates, *module.decay_factors(rates)), strict=True))[name]


def _m2(keys: Keys, family: str = "minimax_m2") -> Settings:
    routes_by_sigmoid(keys, normalised=True)
    sizes = {"intermediate_size": width(keys, "ffn_down_exps.weight")}
    return decoder(keys, family, partly_rotated=True) | experts(keys, "num_local_experts") | sizes


def _m3(keys: Keys) -> Settings:
    indexed = flagged(keys, "attention.indexer.types", layers_with(keys, "indexer.k_proj.weight"))
    return {
        **_m2(keys, "minimax_m3_vl_text") | mlp_layers(keys),
        "dense_intermediate_size": keys["feed_forward_length"],
        "shared_intermediate_size": width(keys, "ffn_down_shexp.weight"),
        "routed_scaling_factor": weights_scale(keys),
        "layer_types": ["indexed_attention" if each else "full_attention" for each in indexed],
        "index_n_heads": keys["attention.indexer.head_count"],
        "index_head_dim": keys["attention.indexer.key_length"],
        "index_topk_blocks": keys["attention.indexer.top_k"],
        "index_block_size": keys["attention.indexer.block_size"],
        "index_local_blocks": keys["attention.indexer.local_blocks"],
    }


_INDEXER = {
    f"self_attn.indexer.{x}": f"indexer.{x}" for x in ("q_proj", "k_proj", "q_norm", "k_norm")
}
ARCHITECTURES = {
    "minimax-01": Architecture(
        _m1,
        {"self_attn.output_gate": "attn_gate", "self_attn.norm": "attn_norm_2"},
        {QUERIES_AND_KEYS: _rotated_to_each_half},
        implied={r"(slope_rate|_decay)": _decays},
        adapt=_rotate_a_part,
    ),
    "minimax-m2": Architecture(_m2),
    "minimax-m3": Architecture(_m3, _INDEXER, {r"norm\.weight": one_added}),
}
