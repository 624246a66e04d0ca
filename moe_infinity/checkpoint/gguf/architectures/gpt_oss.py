"""OpenAI's gpt-oss."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_infinity.checkpoint.gguf.architecture import Architecture, Settings
from moe_infinity.checkpoint.gguf.architectures.common import (
    decoder,
    experts,
    routes_by_softmax,
    sliding,
    width,
)
from moe_infinity.checkpoint.gguf.changes import (
    STACKED_EXPERTS,
    transposed,
)
from moe_infinity.checkpoint.gguf.file import Gguf
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.gguf.rope import rope_of


def _gpt_oss(keys: Keys) -> Settings:
    routes_by_softmax(keys)
    rope = rope_of(keys, truncate=False)
    keys.expect("rope.freq_base_swa", rope["rope_theta"])
    own = {"intermediate_size": width(keys, "ffn_down_exps.weight"), "rope_parameters": rope}
    return decoder(keys, "gpt_oss") | experts(keys, "num_local_experts") | sliding(keys) | own


def _split_gates(_: Gguf, model: Any) -> None:
    """Its gates and ups alternate in transformers, and are apart in GGUF."""

    def apart(reference: Callable[[Tensor], Tensor], both: Tensor) -> Tensor:
        return reference(torch.stack(both.chunk(2, dim=-1), dim=-1).flatten(-2))

    for layer in model.model.layers:
        layer.mlp.experts._apply_gate = functools.partial(apart, layer.mlp.experts._apply_gate)


ARCHITECTURES = {
    "gpt-oss": Architecture(_gpt_oss, changes={STACKED_EXPERTS: transposed}, adapt=_split_gates)
}
