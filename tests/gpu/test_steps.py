"""What a step asks of a GPU: its launches, copies, waits and memory."""

import warnings
from collections import Counter

import pytest
import stand_in
import torch

from harness import PROMPTS, Job, engine_for, greedy, random_prompts
from moe_infinity import MoE
from moe_infinity.memory.footprint import Extent
from moe_infinity.runtime.device.program import DeviceProgram
from moe_infinity.runtime.projections import Resident
from tiny import load_reference, save_tiny

LAYERS, EXPERTS, TOP_K = 3, 8, 2
(LONG,) = random_prompts(300)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    sizes = {"num_hidden_layers": LAYERS, "num_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    return save_tiny(
        tmp_path_factory.mktemp("qwen"), "qwen3_moe", max_position_embeddings=8192, **sizes
    )


@pytest.fixture
def steps(monkeypatch):
    """What the stand-in has counted in each run of a whole model."""
    counted, real = [], DeviceProgram.run

    def run(program, inputs):
        before = Counter(stand_in.calls)
        try:
            return real(program, inputs)
        finally:
            counted.append(stand_in.calls - before)

    monkeypatch.setattr(DeviceProgram, "run", run)
    return counted


@pytest.mark.parametrize("slots", [LAYERS * EXPERTS, 12])
@pytest.mark.parametrize("speeds", ["copy all", "copy none"])
@pytest.mark.parametrize("streams", [1, 3])
def test_a_token_is_two_graphs_and_one_wait_for_each_layer(
    fake, cramp, qwen, steps, slots, speeds, streams
):
    cramp(slots, LAYERS * EXPERTS, speeds)
    with engine_for(qwen) as engine:
        Job(engine, *PROMPTS[:streams], max_tokens=9).wait()
    for token in steps[-4:]:
        assert (token["graphs"], token["waits"]) == (2 * LAYERS + 1, LAYERS)
        assert (token["uploads"], token["launches"]) == (2, 1)  # tables and embeddings; logits
        assert (
            token["launches in graphs"] <= 32 * LAYERS + 16
        )  # a norm is six here, and one on CUDA
        assert token["copies"] <= 2 * LAYERS * (streams * TOP_K + 3)  # each may send another back


def test_enforce_eager_launches_the_same_without_graphs(fake, qwen, steps):
    with engine_for(qwen, enforce_eager=True) as engine:
        assert Job(engine, PROMPTS[0]).answers() == [greedy(load_reference(qwen), PROMPTS[0])]
    assert (steps[-1]["waits"], steps[-1]["graphs"]) == (LAYERS, 0)


def test_more_streams_than_are_recorded_wait_once_for_each_layer_too(fake, cramp, qwen, steps):
    cramp(12, LAYERS * EXPERTS)
    prompts = random_prompts(*[3] * 20)
    with engine_for(qwen) as engine:
        answers = Job(engine, *prompts, max_tokens=4).answers()
    assert answers[:3] == [greedy(load_reference(qwen), prompt, 4) for prompt in prompts[:3]]
    assert (steps[-1]["waits"], steps[-1]["graphs"]) == (LAYERS, 0)


@pytest.mark.gpu
def test_cuda_counts_the_same_waits(cramp, qwen):
    cramp(12, LAYERS * EXPERTS)
    with engine_for(qwen, device="cuda") as engine:
        Job(engine, PROMPTS[0]).wait()
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                Job(engine, PROMPTS[1][:1], max_tokens=10).wait()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    count = sum("synchronizing CUDA" in str(each.message) for each in waits)
    assert 10 * LAYERS <= count <= 10 * (LAYERS + 2)  # the step's end, and its logits


