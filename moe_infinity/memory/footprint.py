"""How much memory a step takes beside the weights, estimated from the model's shapes."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_infinity.loading.inventory import Inventory

LEAST_STEP_TOKENS = 32
LEAST_CONTEXT = 256  # a limit that cannot hold so many tokens is refused
_TOKENS_PER_EXPERT = 128  # in a prefill chunk: enough arithmetic to hide each expert's read


def _first(config: Any, *names: str, default: int) -> int:
    """Where layers differ, the largest of theirs."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    for name in names:
        values = [getattr(layer, name, None) for layer in layers]
        if largest := max((value for value in values if isinstance(value, int)), default=0):
            return largest
    return default


@dataclass(frozen=True)
class Footprint:
    """transformers' config, translated once."""

    vocabulary: int
    context: int | None  # positions that the model has
    kv_dtype: torch.dtype
    kv_values: int  # numbers kept for each token, over all layers
    state_bytes: int  # recurrent state of each sequence
    token_bytes: int  # activations of each token in a step
    top_k: int
    heads: int
    head_size: int
    scores_in_memory: bool  # the model's attention forms the whole [heads, T, context]
    prefill_tokens: int  # the chunk that a long prompt is best cut into

    @classmethod
    def of(cls, model: Any, inventory: Inventory, dtype: torch.dtype) -> Self:
        config = model.config.get_text_config(decoder=not model.config.is_encoder_decoder or None)
        hidden = _first(config, "hidden_size", "d_model", default=1024)
        heads = _first(config, "num_attention_heads", default=1)
        head_size = _first(config, "head_dim", "d_kv", default=hidden // heads)
        per_layer = 2 * _first(config, "num_key_value_heads", default=heads) * head_size
        if latent := _first(config, "kv_lora_rank", default=0):
            rotary, plain = (
                _first(config, f"qk_{k}_head_dim", default=0) for k in ("rope", "nope")
            )
            per_layer, head_size = latent + rotary, plain + rotary
        layers = _first(config, "num_hidden_layers", "num_layers", default=1)
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * layers
        recurrent = sum(not kind.endswith("attention") or "linear" in kind for kind in kinds)

        vocabulary = config.vocab_size
        widths = (
            sum(i.matrices[0].matrix.outputs for i in x.units) for x in inventory.dense_layers
        )
        widest = max((width for width in widths if width < vocabulary), default=4 * hidden)
        experts = max((moe.experts for moe in inventory.expert_layers), default=1)
        routing = getattr(config, "ffn_config", config)
        top_k = _first(
            routing, "num_experts_per_tok", "moe_top_k", "moe_topk", "top_k_experts", default=2
        )
        inner = max(
            (b.units[0].matrices[-1].matrix.inputs for b in inventory.expert_layers), default=0
        )
        routed = top_k * (hidden + 2 * inner) if inner else 0
        chunk = _TOKENS_PER_EXPERT * experts // top_k if inner else 512
        return cls(
            vocabulary=vocabulary,
            context=_first(config, "max_position_embeddings", "max_seq_len", default=0) or None,
            kv_dtype=dtype,
            kv_values=per_layer * (len(kinds) - kinds.count("linear_attention")),
            state_bytes=recurrent * 4 * 2 * hidden * 256,
            token_bytes=6 * (routed + 8 * hidden + 4 * widest),  # float32, and half again as slack
            top_k=top_k,
            heads=heads,
            head_size=head_size,
            scores_in_memory=bool(latent) or model.config._attn_implementation != "sdpa",
            prefill_tokens=min(max(chunk, 256), 4096),
        )

    @property
    def kv_bytes(self) -> int:
        """For each token."""
        return self.kv_values * self.kv_dtype.itemsize

    def step_bytes(self, tokens: int, logit_rows: int, context: int, rows: int = 1) -> int:
        """Activations of a step whose attention sees `rows` times `context` positions at once."""
        widened = rows * context * self.heads * self.head_size * 4 * 3
        scores = tokens * context * (12 * self.heads if self.scores_in_memory else 6)
        return tokens * self.token_bytes + logit_rows * self.vocabulary * 4 * 3 + widened + scores

    def least_bytes(self, context: int) -> int:
        """What one sequence of `context` tokens needs, in the smallest steps."""
        kept = context * self.kv_bytes + self.state_bytes
        return kept + self.step_bytes(LEAST_STEP_TOKENS, 1, context)

    def chunk_within(self, room: int, context: int, rows: int = 1) -> int:
        """The largest prefill chunk, up to the best one, whose step fits in `room`."""
        tokens = self.prefill_tokens
        while tokens > LEAST_STEP_TOKENS and self.step_bytes(tokens, rows, context, rows) > room:
            tokens //= 2
        return max(tokens, LEAST_STEP_TOKENS)
