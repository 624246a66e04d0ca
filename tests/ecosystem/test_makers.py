"""Weights that each format's own library wrote equal what that library reads back."""

import functools
import importlib.util
import shutil
import sys

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file
from torch import nn

from harness import PROMPTS, assert_close
from moe_infinity import MoE, MoEError
from quantising import write_quantised
from tiny import load_reference, save_tiny

IDS = torch.tensor([PROMPTS[0]])
SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 64}


def assert_same_model(quantised, plain):
    with MoE(quantised, {"dtype": "float32"}) as model:
        assert_close(model(IDS).logits, load_reference(plain)(IDS).logits)


def as_linear(weight):
    linear = nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data = weight
    return linear


def calibrate(linear):
    """From each group's least and largest weight."""
    how, weight, whole = linear.quantization_scheme.weights, linear.weight, None
    rows, cols = linear.weight_scale.shape if linear.weight_scale.ndim == 2 else (1, 1)
    groups = weight.view(rows, len(weight) // rows, cols, -1)
    if hasattr(linear, "weight_global_scale"):
        whole = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, _ = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), how, whole)
    linear.weight_scale.data = scales.view(linear.weight_scale.shape)


def write_compressed(tmp_path, preset):
    plain = save_tiny(tmp_path / "plain", "qwen3_moe", **SIZES)
    quantised = shutil.copytree(plain, tmp_path / "quantised")
    weights = {name: x.clone() for name, x in load_file(plain / "model.safetensors").items()}
    names = [name.removesuffix(".weight") for name in weights if name.endswith("_proj.weight")]
    linears = nn.ModuleList(as_linear(weights.pop(f"{name}.weight")) for name in names)
    ct.apply_quantization_config(linears, ct.QuantizationConfig(config_groups={preset: ["Linear"]}))
    for linear in linears:
        calibrate(linear)
    compressor, pairs = (
        ModelCompressor.from_pretrained_model(linears),
        [*zip(names, linears, strict=True)],
    )
    compressor.compress_model(linears)
    compressor.update_config(quantised)
    parts = {f"{name}.{key}": x for name, each in pairs for key, x in each.state_dict().items()}
    save_file(weights | parts, quantised / "model.safetensors")
    compressor.decompress_model(linears)
    read_back = {f"{name}.weight": linear.weight.float() for name, linear in pairs}
    save_file(weights | read_back, plain / "model.safetensors", {"format": "pt"})
    return quantised, plain


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "NVFP4", "MXFP4"])
def test_compressed_tensors(tmp_path, preset, monkeypatch):
    unrounded = functools.partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    monkeypatch.setattr(nvfp4, "unpack_fp4_from_uint8", unrounded)
    assert_same_model(*write_compressed(tmp_path, preset))


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "W8A8", "W3A16"])
def test_its_other_presets_are_refused(tmp_path, preset):
    with pytest.raises(MoEError, match=r"of compressed-tensors to .*-bit int is not supported"):
        MoE(write_compressed(tmp_path, preset)[0])


def test_modelopt(tmp_path):
    def quantize(name, weight):
        packed, scales, whole = NVFP4QTensor.quantize(weight, 16)
        plain = packed.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16})
        parts = {"": packed._quantized_data, "_scale": scales, "_scale_2": whole}
        return {name + key: part for key, part in parts.items()}, plain

    options = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    assert_same_model(*write_quantised(tmp_path, "qwen3_moe", options, quantize))


def test_autoawq(tmp_path, monkeypatch):
    # Its package imports every model that it knows, from an older transformers.
    bare = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    monkeypatch.setitem(sys.modules, "awq", bare)
    gemm = importlib.import_module("awq.modules.linear.gemm")

    def quantize(name, weight):
        groups = weight.unflatten(1, (-1, 32))
        scales = (groups.amax(2) - groups.amin(2)) / 14
        scales = 2 ** scales.log2().ceil()  # or its float16 products would round
        zeros = (-groups.amin(2) / scales).round()
        layer = gemm.WQLinear_GEMM.from_linear(as_linear(weight), 4, 32, False, scales.T, zeros.T)
        plain = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 32).T.float()
        assert_close(plain, weight, 0.2)
        stem = name.removesuffix("weight")
        return {stem + key: part for key, part in layer.state_dict().items()}, plain

    options = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    assert_same_model(*write_quantised(tmp_path, "qwen3_moe", options, quantize))
