"""What a GGUF file calls each of transformers' parameters.

The gguf package knows most names, for all architectures at once, so it may offer several. A file
has only one of those. In the tables here, `|` parts the forms that a file may have a parameter in,
`+` the tensors of one form, and `/` begins a name that is outside the layers.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping

import gguf

_OUTSIDE_LAYERS = {
    "embed_tokens": "token_embd",
    "lm_head": "output|token_embd",
    "norm": "output_norm",
}
_IN_LAYERS = {
    "post_attention_layernorm": "post_attention_norm|ffn_norm",
    "self_attn.q_proj": "attn_q|attn_qkv",
    "self_attn.k_proj": "attn_k|attn_qkv",
    "self_attn.v_proj": "attn_v|attn_qkv",
    "self_attn.kv_b_proj": "attn_k_b+attn_v_b+attn_kv_b|attn_k_b+attn_v_b|attn_kv_b",
    "linear_attn.in_proj_qkvz": "attn_qkv+attn_gate|ssm_in",
    "linear_attn.in_proj_qkv": "attn_qkv|attn_qkv_gate",
    "linear_attn.in_proj_z": "attn_gate|attn_qkv_gate",
    "linear_attn.in_proj_b": "ssm_beta|ssm_beta_alpha",
    "linear_attn.in_proj_a": "ssm_alpha|ssm_beta_alpha",
    "gate": "ffn_gate_inp",
    "router": "ffn_gate_inp",
    "gate_up_proj": "ffn_gate+ffn_up",
    "experts.gate_up_proj": "ffn_gate_exps+ffn_up_exps|ffn_gate_up_exps",
    "experts.gate_up_proj_bias": "ffn_gate_exps.bias+ffn_up_exps.bias|ffn_gate_up_exps.bias",
    "experts.up_proj": "ffn_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "shared.gate_up_proj": "ffn_gate_shexp+ffn_up_shexp",
    "shared.input_linear": "ffn_gate_shexp+ffn_up_shexp|ffn_up_shexp",
    "shared.output_linear": "ffn_down_shexp",
    **{f"shared.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_BY_LAST_PART = {
    "e_score_correction_bias": "exp_probs_b.bias|exp_probs_b",
    "expert_bias": "exp_probs_b.bias",
    "dt_bias": "ssm_dt.bias",
}
_PARAMETER = re.compile(
    r"(?:model\.|transformer\.)?(?:language_model\.)?(?:(?:layers|blocks)\.(\d+)\.)?(.*?)(\.weight|\.bias|)"
)
_FEED_FORWARD = re.compile(r"^(mlp|block_sparse_moe|feed_forward|mixer)\.")


@functools.cache
def _known() -> dict[str, list[str]]:
    """By what follows the layer's number."""
    known = defaultdict(list)
    for tensor, names in gguf.TensorNameMap.block_mappings_cfg.items():
        if (stem := gguf.TENSOR_NAMES[tensor]).startswith("blk."):
            for name in names:
                known[name.partition("{bid}.")[2]].append(stem.partition("{bid}.")[2])
    return known


def names_of(parameter: str, own: Mapping[str, str]) -> list[list[str]]:
    """The tensors of each form that a file may have it in, the preferred first. `own` is the
    architecture's table."""
    found = _PARAMETER.fullmatch(parameter)
    assert found is not None
    layer, whole, leaf = found.groups()
    name = re.sub(r"^shared_(experts?|mlp)\.", "shared.", _FEED_FORWARD.sub("", whole))
    name = whole if whole == "mixer.norm" else name  # a scan's, and not its layer's
    table = {**(_IN_LAYERS if layer else _OUTSIDE_LAYERS), **own}
    if listed := table.get(name) or _BY_LAST_PART.get(name.rpartition(".")[2]):
        forms = listed.split("|")
    else:
        forms = list(dict.fromkeys(_known().get(whole, ()))) if layer else []

    def tensor(stem: str, suffix: str) -> str:
        is_outside = not layer or stem.startswith("/")
        return (stem.lstrip("/") if is_outside else f"blk.{layer}.{stem}") + suffix

    suffixes = [leaf] if leaf else [".weight", ""]
    return [[tensor(x, suffix) for x in form.split("+")] for form in forms for suffix in suffixes]
