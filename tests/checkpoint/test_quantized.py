"""Quantised checkpoints equal the model that their format's own dequantiser gives."""

import json

import pytest
import torch

from harness import PROMPTS, Job, assert_close, engine_for, greedy, shrink_cache
from moe_infinity import MoE, MoEError, SparseMoELayer
from quantising import FORMATS, compressed, write_pair
from tiny import load_reference

IDS = torch.tensor([PROMPTS[0]])


@pytest.mark.parametrize("kind", FORMATS)
def test_quantised_checkpoint(tmp_path, kind):
    quantised, plain = write_pair(tmp_path, kind)
    reference = load_reference(plain)
    with shrink_cache(MoE(quantised)) as model:
        assert_close(model(IDS).logits, reference(IDS).logits)
    with engine_for(quantised, offload_path=tmp_path / "store") as engine:
        assert Job(engine, *PROMPTS).answers() == [greedy(reference, prompt) for prompt in PROMPTS]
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
    exact = load_reference(packable)(ids).logits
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
    reference, prefix = (
        load_reference(plain).model.layers[1].mlp.experts,
        "model.layers.1.mlp.experts",
    )
    x, logits = torch.randn(2, 5, 128), torch.randn(10, 8)
    scores = logits.softmax(-1)
    if "topk_group" in routing:
        best = scores.view(10, 4, 2).amax(-1)
        scores = scores * (best >= best.topk(2).values[:, 1:]).repeat_interleave(2, dim=1)
    shares, routes = scores.topk(3)
    shares = shares / shares.sum(-1, keepdim=True) if routing.get("renormalize", True) else shares
    layer = SparseMoELayer(quantised, prefix, n_experts=8, topk=3, cache_size="128KiB", **routing)
    assert_close(
        layer(x, gating_output=logits), reference(x.view(10, -1), routes, shares).view_as(x)
    )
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
