"""From a GGUF file's `rope.*` keys to transformers' `rope_parameters`."""

from typing import Any

from moe_infinity.checkpoint.gguf.keys import Keys

_YARN = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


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
