"""Tiny checkpoints in each quantised format, beside what that format says they stand for."""

import json
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tiny import save_tiny

SIZES = {"hidden_size": 128, "moe_intermediate_size": 64, "intermediate_size": 64, "head_dim": 32}


def fp8(block):
    def quantize(name, weight):
        data = (weight * 100).to(torch.float8_e4m3fn)
        grid = (
            [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
            if block
            else []
        )
        scales = (1 + torch.rand(grid)) / 150
        # transformers' dequantiser wants whole blocks; DeepSeek's checkpoints have ragged ones.
        rows, cols = (
            -size % step for size, step in zip(weight.shape, block or (1, 1), strict=True)
        )
        padded = F.pad(data.float(), (0, cols, 0, rows)).to(data.dtype)
        plain = Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)
        suffix = "_scale_inv" if block else "_scale"
        return {name: data, name + suffix: scales}, plain[: len(weight), : weight.shape[1]]

    return {"quant_method": "fp8", "weight_block_size": block}, quantize


def mxfp4(name, weight):
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {name + "_blocks": blocks, name + "_scales": scales}, plain


def gptq(shuffled, form, key="checkpoint_format"):
    """As the format is defined: weight = scale * (quant - zero), eight quants to an int32 along
    the inputs, eight zeros along the outputs, and in version 1 each zero stored less one."""

    def words(quants):
        return (quants.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()

    def quantize(name, weight):
        outputs, inputs = weight.shape
        groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // 32
        quants, zeros = (
            torch.randint(16, weight.shape),
            torch.randint(6, 10, (inputs // 32, outputs)),
        )
        scales = ((1 + torch.rand(zeros.shape)) / 60).half()
        tensors = {
            "qweight": words(quants).T,
            "qzeros": words(zeros - int(form == "gptq")),
            "scales": scales,
            "g_idx": groups.int(),
        }
        plain = scales.float()[groups].T * (quants - zeros[groups].T)
        return {name.removesuffix("weight") + key: value for key, value in tensors.items()}, plain

    options = {"bits": 4, "group_size": 32, "desc_act": shuffled, key: form}
    return {"quant_method": "gptq", **options}, quantize


def pairs(nibbles):
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).byte()


def fp4_values(codes):
    return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))


def compressed(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True} | weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def fp8_by_channel(name, weight):
    data, scales = (weight * 100).to(torch.float8_e4m3fn), (1 + torch.rand(len(weight), 1)) / 150
    return {name: data, name + "_scale": scales}, data.float() * scales


