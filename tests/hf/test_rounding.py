"""The trials at load tell rounding from a wrong algorithm."""

import pytest
import torch
from transformers.models.llama import modeling_llama as llama

from harness import GRANITE, PROMPTS, SMOL, Job, engine_for, greedy
from moe_infinity import MoE
from moe_infinity.hf.fallback import flat_cache
from moe_infinity.hf.fallback.padding import padding_is_harmless
from moe_infinity.kernels import native
from tiny import load_reference, tiny_model


@pytest.fixture(params=native.instruction_sets())
def _each_instruction_set(request):
    native.core().moe_use_isa(native.instruction_sets().index(request.param))
    yield
    native.core().moe_use_isa(0)


@pytest.fixture(scope="module")
def cancelling(tmp_path_factory):
    """Its last layer adds huge values and takes them away again, as real models do."""
    model = tiny_model("llama", num_key_value_heads=2)
    attention, folder = model.model.layers[-1].self_attn, tmp_path_factory.mktemp("cancelling")
    with torch.no_grad():
        attention.v_proj.weight[1] = 3 * attention.v_proj.weight[0]
        attention.o_proj.weight[:, :2] += torch.tensor([3000, -1000])
    model.save_pretrained(folder)
    return folder


def assert_every_trial_passes(engine, layers):
    assert engine.batching == "continuous batching"
    assert engine.stats()["blocks"]["LlamaAttention"] == {"native": layers}
    assert engine.model.flat.runner.program
    assert padding_is_harmless(engine.model.generator.module)


@pytest.mark.usefixtures("_each_instruction_set")
def test_smollm2_passes_every_trial():
    with engine_for(SMOL) as engine:
        assert_every_trial_passes(engine, layers=30)


@pytest.mark.usefixtures("_each_instruction_set")
def test_granite_passes_every_trial():
    with MoE(GRANITE, prefetch=False) as model:
        assert all(list(ways) == ["native"] for ways in model.stats()["blocks"].values())
        assert model._model.flat.runner.program


@pytest.mark.usefixtures("_each_instruction_set")
def test_magnified_rounding_passes_every_trial(cancelling):
    with engine_for(cancelling) as engine:
        assert_every_trial_passes(engine, layers=4)
        assert Job(engine, PROMPTS[0]).answers() == [greedy(load_reference(cancelling), PROMPTS[0])]


def test_a_slightly_wrong_attention_does_not_hide_in_it(cancelling, monkeypatch):
    def off(batch, layer, *rest):
        return attend(batch, layer, *rest) * (1.008 if layer == 3 else 1)

    attend = flat_cache.attend
    monkeypatch.setattr(flat_cache, "attend", off)
    with MoE(cancelling) as model:
        assert [*map(str, model._model.flat.runner.model.backends.values())] == ["stock"] * 4


def test_a_slightly_different_layer_does_not_hide_in_it(cancelling, monkeypatch):
    rotate = llama.apply_rotary_pos_emb
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, *rest: rotate(1.05 * q, *rest))
    with MoE(cancelling) as model:
        assert model.stats()["blocks"]["LlamaAttention"] == {"paged attention": 4}


def test_a_slight_leak_from_padding_does_not_hide_in_it(cancelling):
    with MoE(cancelling) as model:
        module = model._model.generator.module
        module.model.norm.register_forward_hook(lambda *call: call[2].lerp(call[2][-1], 0.006))
        assert not padding_is_harmless(module)
