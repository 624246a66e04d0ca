"""Tiny random checkpoints of any family, in the layout that the hub has them in.

No size is a multiple of a vector, so every kernel's edge is met.
"""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moe_infinity.hf.load.wrappers import auto_class

VOCABULARY = 259
LAYERS = 4
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# Whichever of these a family's config has.
SMALL = {
    "vocab_size": VOCABULARY,
    **_each(44, "hidden_size d_model n_embd word_embed_proj_dim"),
    **_each(53, "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size"),
    **_each(53, "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size"),
    "shared_experts_intermediate_size": 37,
    **_each(2, "swa_num_attention_heads swa_num_key_value_heads"),
    **_each(22, "swa_head_dim hc_lowrank indexer_head_dim"),
    "indexer_budget": 24,
    **_each(37, "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size"),
    **_each(37, "shared_intermediate_size moe_shared_expert_intermediate_size"),
    **_each(LAYERS, "num_hidden_layers num_layers n_layer n_layers num_decoder_layers"),
    **_each(LAYERS, "encoder_layers decoder_layers"),
    **_each(2, "num_attention_heads num_heads n_head n_heads"),
    **_each(2, "encoder_attention_heads decoder_attention_heads"),
    "num_key_value_heads": 1,
    **_each(22, "head_dim d_kv"),
    **_each(8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok moe_topk moe_k top_k_experts n_group"),
    "topk_group": 1,
    "first_k_dense_replace": 1,
    **_each(14, "kv_lora_rank q_lora_rank"),
    "qk_rope_head_dim": 6,
    **_each(10, "qk_nope_head_dim v_head_dim"),
    **_each(12, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    **_each(2, "linear_num_key_heads linear_num_value_heads linear_num_heads"),
    "index_n_heads": 24,  # with few, many scores are zero, and ties fall as they may
    "index_head_dim": 12,
    "index_topk": 24,  # fewer than the longest prompts have
    **_each(512, "max_position_embeddings n_positions max_seq_len"),
    **_each(0, "pad_token_id decoder_start_token_id"),
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW = 7  # shorter than the tests' prompts
_MLA = {"num_key_value_heads": 2, "head_dim": 6}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 22, "mamba_d_state": 6, "mamba_chunk_size": 8}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_GROUPS = {"num_expert_group": 2, "num_experts_per_token": 2}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
SPECIAL = {
    "mixtral": {"sliding_window": WINDOW},
    "phimoe": {"sliding_window": WINDOW},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2},
    "qwen3_moe": {"head_dim": 22},
    "granitemoe": {"residual_multiplier": 0.5, "logits_scaling": 2.0, "tie_word_embeddings": True},
    "granitemoehybrid": _MAMBA | _HYBRID,
    "bailing_hybrid": _HYBRID | _GROUPS,
    "kimi_linear": _HYBRID | _GROUPS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 22, "n_groups": 2, "ssm_state_size": 6},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "deepseek_v4": {"o_groups": 2, "o_lora_rank": 10},
    "dots1": {"n_shared_experts": 1},
    "gemma4_text": {
        "enable_moe_block": True,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 6,
        "global_head_dim": 24,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
    },
    "inkling2_text": {"unpadded_vocab_size": VOCABULARY},
    "inkling2_loop_text": {"unpadded_vocab_size": VOCABULARY},
    "kolibri1_1": {
        "head_dim": 16,
        "index_head_dim": 16,
        "index_num_heads": 1,
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
    },
    "qwen4_exp_text": {
        "ple_layer_ids": [2],
        "ple_embed_dim": 32,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 2,
        "indexer_n_heads": 24,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 22,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "dots3_note": _each({"adapter_out_dim": 44}, "vision_config audio_config"),
    "dots3_note_text": {
        **_each(2, "swa_num_attention_heads swa_num_key_value_heads"),
        **_each(14, "swa_kv_lora_rank swa_q_lora_rank"),
        **_each(10, "swa_qk_nope_head_dim swa_v_head_dim"),
        "swa_head_dim": 16,
    },
    "glm5_next_text": {
        **_each(0, "qk_rope_head_dim head_dim"),
        "layer_types": ["linear_attention", "indexed_attention"] * 2,
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
        "indexer_types": ["full"] * 4,
        "index_kpool": 3,
    },
    "glm4v_moe_text": {"hidden_size": 48, "rope_parameters": _SECTIONS},
    "qwen3_vl_moe_text": {"rope_parameters": _SECTIONS},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_n_heads": 1,
        "index_head_dim": 22,
        "index_block_size": 4,
        "index_topk_blocks": 5,
    },
    "mistral4": {"head_dim": 16},
    "muse_spark_text": {"moe_hidden_size": 22, "qk_scale_factor": 1.0},
    "step3p5": {
        "share_expert_dim": 37,
        "num_sliding_attention_heads": 4,
        "sliding_window": WINDOW,
        "layer_types": ["full_attention", "sliding_attention"] * 2,
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    },
    "zaya": {"num_experts_per_tok": 1},
    "t5": {"decoder_start_token_id": 0},
    "gptj": {"rotary_dim": 10},
    "llama4_text": {"attention_chunk_size": WINDOW, "floor_scale": 16},
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {
            "hidden_size": 44,
            "ffn_hidden_size": 37,
            "moe_num_experts": 8,
            "moe_top_k": 2,
        },
    },
    "switch_transformers": {
        "expert_capacity": 3,
        "num_sparse_encoder_layers": 2,
        "num_sparse_decoder_layers": 2,
    },
    "nllb-moe": {
        "encoder_sparse_step": 2,
        "decoder_sparse_step": 2,
        "moe_eval_capacity_token_fraction": 0.3,
    },
}


