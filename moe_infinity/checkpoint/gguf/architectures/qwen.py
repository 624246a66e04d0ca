"""Qwen, from 2 to 4."""

from typing import Any

import torch
from torch import Tensor

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    decoder,
    expert_widths,
    experts,
    flagged,
    has,
    layers_with,
    of_kind,
    routes_by_softmax,
)
from moe_infinity.checkpoint.gguf.changes import (
    negated_exponential,
    of_values,
    one_added,
    shuffled,
    transposition,
)
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.matrices import CheckpointWeight, Joined


def _experts(keys: Keys, normalised: bool = True) -> Settings:
    routes_by_softmax(keys, normalised)
    widths = expert_widths(keys, "shared_expert_intermediate_size" if has(keys, "shexp") else None)
    return experts(keys, "num_experts") | widths | {"norm_topk_prob": normalised}


def _hybrid(keys: Keys, family: str) -> Settings:
    recurrent = flagged(keys, "attention.recurrent_layers", layers_with(keys, "ssm_a"))
    return {
        **decoder(keys, family, partly_rotated=True),
        **(_experts(keys) if family != "qwen3_5_text" else {}),
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_num_value_heads": keys["ssm.time_step_rank"],
        "linear_value_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
    }


def _qwen4(keys: Keys) -> Settings:
    settings = _hybrid(keys, "qwen4_exp_text")
    kinds = settings["layer_types"]
    return settings | {
        **(_ngrams(keys) if keys.file.get("ple.layers") else {}),
        "output_gate_type": "sigmoid",
        "hc_count": keys["hyper_connection.count"],
        "hc_lowrank": keys["hyper_connection.low_rank"],
        "indexer_n_heads": keys["attention.indexer.head_count"],
        "indexer_kv_heads": 1,
        "indexer_head_dim": keys["attention.indexer.key_length"],
        "indexer_budget": keys["attention.indexer.top_k"],
        "indexer_compress_ratio": of_kind(
            keys, "attention.compress_ratios", kinds, "full_attention"
        ),
    }


def _ngrams(keys: Keys) -> Settings:
    """transformers finds the heads' sizes itself, as the primes from the first one on."""
    layers, sizes = keys.values("ple.layers"), keys.values("ple.head_vocab_sizes")
    rows, size = keys.tensors["per_layer_token_embd.weight"].shape
    keys.expect("embedding_length_per_layer_input", size)
    if len(layers) > 1:
        raise keys.refusal("ple.layers", "a file has the table of only one")
    if keys.values("ple.head_offsets") != [sum(sizes[:at]) for at in range(len(sizes))]:
        raise keys.refusal("ple.head_offsets", "the heads' rows must follow each other")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * size,
        "ple_conv_kernel_size": keys["ple.conv_kernel"],
        "ngram_size": keys["ple.ngram_size"],
        "heads_per_ngram": keys["ple.heads_per_ngram"],
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": rows,
        "eos_token_id": keys["ple.eos_token_id"],
        "layer_multipliers": keys.values("ple.layer_multipliers"),  # these are for `_hashing`
        "ngram_heads_vocab_sizes": sizes,
        "ngram_heads_offsets": keys.values("ple.head_offsets"),
    }


def _hashing(module: Any, name: str, config: Any) -> Tensor:
    return torch.tensor(getattr(config, name))


def _value_heads(config: Any, width: int = 1) -> Tensor:
    """From Qwen3.5 on they are tiled, where transformers groups them by key head."""
    keys = config.linear_num_key_heads
    return transposition(keys, config.linear_num_value_heads // keys, width)


def _by_head(weight: CheckpointWeight, config: Any) -> CheckpointWeight:
    return shuffled(weight.matrix(), _value_heads(config))


def _by_input(weight: CheckpointWeight, config: Any) -> CheckpointWeight:
    order = _value_heads(config, config.linear_value_head_dim)
    return Joined.side_by_side([weight.matrix()], inputs=order.argsort())


def _by_last_rows(weight: CheckpointWeight, config: Any) -> CheckpointWeight:
    """Queries and keys may come before."""
    stored, order, size = weight.matrix(), _value_heads(config), config.linear_value_head_dim
    first = stored.matrix.rows - len(order) * size
    values = (stored.rows(at, at + size) for at in (first + order * size).tolist())
    return Joined.side_by_side([*[stored.rows(0, first)] * (first > 0), *values])


def _by_last_values(x: Tensor, config: Any) -> Tensor:
    order = _value_heads(config, config.linear_value_head_dim if x.ndim > 1 else 1)
    return torch.cat([x[: len(x) - len(order)], x[len(x) - len(order) :][order]])


_NEXT = {r"(?<!linear_attn\.)norm\.weight": one_added, "A_log": negated_exponential}
_TILED = _NEXT | {
    r"in_proj_[ab]\.weight": _by_head,
    r"in_proj_(qkv|z)\.weight": _by_last_rows,
    r"out_proj\.weight": _by_input,
    r"linear_attn\.(A_log|dt_bias|conv1d\.weight)": of_values(_by_last_values),
}
_GATED_RESIDUALS = {"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn"}
_GATED_RESIDUALS |= {"hyper_connection_mixer": "output_hc"}
_QWEN_4_NAMES = {
    **{f"{ours}.hc_norm": f"{its}_norm" for ours, its in _GATED_RESIDUALS.items()},
    **{f"{ours}.input_mix_weight_up": f"{its}_up" for ours, its in _GATED_RESIDUALS.items()},
    **{
        f"{ours}.{part}": f"{its}_{name}|{its}_down_inject"
        for ours, its in _GATED_RESIDUALS.items()
        for part, name in (("input_mix_weight_down", "down"), ("block_inject_weight", "inject"))
    },
    "self_attn.indexer.index_qk_proj": "indexer.q_proj+indexer.k_proj",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
    "ple.ple_embedding.ngram_embedding": "/per_layer_token_embd",
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
_MOE = Architecture(lambda keys: decoder(keys, "qwen3_moe") | _experts(keys))
ARCHITECTURES = {
    "qwen2": Architecture(lambda keys: decoder(keys, "qwen2")),
    "qwen3": Architecture(lambda keys: decoder(keys, "qwen3")),
    "qwen2moe": Architecture(lambda keys: decoder(keys, "qwen2_moe") | _experts(keys, False)),
    "qwen3moe": _MOE,
    "qwen3vlmoe": _MOE,  # on text, it is the same
    "qwen3next": Architecture(lambda keys: _hybrid(keys, "qwen3_next"), changes=_NEXT),
    "qwen35": Architecture(lambda keys: _hybrid(keys, "qwen3_5_text"), changes=_TILED),
    "qwen35moe": Architecture(lambda keys: _hybrid(keys, "qwen3_5_moe_text"), changes=_TILED),
    "qwen4exp": Architecture(
        _qwen4,
        names=_QWEN_4_NAMES,
        changes=_TILED | {r"ple\.norm_\w+\.weight": one_added},
        implied={r"ple_embedding\.(layer_multipliers|ngram_heads_\w+)": _hashing},
        harmless={"ple.image_token_id": "it is for images"},
    ),
}