def packed_int4(name, weight):
    """Quants are stored plus eight, eight to an int32 along the inputs."""
    quants = torch.randint(-8, 8, weight.shape)
    scales = ((1 + torch.rand(len(weight), weight.shape[1] // 32)) / 60).bfloat16()
    tensors = {"packed": pairs(quants + 8).view(torch.int32), "scale": scales}
    tensors["shape"] = torch.tensor(weight.shape)
    plain = quants * scales.float().repeat_interleave(32, dim=1)
    return {f"{name}_{key}": value for key, value in tensors.items()}, plain


def nvfp4(data, whole, power):
    """ModelOpt's scale for the matrix multiplies, and compressed-tensors' divides."""

    def quantize(name, weight):
        codes = torch.randint(16, weight.shape)
        scales = (1 + torch.rand(len(weight), weight.shape[1] // 16)).to(torch.float8_e4m3fn)
        tensors = {data: pairs(codes), "_scale": scales, whole: torch.tensor(0.03**power)}
        plain = fp4_values(codes) * scales.float().repeat_interleave(16, dim=1) * 0.03
        return {name + key: value for key, value in tensors.items()}, plain

    return quantize


def deepseek_v4(name, weight):
    """Experts are FP4 and the rest FP8, each with powers of two in `.scale`."""
    is_expert = ".experts." in name
    grid = (len(weight), weight.shape[1] // 32) if is_expert else (1, 1)
    exponents, codes = torch.randint(-6, -3, grid), torch.randint(16, weight.shape)
    data = pairs(codes).view(torch.int8) if is_expert else (weight * 30).to(torch.float8_e4m3fn)
    scales = (exponents + 127).byte().view(torch.float8_e8m0fnu)
    each = 2.0 ** exponents.repeat_interleave(32 if is_expert else 1, dim=1)
    plain = (fp4_values(codes) if is_expert else data.float()) * each
    return {name: data, name.removesuffix("weight") + "scale": scales}, plain


def awq(name, weight):
    """Eight outputs to an int32, in the order 0, 2, 4, 6, 1, 3, 5, 7."""

    def words(quants):
        return pairs(quants.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)).view(
            torch.int32
        )

    quants = torch.randint(16, weight.T.shape)
    zeros = torch.randint(6, 10, (len(quants) // 32, len(weight)))
    scales = ((1 + torch.rand(zeros.shape)) / 60).half()
    tensors = {"qweight": words(quants), "qzeros": words(zeros), "scales": scales}
    plain = (quants - zeros.repeat_interleave(32, 0)) * scales.float().repeat_interleave(32, 0)
    return {name.removesuffix("weight") + key: value for key, value in tensors.items()}, plain.T


def mixed(name, weight):
    return (nvfp4("", "_scale_2", 1) if ".experts." in name else fp8(None)[1])(name, weight)


MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = {
    "model.layers.0.mlp": {"quant_algo": "NVFP4"},
    "model.layers.0.self_attn": {"quant_algo": "FP8"},
}
FORMATS = {
    "FP8 by channel": ("qwen3_moe", compressed(type="float", num_bits=8), fp8_by_channel),
    "packed int4": ("qwen3_moe", compressed(type="int", num_bits=4, group_size=32), packed_int4),
    "NVFP4": (
        "qwen3_moe",
        compressed(type="float", num_bits=4),
        nvfp4("_packed", "_global_scale", -1),
    ),
    "ModelOpt": ("qwen3_moe", MODELOPT, nvfp4("", "_scale_2", 1)),
    "ModelOpt's own file": (
        "qwen3_moe",
        {"quantization": {"quant_algo": "NVFP4"}},
        nvfp4("", "_scale_2", 1),
    ),
    "ModelOpt for Gemma 4": ("gemma4-26b", MODELOPT, nvfp4("", "_scale_2", 1)),
    "ModelOpt, mixed": (
        "qwen3_moe",
        MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED},
        mixed,
    ),
    "DeepSeek-V4's": (
        "qwen3_moe",
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        deepseek_v4,
    ),
    "AWQ": (
        "qwen3_moe",
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
        awq,
    ),
    "GPTQ v2 by its newer key": ("qwen3_moe", *gptq(False, "gptq_v2", "format")),
    "FP8 in blocks": ("qwen3_moe", *fp8([48, 64])),
    "FP8 in narrow blocks": ("qwen3_moe", *fp8([16, 24])),
    "FP8 per tensor": ("qwen3_moe", *fp8(None)),
    "MXFP4": ("gpt_oss", {"quant_method": "mxfp4"}, mxfp4),
    "GPTQ": ("qwen3_moe", *gptq(False, "gptq")),
    "GPTQ v2 in activation order": ("qwen3_moe", *gptq(True, "gptq_v2")),
}


def write_pair(tmp_path, kind):
    return write_quantised(tmp_path, *FORMATS[kind])


def _quantised_apart(name, stack, quantize):
    """A tensor for each expert's each projection, as ModelOpt saves Gemma's."""
    path, _, leaf = name.rpartition(".")
    halves, stored = leaf.split("_")[:-1], {}
    for at, expert in enumerate(stack):
        for half, weight in zip(halves, expert.chunk(len(halves)), strict=True):
            parts, plain = quantize(f"{path}.{at}.{half}_proj.weight", weight)
            stored |= parts
            weight.copy_(plain)
    return stored


def write_quantised(tmp_path, family, options, quantize, **sizes):
    """A quantised checkpoint, and the same weights dequantised."""
    sizes |= {"global_head_dim": 64} if family == "gemma4-26b" else {}
    plain = save_tiny(tmp_path / "plain", family, **SIZES | sizes)
    quantised = shutil.copytree(plain, tmp_path / "quantised")
    weights, stored = load_file(quantised / "model.safetensors"), {}
    for name, weight in weights.items():
        if name.endswith("_proj" if family == "gpt_oss" else "_proj.weight"):
            parts, weights[name] = quantize(name, weight)
            stored |= parts
        elif name.endswith("_proj"):
            stored |= _quantised_apart(name, weight, quantize)
        else:
            stored[name] = weight
    for folder, tensors in ((plain, weights), (quantised, stored)):
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, folder / "new", {"format": "pt"})
        (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": options}
    name, text = ("config", config) if "quant_method" in options else ("hf_quant_config", options)
    (quantised / f"{name}.json").write_text(json.dumps(text))
    return quantised, plain
