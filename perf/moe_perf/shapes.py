"""A few layers of random weights at a real model's widths, in its real file format.

They have Granite's tokenizer. A real vocabulary's output head would outweigh so few layers.
"""

import hashlib
import json
import logging
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from moe_infinity.config import cache_folder
from moe_perf import llama_build
from moe_perf.workloads import DEFAULT_MODEL

log = logging.getLogger(__name__)

COMMON: dict[str, Any] = {
    "num_hidden_layers": 4,
    "vocab_size": 49216,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
}
# Those of the default model.
GRANITE: dict[str, Any] = {
    "num_hidden_layers": 24,
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": True,
}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 1}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    # The defaults are the real model's. It has twice as many experts.
    "qwen3-next": {"model_type": "qwen3_next", "num_experts": 256},
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2",
        **_LATENT,
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 1536,  # it has none, but llama.cpp knows that by its 27 layers
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
        "n_group": 1,
        "topk_group": 1,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_local_experts": 32},
    "glm-4.7-flash": {
        "model_type": "glm4_moe_lite",
        **_LATENT,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
    },
    "nemotron-3-nano": {
        "model_type": "nemotron_h",
        "layers_block_type": ["mamba", "moe", "mamba", "attention", "moe"],
        "num_hidden_layers": 5,
        "hidden_size": 2688,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
    # The defaults are DeepSeek-V4-Flash's, whose experts come in MXFP4.
    "deepseek-v4": {
        "model_type": "deepseek_v4",
        "n_routed_experts": 192,
        "compress_ratios": [4, 128, 4, 128],
        "num_hash_layers": 1,
    },
    # The defaults are the real model's. It has twice as many experts, and 3 dense layers in 78.
    "glm-5": {"model_type": "glm_moe_dsa", "n_routed_experts": 128, "first_k_dense_replace": 0},
    "qwen3.8-flash-next": {
        "model_type": "qwen4_exp_text",
        "hidden_size": 2560,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "num_experts": 512,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "output_gate_type": "sigmoid",
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ple_embed_dim": 2560,
        "ngram_vocab_size_base": 20_000,  # a thousandth
    },
    "gemma-4-26b-a4b": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 12,
        "vocab_size": 49174,  # what the converter would cut the embedding to
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
}
# In floats these would not fit in memory, so they always come as GGUF.
USUAL_GGUF = {"deepseek-v4": "MXFP4_MOE"}
USUAL_GGUF |= dict.fromkeys(("glm-5", "qwen3.8-flash-next", "gemma-4-26b-a4b"), "Q4_K_M")
_SPREAD = 0.01  # of weights. The embedding's is 1, so that routing follows the token.
_POOL = 1 << 24  # drawing billions of numbers takes far longer than writing them
_QUANTISED_EXPERTS = 4  # which are then repeated, as the I-quants take a minute for 100M weights
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"


def _written_once(name: str, write: Callable[[Path], None]) -> Path:
    folder = cache_folder() / "shapes" / name
    if not folder.exists():
        log.info("Writing %s", folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            write(Path(scratch) / name)
            (Path(scratch) / name).rename(folder)
    return folder


def shape_folder(name: str) -> Path:
    """Its checkpoint."""

    def write(folder: Path) -> None:
        write_shape(folder, **COMMON | SHAPES[name])
        AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)

    return _written_once(name, write)


def granite_folder(sizes: dict[str, Any]) -> Path:
    """Random weights with no tokenizer."""

    def write(folder: Path) -> None:
        model, _ = random_model("granitemoe", **sizes)
        # The head is the embedding, so tokens would repeat unless the experts outweigh it.
        model.tie_weights()
        model.model.norm.weight.data[::2] = -1
        for layer in model.model.layers:
            layer.block_sparse_moe.experts.down_proj.data *= 128
        model.save_pretrained(folder)

    return _written_once(f"granite-{hashlib.sha256(repr(sizes).encode()).hexdigest()[:8]}", write)


def shape_gguf(name: str, kind: str) -> Path:
    """The same in one of llama.cpp's quantisations, which is written once."""
    path, sizes = cache_folder() / "shapes" / f"{name}-{kind}.gguf", COMMON | SHAPES[name]
    if not path.exists():
        count = next(key for key in _EXPERT_COUNTS if key in sizes)
        used = "top_k_experts" if "top_k_experts" in sizes else "num_experts_per_tok"
        top_k = getattr(AutoConfig.for_model(**sizes), used)
        few: dict[str, Any] = sizes | {count: _QUANTISED_EXPERTS, used: 1}
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            folder, floats, quantised, whole = (Path(scratch, x) for x in "abcd")
            write_shape(folder, **few)
            AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
            llama_build.convert([folder, "--outtype", "bf16", "--outfile", floats])
            llama_build.quantise(floats, quantised, kind)
            repeat_experts(quantised, whole, sizes[count], top_k)
            whole.rename(path)
    return path


