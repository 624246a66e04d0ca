"""Settings that several architectures have."""

import math
from typing import Any

import torch

from moe_infinity.checkpoint.gguf.architecture import Settings
from moe_infinity.checkpoint.gguf.keys import Keys
from moe_infinity.checkpoint.gguf.rope import rope_of

UNSTATED, SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN, SQRT_SOFTPLUS = range(5)  # of `expert_gating_func`


def layer_count(keys: Keys) -> int:
    """Without those that only draft tokens for speculative decoding."""
    layers = int(keys["block_count"] - keys.get("nextn_predict_layers", 0))
    if not 0 < layers <= len(keys.tensors):
        raise keys.refusal("block_count", f"it cannot have {layers} layers")
    return layers


def has(keys: Keys, part: str) -> bool:
    return any(part in name for name in keys.tensors)


def for_each_layer(keys: Keys, key: str) -> list[Any]:
    return keys.per_layer(key, layer_count(keys))


def heads(keys: Keys) -> int:
    """Of the first layer."""
    return int(for_each_layer(keys, "attention.head_count")[0])


def epsilon(keys: Keys) -> float:
    rms = "attention.layer_norm_rms_epsilon"
    return float(keys.get(rms) or keys.get("attention.layer_norm_epsilon") or keys[rms])


def basics(keys: Keys) -> Settings:
    is_narrow = any(x.span.size < 4 * math.prod(x.shape) for x in keys.tensors.values())
    return {
        "vocab_size": keys.tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": layer_count(keys),
        "hidden_size": keys["embedding_length"],
        "num_attention_heads": heads(keys),
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": epsilon(keys),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        "attention_bias": has(keys, "attn_q.bias") or has(keys, "attn_output.bias"),
        "dtype": torch.bfloat16 if is_narrow else torch.float32,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def head_dim(keys: Keys, suffix: str = "", partly_rotated: bool = False) -> int:
    usual = keys["embedding_length"] // heads(keys)
    size: int = keys.get(f"attention.key_length{suffix}", usual)
    keys.expect(f"attention.value_length{suffix}", size)
    if not partly_rotated:
        keys.expect(f"rope.dimension_count{suffix}", size)
    return size


def partial_rope(keys: Keys, size: int, rope: Settings, suffix: str = "") -> Settings:
    """transformers rounds the share of a head down."""
    key = f"rope.dimension_count{suffix}"
    if not 0 < (rotated := keys.get(key, size)) <= size:
        raise keys.refusal(key, f"a head has {size} features")
    return rope | {"partial_rotary_factor": min(1.0, (rotated + 0.01) / size)}


def unscaled(keys: Keys) -> None:
    """For a model whose RoPE has no scaling."""
    for key in ("rope.scaling.factor", "rope.scale_linear"):
        keys.expect(key, 1, 0)


def local_rope(keys: Keys) -> Settings:
    """Of sliding layers."""
    theta = keys.get("rope.freq_base_swa") or keys.get("rope.freq_base", 1e4)
    return {"rope_type": "default", "rope_theta": theta}


def decoder(keys: Keys, family: str, partly_rotated: bool = False) -> Settings:
    """Layers like Llama's. Those without attention have no KV heads."""
    size, rope = head_dim(keys, partly_rotated=partly_rotated), rope_of(keys)
    return {
        "model_type": family,
        "intermediate_size": keys.where_set("feed_forward_length", keys["embedding_length"]),
        "num_key_value_heads": keys.where_set("attention.head_count_kv", heads(keys)),
        "head_dim": size,
        "rope_parameters": partial_rope(keys, size, rope) if partly_rotated else rope,
    }


def experts(keys: Keys, count_as: str) -> Settings:
    return {count_as: keys["expert_count"], "num_experts_per_tok": keys["expert_used_count"]}


def routes_by_softmax(keys: Keys, normalised: bool = True) -> None:
    keys.expect("expert_weights_norm", normalised)
    keys.expect("expert_gating_func", SOFTMAX, UNSTATED, *[SOFTMAX_OF_CHOSEN] * normalised)


def routes_by_sigmoid(keys: Keys, normalised: bool | None = None) -> None:
    """With `normalised`, for a model that has no setting for that."""
    keys.expect("expert_gating_func", SIGMOID, UNSTATED)
    if normalised is not None:
        keys.expect("expert_weights_norm", normalised)


def width(keys: Keys, tensor: str) -> int:
    """A feed-forward layer's, which older files have no key for."""
    return next((x.shape[-1] for name, x in keys.tensors.items() if name.endswith(tensor)), 0)


def expert_widths(keys: Keys, shared_as: str | None = None) -> Settings:
    shared = {shared_as: width(keys, "ffn_down_shexp.weight")} if shared_as else {}
    return {"moe_intermediate_size": width(keys, "ffn_down_exps.weight"), **shared}


def shared_experts(keys: Keys) -> int:
    """So many of the others' width."""
    return width(keys, "ffn_down_shexp.weight") // width(keys, "ffn_down_exps.weight")


def weights_scale(keys: Keys) -> float:
    return float(keys.get("expert_weights_scale") or 1)


def layers_with(keys: Keys, tensor: str, kind: Any = True, otherwise: Any = False) -> list[Any]:
    names = (f"blk.{layer}.{tensor}" for layer in range(layer_count(keys)))
    return [kind if name in keys.tensors else otherwise for name in names]


def mlp_layers(keys: Keys) -> Settings:
    return {"mlp_layer_types": layers_with(keys, "ffn_down_exps.weight", "sparse", "dense")}


def flagged(keys: Keys, key: str, flags: list[bool]) -> list[bool]:
    """Flags for each layer that the tensors imply, and the file may repeat."""
    if keys.file.get(key) is not None and [*map(bool, for_each_layer(keys, key))] != flags:
        raise keys.refusal(key, "its tensors or its other keys say otherwise")
    return flags


def sliding(keys: Keys, period: int = 2, full_first: bool = False) -> Settings:
    """The pattern has a flag for each layer, or is a period with one full layer."""
    key, layers = "attention.sliding_window_pattern", layer_count(keys)
    if isinstance(keys.file.get(key), list):
        slides = keys.per_layer(key, layers)
    else:
        period = keys.get(key, period)
        slides = [not period or (layer + (not full_first)) % period for layer in range(layers)]
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": keys["attention.sliding_window"],
    }