@pytest.mark.parametrize("slots", [(2, 1), (12, 4), (12, 24)], ids=str)
def test_a_long_prompt_brings_each_expert_once(device, cramp, qwen, slots):
    cramp(*slots)
    with engine_for(qwen, prefetch=False) as engine:
        assert Job(engine, LONG, max_tokens=1).answers() == [greedy(load_reference(qwen), LONG, 1)]
        stats = engine.stats()["device"]
    assert 0 < stats["copied_on_demand"] <= LAYERS * EXPERTS


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "qwen3_next", "kimi_linear", "nemotron_h", "gpt_oss"]
)
def test_a_recording_serves_any_memory_and_any_length(device, tmp_path, family):
    reference = load_reference(save_tiny(tmp_path, family))
    with MoE(tmp_path) as model:
        for prompt in (PROMPTS[1], LONG[:70], PROMPTS[0]):
            assert greedy(model, prompt, 20) == greedy(reference, prompt, 20)
        assert model._model.flat.runner.program._recordings[1]


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_latent_attention_makes_no_keys(device, tmp_path, monkeypatch, family):
    reference = load_reference(save_tiny(tmp_path, family))
    with MoE(tmp_path) as model:
        runner = model._model.flat.runner
        expansions = [
            x for name, x in runner.program._weights.items() if name.endswith("kv_b_proj")
        ]
        real, used = Resident.__call__, []
        monkeypatch.setattr(Resident, "__call__", lambda x, *rest: used.append(x) or real(x, *rest))
        assert greedy(model, PROMPTS[0]) == greedy(reference, PROMPTS[0])
    assert min(len(used), len(expansions)) > 0
    assert not any(x.weights is y.weights for x in used for y in expansions)


def test_generate_has_narrow_kv_and_errs_less_than_transformers_bfloat16(device, packable):
    ids, reference = torch.tensor([LONG[:150]]), load_reference(packable)
    with MoE(packable) as model:
        output = model.generate(
            ids, max_new_tokens=20, output_logits=True, return_dict_in_generate=True
        )
        (cache,) = (x for x in output.values() if hasattr(x, "rows"))
        assert {x.dtype for x in cache.rows.memory.tensors.values()} == {torch.bfloat16}
    exact = reference(output.sequences[:, :-1]).logits[0, -20:]
    theirs = reference.bfloat16()(output.sequences[:, :-1]).logits[0, -20:]
    assert (torch.cat(output.logits).cpu() - exact).norm() < (theirs - exact).norm()


def test_a_prompt_borrows_from_the_cache_and_gives_back(fake, tmp_path):
    save_tiny(
        tmp_path,
        "mixtral",
        intermediate_size=512,
        num_local_experts=32,
        max_position_embeddings=4096,
    )
    fake.size = 24 << 20
    with engine_for(tmp_path, device="cuda") as engine:
        cache, sizes = engine.model.pager.cache, []
        usual, real = cache.capacity, cache.begin_step
        cache.begin_step = lambda *step: sizes.append(cache.capacity) or real(*step)
        assert Job(engine, LONG * 3, max_tokens=3).answers() == [
            greedy(load_reference(tmp_path), LONG * 3, 3)
        ]
    assert sizes[0] < sizes[-1] == usual < len(cache.layouts)


def test_memory_that_another_program_takes_meanwhile_stops_nothing(fake, qwen, monkeypatch, caplog):
    def full(*_):
        raise torch.OutOfMemoryError

    with MoE(qwen) as model:
        (cache := model._model.pager.cache).resize(4)
        monkeypatch.setattr(cache, "_add_slab", full)
        assert greedy(model, PROMPTS[0]) == greedy(load_reference(qwen), PROMPTS[0])
        assert (cache.capacity, caplog.text.count("cache stays smaller")) == (4, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss", "llama"])
def test_a_step_takes_no_more_than_is_reserved(tmp_path, family):
    save_tiny(tmp_path, family, torch.bfloat16, wide=True, max_position_embeddings=8192)
    with engine_for(tmp_path, device="cuda") as engine:
        Job(engine, LONG).wait()
        torch.cuda.reset_peak_memory_stats()
        before, prompt = torch.cuda.memory_allocated(), LONG[1:] * 10
        Job(engine, prompt, max_tokens=1).wait()
        footprint = engine.model.flat.footprint
        tokens = min(len(prompt), max(footprint.prefill_tokens, footprint.lone_prefill_tokens))
        reserved = footprint.step_bytes([Extent(tokens, len(prompt))], 1)
    assert 0 < torch.cuda.max_memory_allocated() - before <= reserved
