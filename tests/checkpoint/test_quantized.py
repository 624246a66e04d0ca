"""Quantised checkpoints equal the model that their format's own dequantiser gives."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from harness import PROMPTS, Job, assert_close, engine_for, greedy, shrink_cache
from moe_infinity import MoE, MoEError, SparseMoELayer
from tiny import load_stock, save_tiny

IDS = torch.tensor([PROMPTS[0]])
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
    """As the format is defined: weight = scale * (level - zero), eight levels to an int32 along
    the inputs, eight zeros along the outputs, and in version 1 each zero stored less one."""

    def words(levels):
        return (levels.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()

    def quantize(name, weight):
        outputs, inputs = weight.shape
        groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // 32
        levels, zeros = (
            torch.randint(16, weight.shape),
            torch.randint(6, 10, (inputs // 32, outputs)),
        )
        scales = ((1 + torch.rand(zeros.shape)) / 60).half()
        tensors = {
            "qweight": words(levels).T,
            "qzeros": words(zeros - int(form == "gptq")),
            "scales": scales,
            "g_idx": groups.int(),
        }
        plain = scales.float()[groups].T * (levels - zeros[groups].T)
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
    """Levels are stored plus eight, eight to an int32 along the inputs."""
    levels = torch.randint(-8, 8, weight.shape)
    scales = ((1 + torch.rand(len(weight), weight.shape[1] // 32)) / 60).bfloat16()
    tensors = {"packed": pairs(levels + 8).view(torch.int32), "scale": scales}
    tensors["shape"] = torch.tensor(weight.shape)
    plain = levels * scales.float().repeat_interleave(32, dim=1)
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

    def words(levels):
        return pairs(levels.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)).view(
            torch.int32
        )

    levels = torch.randint(16, weight.T.shape)
    zeros = torch.randint(6, 10, (len(levels) // 32, len(weight)))
    scales = ((1 + torch.rand(zeros.shape)) / 60).half()
    tensors = {"qweight": words(levels), "qzeros": words(zeros), "scales": scales}
    plain = (levels - zeros.repeat_interleave(32, 0)) * scales.float().repeat_interleave(32, 0)
    return {name.removesuffix("weight") + key: value for key, value in tensors.items()}, plain.T


FORMATS = {
    "FP8 by channel": ("qwen3_moe", compressed(type="float", num_bits=8), fp8_by_channel),
    "packed int4": ("qwen3_moe", compressed(type="int", num_bits=4, group_size=32), packed_int4),
    "NVFP4": (
        "qwen3_moe",
        compressed(type="float", num_bits=4),
        nvfp4("_packed", "_global_scale", -1),
    ),
    "ModelOpt": (
        "qwen3_moe",
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        nvfp4("", "_scale_2", 1),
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
    """A quantised checkpoint, and the same weights dequantised."""
    family, options, quantize = FORMATS[kind]
    plain = save_tiny(tmp_path / "plain", family, **SIZES)
    quantised = shutil.copytree(plain, tmp_path / "quantised")
    weights, stored = load_file(quantised / "model.safetensors"), {}
    for name, weight in weights.items():
        if name.endswith("_proj" if family == "gpt_oss" else "_proj.weight"):
            parts, weights[name] = quantize(name, weight)
            stored |= parts
        else:
            stored[name] = weight
    for folder, tensors in ((plain, weights), (quantised, stored)):
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, folder / "new", {"format": "pt"})
        (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": options}
    (quantised / "config.json").write_text(json.dumps(config))
    return quantised, plain


@pytest.mark.parametrize("kind", FORMATS)
def test_quantised_checkpoint(tmp_path, kind):
    quantised, plain = write_pair(tmp_path, kind)
    stock = load_stock(plain)
    with shrink_cache(MoE(quantised)) as model:
        assert_close(model(IDS).logits, stock(IDS).logits)
    with engine_for(quantised, offload_path=tmp_path / "store") as engine:
        assert Job(engine, *PROMPTS).answers() == [greedy(stock, prompt) for prompt in PROMPTS]
        assert engine.stats()["budget"]["slot_size"] < 3 * 128 * 64 * 1.3  # still quantised


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("FP8 in narrow blocks", {"weight_block_size": [128, 128]}, "do not tile .* block size"),
        ("GPTQ", {"format": "gptq_v2"}, "two formats"),
        ("AWQ", {"version": "gemv"}, "4-bit gemv"),
        ("packed int4", compressed(type="int", num_bits=4, symmetric=False), "asymmetric 4-bit"),
        ("packed int4", {"transform_config": {"config_groups": {}}}, "transforms"),
    ],
)
def test_what_might_be_misread_is_refused(tmp_path, kind, change, cause):
    quantised, _ = write_pair(tmp_path, kind)
    config = json.loads((quantised / "config.json").read_text())
    config["quantization_config"] |= change
    (quantised / "config.json").write_text(json.dumps(config))
    with pytest.raises(MoEError, match=cause):
        MoE(quantised)


def test_what_is_ignored_is_named(tmp_path, caplog):
    quantised, _ = write_pair(tmp_path, "GPTQ")
    config = json.loads((quantised / "config.json").read_text())
    config["quantization_config"]["rotation"] = "hadamard"
    (quantised / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(MoEError, match="cannot make int4 of weights that are GPTQ already"):
        MoE(quantised, {"quantize": "int4"})
    assert "ignored: rotation" in caplog.text
    assert "uses model.layers.*." in caplog.text


def test_quantize_makes_a_smaller_store_and_a_near_model(packable, tmp_path):
    ids, errors, sizes = IDS[:, :6], [], []
    exact = load_stock(packable)(ids).logits
    for quantize in (None, "int8", "int4"):
        with MoE(
            packable, {"quantize": quantize, "offload_path": tmp_path, "dtype": "float32"}
        ) as model:
            errors.append((model(ids).logits - exact).abs().median() / exact.abs().median())
            sizes.append(model.stats()["budget"]["slot_size"])
    assert errors[0] < 1e-5 < errors[1] < errors[2] < 0.3
    assert sizes[0] > sizes[1] > sizes[2]
    assert len(list(tmp_path.glob("*.store"))) == 3


@pytest.mark.parametrize(
    "routing", [{}, {"renormalize": False}, {"n_expert_group": 4, "topk_group": 2}], ids=str
)
def test_sparse_layer_alone(tmp_path, routing):
    quantised, plain = write_pair(tmp_path, "FP8 in blocks")
    stock, prefix = load_stock(plain).model.layers[1].mlp.experts, "model.layers.1.mlp.experts"
    x, logits = torch.randn(2, 5, 128), torch.randn(10, 8)
    scores = logits.softmax(-1)
    if "topk_group" in routing:
        best = scores.view(10, 4, 2).amax(-1)
        scores = scores * (best >= best.topk(2).values[:, 1:]).repeat_interleave(2, dim=1)
    shares, routes = scores.topk(3)
    shares = shares / shares.sum(-1, keepdim=True) if routing.get("renormalize", True) else shares
    layer = SparseMoELayer(quantised, prefix, n_experts=8, topk=3, cache_size="128KiB", **routing)
    assert_close(layer(x, gating_output=logits), stock(x.view(10, -1), routes, shares).view_as(x))
    assert layer._pager.cache.stats.misses == len(routes.unique())
    layer.close()


def test_sparse_layer_says_what_it_can_read(checkpoint):
    prefix = "model.layers.0.block_sparse_moe.experts"
    names = {"gate_proj_name": "w1", "up_proj_name": "w3", "down_proj_name": "w2"}
    assert SparseMoELayer.is_supported(checkpoint, prefix, n_experts=8, **names)
    assert not SparseMoELayer.is_supported(checkpoint, prefix, n_experts=9, **names)
    assert not SparseMoELayer.is_supported(checkpoint, prefix)
    with pytest.raises(MoEError, match="do not fit together"):
        SparseMoELayer(checkpoint, prefix, n_experts=8, topk=2, **names | {"down_proj_name": "w1"})
    with pytest.raises(MoEError, match="topk must be from 1 to 8"):
        SparseMoELayer(checkpoint, prefix, n_experts=8, topk=9, **names)
