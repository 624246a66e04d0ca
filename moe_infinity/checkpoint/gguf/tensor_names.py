"""What a GGUF file calls each of transformers' parameters."""

import re

# `|` parts the forms that a file may have it in, and `+` the tensors of one form.
_OUTSIDE_LAYERS = {
    "embed_tokens": "token_embd",
    "lm_head": "output|token_embd",
    "norm": "output_norm",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm|ffn_norm",
    "self_attn.q_proj": "attn_q|attn_qkv",
    "self_attn.k_proj": "attn_k|attn_qkv",
    "self_attn.v_proj": "attn_v|attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_k_b+attn_v_b+attn_kv_b|attn_k_b+attn_v_b|attn_kv_b",
    "linear_attn.in_proj_qkvz": "attn_qkv+attn_gate|ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.in_proj_qkv": "attn_qkv|attn_qkv_gate",
    "linear_attn.in_proj_z": "attn_gate|attn_qkv_gate",
    "linear_attn.in_proj_b": "ssm_beta|ssm_beta_alpha",
    "linear_attn.in_proj_a": "ssm_alpha|ssm_beta_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "gate": "ffn_gate_inp",
    "router": "ffn_gate_inp",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "experts.gate_up_proj": "ffn_gate_exps.weight+ffn_up_exps.weight|ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_exps.bias+ffn_up_exps.bias|ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "shared_expert.gate_proj": "ffn_gate_shexp",
    "shared_expert.up_proj": "ffn_up_shexp",
    "shared_expert.down_proj": "ffn_down_shexp",
    "shared_expert_gate": "ffn_gate_inp_shexp",
    "shared_mlp.input_linear": "ffn_gate_shexp+ffn_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    # Gemma 4
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_PARAMETER = re.compile(
    r"(?:model\.)?(?:layers\.(\d+)\.)?(?:mlp\.|block_sparse_moe\.)?(.*?)(\.weight|\.bias|)"
)


def names_of(parameter: str) -> list[list[str]]:
    """The tensors of each form that a file may have it in, the preferred first."""
    found = _PARAMETER.fullmatch(parameter.replace("shared_experts", "shared_expert"))
    assert found is not None
    layer, name, leaf = found.groups()
    prefix, table = (f"blk.{layer}.", _IN_LAYERS) if layer else ("", _OUTSIDE_LAYERS)
    forms = table[name].split("|") if name in table else []
    return [[prefix + each + leaf for each in form.split("+")] for form in forms]