def of_kind(keys: Keys, key: str, kinds: list[str], kind: str) -> Any:
    """A key's one value in the layers of that kind; or else the first layer's."""
    values = for_each_layer(keys, key)
    own = {value for value, each in zip(values, kinds, strict=True) if each == kind}
    if len(own) > 1:
        raise keys.refusal(key, f"it must be the same for all layers of {kind}")
    return own.pop() if own else values[0]


def groups(keys: Keys, count_as: str = "n_group") -> Settings:
    count, used = (keys.get(f"expert_group_{x}") or 1 for x in ("count", "used_count"))
    if used > count or keys["expert_count"] % count:
        raise keys.refusal("expert_group_count", f"{used} equal groups cannot be chosen of those")
    return {count_as: count, "topk_group": used}


def grouped_experts(keys: Keys) -> Settings:
    """As DeepSeek-V3 has them."""
    return {
        **experts(keys, "n_routed_experts"),
        **groups(keys),
        **expert_widths(keys),
        "n_shared_experts": shared_experts(keys),
        "first_k_dense_replace": layers_with(keys, "ffn_down_exps.weight").count(False),
        "routed_scaling_factor": weights_scale(keys),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
    }


def swiglu_limit(keys: Keys, shared_too: bool = True) -> Settings:
    limit = keys.get("swiglu_clamp_exp", 0)
    keys.expect("swiglu_clamp_shexp", limit * shared_too)
    return {"swiglu_limit": limit or math.inf}


def swiglu_limits(keys: Keys, key: str) -> list[float]:
    """Of each layer; 0 for none."""
    return [0.0] * layer_count(keys) if keys.file.get(key) is None else for_each_layer(keys, key)


def zeros(module: Any, name: str) -> torch.Tensor:
    return torch.zeros(getattr(module, name).shape)
