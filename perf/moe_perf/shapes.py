"""A few layers of random weights at a real model's widths, in its real file format.

They have Granite's tokenizer. A real vocabulary's output head would outweigh so few layers.
"""

import json
import logging
import tempfile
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
}
_SPREAD = 0.01  # of weights. The embedding's is 1, so that routing follows the token.
_POOL = 1 << 24  # drawing billions of numbers takes far longer than writing them
_QUANTISED_EXPERTS = 4  # which are then repeated, as the I-quants take a minute for 100M weights
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"


def shape_folder(name: str) -> Path:
    """Its checkpoint, which is written once."""
    folder = cache_folder() / "shapes" / name
    if not folder.exists():
        log.info("Writing %s", folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            write_shape(Path(scratch) / name, **COMMON | SHAPES[name])
            AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(Path(scratch) / name)
            (Path(scratch) / name).rename(folder)
    return folder


def shape_gguf(name: str, kind: str) -> Path:
    """The same in one of llama.cpp's quantisations, which is written once."""
    path, sizes = cache_folder() / "shapes" / f"{name}-{kind}.gguf", COMMON | SHAPES[name]
    if not path.exists():
        count = next(key for key in _EXPERT_COUNTS if key in sizes)
        top_k = AutoConfig.for_model(**sizes).num_experts_per_tok
        few: dict[str, Any] = sizes | {count: _QUANTISED_EXPERTS, "num_experts_per_tok": 1}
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
    for tensor in reader.tensors:
        data, part = tensor.data, tensor.name.split(".")[-2]
        if part == "ffn_gate_inp":
            data = _SPREAD * draw.standard_normal((experts, *data.shape[1:]), np.float32)
        elif part.endswith("_exps") or part == "exp_probs_b":
            data = np.resize(data, (experts, *data.shape[1:]))
        writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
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
        elif "norm" in name:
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


def _put_mxfp4(folder: Path, stacked: dict[str, torch.Size]) -> None:
    tensors = load_file(folder / "model.safetensors")
    for name, (experts, inputs, outputs) in stacked.items():
        groups = experts, outputs, inputs // 32
        del tensors[name]
        words = torch.randint(-(1 << 63), (1 << 63) - 1, (*groups, 2))
        tensors[f"{name}_blocks"] = words.view(torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 121, groups, dtype=torch.uint8)
    save_file(tensors, folder / "quantised", {"format": "pt"})
    (folder / "quantised").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
