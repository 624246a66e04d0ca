"""transformers' config, translated once."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_infinity.memory.footprint import UNLIMITED

_LEAST_CHUNK = 128  # tokens; with fewer, a reference mixer's projections would be bound by memory


def _first(config: Any, *names: str, default: int) -> int:
    """Where layers differ, the largest of theirs."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    for name in names:
        values = [getattr(layer, name, None) for layer in layers]
        if largest := max((value for value in values if isinstance(value, int)), default=0):
            return largest
    return default


def _steady_length(config: Any, context: int) -> int:
    """LongRoPE and dynamic RoPE rescale every token by the batch's largest position."""
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = [
        part.get("original_max_position_embeddings", context)
        for part in (rope, *rope.values())
        if isinstance(part, dict) and part.get("rope_type") in ("longrope", "dynamic")
    ]
    return int(min(lengths, default=UNLIMITED))


@dataclass(frozen=True)
class Shapes:
    vocabulary: int
    context: int | None  # positions that the model has
    dtype: torch.dtype  # of KV memory and of returned logits
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    top_k: int
    chosen: int  # the most earlier tokens that one attends to
    mixer_chunk: (
        int  # tokens that a reference mixer is given at once; a scan pads to its chunk size
    )
    # Up to this length, a token's position is encoded alike whatever else is in the batch.
    steady_length: int
    scores_in_memory: bool  # transformers' attention forms the whole [heads, T, context]
    encoder_decoder: bool

    @classmethod
    def of(cls, whole: Any, dtype: torch.dtype) -> Self:
        config = whole.get_text_config(decoder=not whole.is_encoder_decoder or None)
        hidden = _first(config, "hidden_size", "d_model", default=1024)
        heads = _first(config, "num_attention_heads", default=1)
        head_size = _first(config, "head_dim", "d_kv", default=hidden // heads)
        if latent := _first(config, "kv_lora_rank", default=0):
            head_size = sum(_first(config, f"qk_{k}_head_dim", default=0) for k in ("rope", "nope"))
        context = _first(config, "max_position_embeddings", "max_seq_len", default=0)
        routing = getattr(config, "ffn_config", config)
        top_k_names = "num_experts_per_tok", "moe_top_k", "moe_topk", "top_k_experts"
        return cls(
            vocabulary=config.vocab_size,
            context=context or None,
            dtype=dtype,
            hidden=hidden,
            layers=_first(config, "num_hidden_layers", "num_layers", default=1),
            heads=heads,
            kv_heads=_first(config, "num_key_value_heads", default=heads),
            head_size=head_size,
            top_k=_first(routing, *top_k_names, default=2),
            chosen=_first(config, "index_topk", "indexer_budget", default=UNLIMITED),
            mixer_chunk=max(
                _LEAST_CHUNK, _first(config, "mamba_chunk_size", "chunk_size", default=0)
            ),
            steady_length=_steady_length(config, context),
            scores_in_memory=bool(latent) or whole._attn_implementation != "sdpa",
            encoder_decoder=whole.is_encoder_decoder,
        )
