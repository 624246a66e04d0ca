"""The headers of GLM-5 in 4 bits, on a file whose 400 GB of weights are a hole."""

import math

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

HIDDEN, EXPERTS, VOCABULARY = 6144, 256, 154880
KEYS = {
    "context_length": 202752,
    "embedding_length": HIDDEN,
    "feed_forward_length": 12288,
    "leading_dense_block_count": 3,
    "vocab_size": VOCABULARY,
    "expert_count": EXPERTS,
    "expert_used_count": 8,
    "expert_shared_count": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_feed_forward_length": 2048,
    "expert_weights_scale": 2.5,
    "expert_weights_norm": True,
    "rope.dimension_count": 64,
    "rope.freq_base": 1e6,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.head_count": 64,
    "attention.head_count_kv": 1,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.key_length_mla": 256,
    "attention.value_length_mla": 256,
    "attention.q_lora_rank": 2048,
    "attention.kv_lora_rank": 512,
    "attention.indexer.head_count": 32,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
}
ATTENTION = {
    "attn_norm": (HIDDEN,),
    "attn_q_a": (2048, HIDDEN),
    "attn_q_a_norm": (2048,),
    "attn_q_b": (64 * 256, 2048),
    "attn_kv_a_mqa": (576, HIDDEN),
    "attn_kv_a_norm": (512,),
    "attn_k_b": (64, 512, 192),
    "attn_v_b": (64, 256, 512),
    "attn_output": (HIDDEN, 64 * 256),
    "indexer.attn_q_b": (32 * 128, 2048),
    "indexer.attn_k": (128, HIDDEN),
    "indexer.k_norm": (128,),
    "indexer.k_norm.bias": (128,),
    "indexer.proj": (32, HIDDEN),
    "ffn_norm": (HIDDEN,),
}


def _mlp(suffix, inner, *experts):
    shapes = {"gate": (inner, HIDDEN), "up": (inner, HIDDEN), "down": (HIDDEN, inner)}
    return {f"ffn_{name}{suffix}": (*experts, *shape) for name, shape in shapes.items()}


def _shapes(layers):
    moe = {"ffn_gate_inp": (EXPERTS, HIDDEN), "exp_probs_b.bias": (EXPERTS,)}
    moe |= _mlp("_exps", 2048, EXPERTS) | _mlp("_shexp", 2048)
    yield from dict.fromkeys(("token_embd", "output"), (VOCABULARY, HIDDEN)).items()
    yield "output_norm", (HIDDEN,)
    for layer in range(layers):
        for name, shape in (ATTENTION | (moe if layer >= 3 else _mlp("", 12288))).items():
            yield f"blk.{layer}.{name}", shape


def write_huge(path, layers=78, kind=Type.Q4_K):
    writer, total = gguf.GGUFWriter(path, "glm-dsa"), 0
    for key, value in (KEYS | {"block_count": layers}).items():
        add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
        add[type(value)](f"glm-dsa.{key}", value)
    for name, shape in _shapes(layers):
        is_small = len(shape) == 1 or name.endswith(("gate_inp", "proj"))
        own = Type.F32 if is_small else Type.Q5_0 if shape[-1] % 256 else kind
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, own))
        name += "" if name.endswith(".bias") else ".weight"
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, own)
        total += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(file.seek(0, 2), writer.data_alignment) + total)
    return path
