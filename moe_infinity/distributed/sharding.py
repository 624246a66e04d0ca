"""Divide dense layers among ranks: attention by heads, and feed-forwards by their inner width.

A block's first projections are cut by outputs and its last by inputs, so each rank's result is a
term of one sum. A block that cannot be cut that way runs whole on every rank, which is still exact.
"""

import enum
import fnmatch
import functools
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import LlamaConfig

from moe_infinity.checkpoint.matrices import DiskMatrix
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.errors import ConfigError
from moe_infinity.kernels.encodings import FLOAT_TYPES


class Cut(enum.Enum):
    """The values are transformers' names."""

    OUTPUTS = "colwise"
    INPUTS = "rowwise"
    GATHERED = "gathered"  # by outputs, and then put together again


# Families that have no tensor-parallel plan in transformers.
_PLANS = {
    "granitemoe": LlamaConfig.base_model_tp_plan,
    "bloom": {
        "h.*.self_attention.query_key_value": "colwise",
        "h.*.self_attention.dense": "rowwise",
        "h.*.mlp.dense_h_to_4h": "colwise",
        "h.*.mlp.dense_4h_to_h": "rowwise",
    },
}


def plan_cuts(model: Any, matrices: Mapping[str, DiskMatrix], size: int) -> dict[str, Cut]:
    """How to cut each of the linear layers that can be."""
    if size == 1:
        return {}
    config = model.config.get_text_config()
    _check_heads(config, size)
    plan = _PLANS.get(config.model_type) or config.base_model_tp_plan or {}

    def style(path: str) -> str:
        found = (how for pattern, how in plan.items() if fnmatch.fnmatch(path, f"*.{pattern}"))
        return next(found, "")

    def is_plain(path: str) -> bool:
        matrix = matrices[path].matrix if path in matrices else None
        return matrix is not None and matrix.encoding in FLOAT_TYPES and not matrix.transposed

    cuts: dict[str, Cut] = {}
    for block in {path.rpartition(".")[0] for path in matrices if style(path) == "rowwise"}:
        parameters = model.get_submodule(block).named_parameters(block)
        owners = {name.rpartition(".")[0] for name, _ in parameters}
        owners = {path for path in owners if not style(path).startswith("replicated")}
        if all(style(path) in ("colwise", "rowwise") and is_plain(path) for path in owners):
            cuts |= {path: Cut(style(path)) for path in owners}
    return cuts | ({"lm_head": Cut.GATHERED} if is_plain("lm_head") else {})


def _check_heads(config: Any, size: int) -> None:
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % size:
        sizes = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
        raise ConfigError(
            f"tensor_parallel_size {size} does not divide the model's {heads} key-value heads; "
            f"these would: {sizes}"
        )


def adapt_bloom(model: nn.Module, cuts: Mapping[str, Cut], ranks: Ranks) -> None:
    """Bloom's attention counts its heads, and is handed every head's ALiBi slopes."""

    def own_slopes(heads: int, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        own, alibi = ranks.share(heads), kwargs["alibi"].unflatten(0, (-1, heads))
        return args, kwargs | {"alibi": alibi[:, own.start : own.stop].flatten(0, 1)}

    attention: Any
    for path, attention in model.named_modules():
        if type(attention).__name__ == "BloomAttention" and f"{path}.dense" in cuts:
            hook = functools.partial(own_slopes, attention.num_heads)
            attention.register_forward_pre_hook(hook, with_kwargs=True)
            attention.num_heads //= ranks.size