# Those that transformers has only as multimodal models, or that are published as such.
WRAPPERS = ["glm4v_moe", "glm5_next", "kimi_k25", "minimax_m3_vl", "mistral_large4", "muse_spark"]
WRAPPERS += ["qwen3_vl_moe", "step3p7"]
# Other forms of some families, by a name for the tests: the family, and its settings.
VARIANTS = {
    "gemma4-26b": (
        "gemma4_text",
        {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
        | {"attention_k_eq_v": True, "final_logit_softcapping": 3.0},
    ),
    "glm-shared-indexer": ("glm_moe_dsa", {"indexer_types": ["full", "shared"] * 2}),
    "deepseek-v4-short": (  # in which every kind of layer has entries to see, and to leave out
        "deepseek_v4",
        {"compress_ratios": [0, 4, 128, 4], "compress_rate_hca": 12, "index_topk": 5}
        | {"num_hash_layers": 2, "swiglu_limit": 1.5},
    ),
    "minimax-m3-by-head": ("minimax_m3_vl_text", {"num_key_value_heads": 2, "index_n_heads": 2}),
    "nemotron-latent": ("nemotron_h", {"moe_latent_size": 32}),
}


_WIDER = {44: 128, 53: 192, 37: 64, 22: 64, 14: 64}  # whole blocks, which a store packs


def _widened(value):
    if isinstance(value, dict):
        return {key: _widened(each) for key, each in value.items()}
    return _WIDER.get(value, value) if isinstance(value, int) else value


_NO_CHOICES = {
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(4, "num_experts_per_tok num_experts_per_token moe_topk moe_k moe_top_k top_k_experts"),
    "topk_group": 2,
    "expert_capacity": 512,
    "moe_eval_capacity_token_fraction": 1.0,
    **_each(480, "index_topk indexer_budget index_topk_blocks"),
    "rms_norm_eps": 1e-3,  # or the norm of a recurrent head's small output is its sign
}
_FIXED_TOP_K = {"switch_transformers": 1, "zaya": 1, "nllb-moe": 2, "phimoe": 2}


def _without_choices(settings, family):
    """Every token goes to every expert, and sees every key. So logits are a continuous function
    of the activations, where rounding would otherwise tip a close choice."""
    count = _FIXED_TOP_K.get(family, 4)
    changed = {key: count if value == 4 else value for key, value in _NO_CHOICES.items()}
    return {
        key: _without_choices(value, family) if isinstance(value, dict) else changed.get(key, value)
        for key, value in settings.items()
    }


def _tower(config, text):
    sizes = {
        **_each(1, "depth num_hidden_layers"),
        **_each(2, "num_heads num_attention_heads"),
        **_each(32, "hidden_size intermediate_size projection_intermediate_size"),
        **_each(32, "vision_output_dim projector_input_dim projector_output_dim"),
        **_each(text.hidden_size, "out_hidden_size"),
        "head_dim": 16,
        "layer_types": None,
        "deepstack_visual_indexes": [0],
    }
    if "depths" in getattr(config, "__dict__", ()):  # its sizes are tied to each other
        return {"out_hidden_size": text.hidden_size}
    return config and {key: sizes.get(key, value) for key, value in config.to_dict().items()}


def tiny_config(family, wide=False, choosing=True, **overrides):
    if family in VARIANTS:
        family, settings = VARIANTS[family]
        overrides = settings | overrides
    kind, sized = transformers.CONFIG_MAPPING[family], _widened if wide else dict
    if "text_config" in kind.sub_configs:
        text = tiny_config(kind().text_config.model_type, wide, choosing, **overrides)
        towers = {
            x: _tower(getattr(kind(), x), text) for x in kind.sub_configs if family in WRAPPERS
        }
        return kind(**towers | {"text_config": text.to_dict()} | sized(SPECIAL.get(family, {})))
    usual = kind().to_dict()
    small = {key: value for key, value in SMALL.items() if key in usual}
    if usual.get("sliding_window"):
        small["sliding_window"] = WINDOW
    if "kv_lora_rank" in usual:
        small |= {key: value for key, value in _MLA.items() if key in usual}
    settings = sized(small | SPECIAL.get(family, {}))
    if not choosing:
        settings = _without_choices(dict.fromkeys(usual.keys() & _NO_CHOICES) | settings, family)
    return kind(**settings | overrides)


def tiny_model(family, seed=0, gain=1.2, **overrides):
    """Weights large enough that every expert, bias and norm moves the logits."""
    torch.manual_seed(seed)
    config = tiny_config(family, **overrides)
    model = auto_class(config).from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                size = min(parameter.shape[-2:])
                parameter.normal_(std=gain * size**-0.5 if size > 20 else 0.2)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.7, 1.3)
            if name.endswith("tid2eid"):
                buffer.copy_(
                    torch.rand(len(buffer), config.n_routed_experts).topk(buffer.shape[1])[1]
                )
    return model


def save_tiny(folder, family, dtype=torch.float32, save=None, seed=0, **overrides):
    tiny_model(family, seed, **overrides).to(dtype).save_pretrained(folder, **save or {})
    return folder


def load_reference(folder, dtype=torch.float32, **options):
    """transformers' plainest code, in float32: the oracle."""
    config = transformers.AutoConfig.from_pretrained(folder)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"} | options
    return auto_class(config).from_pretrained(folder, dtype=dtype, use_kernels=False, **options)


def byte_tokenizer(byte_fallback=False):
    """One token for each byte, so that most characters are split across tokens."""
    alphabet = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(
        models.BPE(
            {token: at for at, token in enumerate(alphabet)}, [], byte_fallback=byte_fallback
        )
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = (
        decoders.Sequence([decoders.ByteLevel()]) if byte_fallback else decoders.ByteLevel()
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def save_byte_tokenizer(folder, byte_fallback=False):
    byte_tokenizer(byte_fallback).save_pretrained(folder)
    return folder