def repeat_experts(source: Path, target: Path, experts: int, top_k: int) -> None:
    """Copy a GGUF file with more experts, and with random routers for them."""
    reader, draw = gguf.GGUFReader(source), np.random.default_rng(0)
    family = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, family)
    counts = {f"{family}.expert_count": experts, f"{family}.expert_used_count": top_k}
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, counts.get(key, field.contents()), *field.types)

    def widened(tensor: Any) -> tuple[Any, tuple[int, ...], Any]:
        """Values, the shape that they fill by repeating, and their type."""
        data, part = tensor.data, tensor.name.split(".")[-2]
        shape = experts, *data.shape[1:]
        if tensor.name.endswith("ffn_gate_inp.weight"):
            shape = experts, int(tensor.shape[0])
            return _SPREAD * draw.standard_normal(shape, np.float32), shape, None
        if part == "ffn_gate_tid2eid":  # each token's experts
            data = draw.random((len(data), experts)).argsort()[:, :top_k].astype(np.int32)
        is_by_expert = part.endswith("_exps") or part == "exp_probs_b"
        return data, shape if is_by_expert else data.shape, tensor.tensor_type

    tensors = [widened(tensor) for tensor in reader.tensors]
    for tensor, (data, shape, kind) in zip(reader.tensors, tensors, strict=True):
        size = math.prod(shape) * data.itemsize
        writer.add_tensor_info(tensor.name, shape, data.dtype, size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for data, shape, _ in tensors:
        writer.write_tensor_data(np.resize(data, shape))
    writer.close()


@torch.no_grad()
def random_model(model_type: str, **sizes: Any) -> tuple[Any, dict[str, torch.Size]]:
    """And the shapes of the weights that are left out, to be written as MXFP4."""
    config, in_mxfp4 = AutoConfig.for_model(model_type, **sizes), model_type == "gpt_oss"
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for module in model.to_empty(device="cpu").modules():
        if module._non_persistent_buffers_set:  # such as RoPE's, which no state dict has
            model._init_weights(module)
    torch.manual_seed(0)
    pool, stacked = torch.randn(2 * _POOL).mul_(_SPREAD).bfloat16(), {}
    for name, x in model.state_dict().items():
        if in_mxfp4 and x.ndim == 3:
            stacked[name] = x.shape
            model.get_parameter(name).data = x.new_zeros(1)
        elif "tid2eid" in name:
            x.copy_(torch.rand(len(x), config.n_routed_experts).argsort()[:, : x.shape[1]])
        elif not x.is_floating_point():  # the constants that hash n-grams
            model._init_weights(model.get_submodule(name.rpartition(".")[0]))
        elif "norm" in name or name.endswith(("scale", "scalar")):
            x.fill_(1)
        else:
            for part in x.view(-1).split(_POOL):
                part.copy_(pool[int(torch.randint(_POOL, ())) :][: len(part)])
    model.get_input_embeddings().weight.div_(_SPREAD)
    return model, stacked


def write_shape(folder: Path, model_type: str, **sizes: Any) -> None:
    model, stacked = random_model(model_type, **sizes)
    model.save_pretrained(folder)
    if stacked:
        _put_mxfp4(folder, stacked)
    if model_type == "deepseek_v4":
        _put_deepseek_s_mxfp4(folder)


def _mxfp4(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Blocks and their scales."""
    groups = *shape[:-1], shape[-1] // 32
    words = torch.randint(-(1 << 63), (1 << 63) - 1, (*groups, 2))
    return words.view(torch.uint8), torch.randint(118, 121, groups, dtype=torch.uint8)


def _put_mxfp4(folder: Path, stacked: dict[str, torch.Size]) -> None:
    tensors = load_file(folder / "model.safetensors")
    for name, (experts, inputs, outputs) in stacked.items():
        del tensors[name]
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = _mxfp4(experts, outputs, inputs)
    _replace(folder, tensors, {"quant_method": "mxfp4"})


def _put_deepseek_s_mxfp4(folder: Path) -> None:
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        blocks, scales = _mxfp4(*tensors[name].shape)
        tensors[name] = blocks.flatten(1).view(torch.int8)
        tensors[name.replace(".weight", ".scale")] = scales.view(torch.float8_e8m0fnu)
    _replace(folder, tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]})


def _replace(folder: Path, tensors: dict[str, torch.Tensor], quantisation: dict[str, Any]) -> None:
    save_file(tensors, folder / "quantised", {"format": "pt"})
    (folder / "quantised").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = quantisation
    (folder / "config.json").write_text(json.dumps(config, indent=2))
