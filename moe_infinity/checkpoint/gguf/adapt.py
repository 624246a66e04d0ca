"""Apply to a loaded model what a GGUF file says, and transformers' config has no setting for."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.models.mistral4.modeling_mistral4 import Mistral4Attention, Mistral4TopkRouter

from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.errors import CheckpointError

ROPE_FACTORS = "rope_freqs.weight"
# The frequencies that it divides, in each architecture that may have it.
ROPE_FREQUENCIES = {
    **dict.fromkeys(("llama", "granite", "granitemoe"), "inv_freq"),
    "gemma4": "full_attention_inv_freq",
}
_UNROTATED = 1e20  # a factor past this stands for infinity


def adapt(file: Gguf, model: Any) -> None:
    if ROPE_FACTORS in file.tensors:
        frequencies = getattr(model.model.rotary_emb, ROPE_FREQUENCIES[file.architecture])
        _divide(frequencies, file.tensors[ROPE_FACTORS].weight().read().float())
    if file.architecture == "gpt-oss":
        _split_gates(model)
    if file.architecture == "deepseek2":
        _adapt_deepseek(model)


def _divide(frequencies: Tensor, factors: Tensor) -> None:
    if factors.shape != frequencies.shape or not (factors > 0).all():
        raise CheckpointError(f"{ROPE_FACTORS} must be {len(frequencies)} positive numbers")
    frequencies.div_(factors).masked_fill_(factors > _UNROTATED, 0)


def _split_gates(model: Any) -> None:
    """gpt-oss's gates and ups alternate in transformers, and are apart in GGUF."""

    def apart(reference: Callable[[Tensor], Tensor], both: Tensor) -> Tensor:
        return reference(torch.stack(both.chunk(2, dim=-1), dim=-1).flatten(-2))

    for layer in model.model.layers:
        layer.mlp.experts._apply_gate = functools.partial(apart, layer.mlp.experts._apply_gate)


def _adapt_deepseek(model: Any) -> None:
    """Mistral's router and attention have the parameters of DeepSeek-V3's, so each can stand in."""
    config = model.config
    if config.temperature_scale:  # RoPE has its frequencies by now, so only attention reads these
        config.rope_parameters["llama_4_scaling_beta"] = config.temperature_scale
        config.rope_parameters["original_max_position_embeddings"] = config.temperature_length
    for layer in model.model.layers:
        attention = layer.self_attn
        for norm in filter(None, (attention.q_a_layernorm, attention.kv_a_layernorm)):
            norm.variance_epsilon = config.rms_norm_eps
        if config.temperature_scale:
            attention.__class__ = Mistral4Attention
        if config.mistral_router and hasattr(layer.mlp, "gate"):
            layer.mlp.gate.__class__ = Mistral4TopkRouter
