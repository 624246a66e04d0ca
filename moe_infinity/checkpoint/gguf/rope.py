"""From a GGUF file's `rope.*` keys to transformers' `rope_parameters`."""

from typing import Any

from torch import Tensor

from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.errors import CheckpointError

ROPE_FACTORS = "rope_freqs.weight"
_UNROTATED = 1e20  # a factor past this stands for infinity
_YARN = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


def divide_frequencies(frequencies: Tensor, factors: Tensor) -> None:
    """Where only a part of a head rotates, ones may follow its factors."""
    factors, rest = factors.flatten().tensor_split([len(frequencies)])
    if len(factors) < len(frequencies) or not (factors > 0).all() or (rest != 1).any():
        raise CheckpointError(f"{ROPE_FACTORS} must be {len(frequencies)} positive numbers")
    frequencies.div_(factors).masked_fill_(factors > _UNROTATED, 0)


def rope_of(keys: Keys, truncate: bool = True) -> dict[str, Any]:
    """Older files have a factor and no type. `truncate` is YaRN's, if the file does not say."""
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 1e4)}
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))
    keys.expect("rope.scale_linear", factor)
    if kind not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", "only linear and yarn are supported")
    if kind == "none" or not factor:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "linear":
        return rope
    keys.expect("rope.scaling.yarn_ext_factor", 1, -1)
    given = {ours: keys.get(f"rope.scaling.{key}") for key, ours in _YARN.items()}
    original = keys.get("rope.scaling.original_context_length") or keys["context_length"]
    return rope | {
        "original_max_position_embeddings": original,
        "truncate": keys.get("rope.scaling.yarn_truncate", truncate),
        **{name: value for name, value in given.items() if value},
    }
