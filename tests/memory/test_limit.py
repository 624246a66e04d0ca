"""What a process really takes under `memory_limit`, and who gets the rest."""

import json
import threading

import pytest
import torch

from harness import PROMPTS, Job, engine_for, random_prompts, run, wait_for
from moe_infinity import MoE, MoEError
from moe_infinity.errors import OverloadedError
from moe_infinity.memory.units import MIB
from moe_infinity.text import masks
from moe_infinity.text.tokenizer import Tokenizer
from tiny import SPECIAL, byte_tokenizer, save_tiny

PREFILL = """
import json, sys, torch
from moe_infinity import MoE
from moe_perf.peak import peak_bytes
for folder in sys.argv[1:]:
    with MoE(folder, {"memory_limit": "700MiB"}) as model:
        for length in (1000, 10000):
            ids = torch.randint(3, 259, (1, length), generator=torch.Generator().manual_seed(0))
            model.generate(ids, max_new_tokens=2)
            print(peak_bytes())
"""
LONG = {"max_position_embeddings": 16384, "hidden_size": 1024}
REAL_WIDTHS = {
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "moe"],
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
    },
    "qwen3_next": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}


def test_hybrids_of_real_widths_stay_inside_the_limit(tmp_path):
    folders = [
        save_tiny(tmp_path / family, family, torch.bfloat16, **LONG | widths)
        for family, widths in REAL_WIDTHS.items()
    ]
    peaks = [json.loads(line) for line in run("python", "-c", PREFILL, *folders).stdout.split()]
    assert len(peaks) == 4
    assert max(peaks) <= 700 * MIB


def test_a_sliding_layer_s_memory_is_flat(tmp_path):
    save_tiny(tmp_path, "mixtral", sliding_window=128, max_position_embeddings=16384)
    most = []
    with engine_for(tmp_path) as engine:
        for prompt in random_prompts(1000, 10000):
            held = []

            def watch(held=held):
                held.append(engine.stats()["kv_bytes"])

            Job(engine, prompt, request={"is_cancelled": watch}).wait()
            most.append(max(held))
    assert 0 < most[1] <= 1.15 * most[0]


def test_dead_prefixes_give_way_to_experts(checkpoint):
    def hit_rate(tokens):
        before = engine.stats()
        Job(engine, PROMPTS[1], max_tokens=tokens, temperature=1, seed=0).wait()
        hits, misses = (engine.stats()[key] - before[key] for key in ("hits", "misses"))
        return hits / (hits + misses)

    with engine_for(checkpoint, prefetch=False) as engine:
        budget, cache = engine.model.generator.budget, engine.model.pager.cache
        budget.limit = budget.fixed + 44 * cache.slot_size  # for 32 experts, and one stream
        budget._measure = lambda: budget.limit - 44 * cache.slot_size + budget.reserved
        budget.remeasure()
        budget.notice_growth = lambda in_use: None
        fresh = [hit_rate(100) for _ in range(2)][-1]
        for prompt in random_prompts(*[100] * 12):
            Job(engine, prompt, max_tokens=1).wait()
        assert any(hit_rate(100) >= fresh - 0.01 for _ in range(20))


def test_an_engine_that_is_never_idle_notices_that_its_process_grows(checkpoint):
    with engine_for(checkpoint) as engine:
        budget, stop = engine.model.generator.budget, threading.Event()
        jobs = [
            Job(engine, prompt, max_tokens=9000, request={"is_cancelled": stop.is_set})
            for prompt in PROMPTS[:2]
        ]
        wait_for(lambda: jobs[0].reports)
        before, ballast = budget.available, b"x" * (100 * MIB)
        wait_for(lambda: budget.available < before - 0.7 * len(ballast))
        assert not any(job.request.done for job in jobs)
        stop.set()


def test_an_engine_outlives_a_process_that_has_outgrown_its_limit(checkpoint):
    with engine_for(checkpoint) as engine:
        budget = engine.model.generator.budget
        limit, budget.limit = budget.limit, budget.fixed - 100 * MIB
        budget.remeasure()
        with pytest.raises(MoEError, match="too small"):
            Job(engine, PROMPTS[0]).wait()
        with engine.model.lock:
            budget.limit = limit
            budget.remeasure()
        assert Job(engine, PROMPTS[0]).answers()


def test_the_cache_makes_room_before_a_grammar_s_vocabulary_is_built(checkpoint, monkeypatch):
    monkeypatch.setattr(masks, "_TRIE_BYTES", 100_000)
    build, seen = masks.llguidance.LLTokenizer, []
    with engine_for(checkpoint) as engine:
        budget = engine.model.generator.budget

        def watched(*arguments, **options):
            seen.append(budget.available)
            return build(*arguments, **options)

        monkeypatch.setattr(masks.llguidance, "LLTokenizer", watched)
        tokenizer, before = Tokenizer(byte_tokenizer()), budget.available
        masks.Masks(tokenizer, 1000, [2], engine.growing).compile('start: "a"')
        assert seen[0] < before - 90 * MIB
        Job(engine, PROMPTS[0]).wait()
        wait_for(lambda: budget.available > before - 50 * MIB)
        with pytest.raises(MoEError, match="too small for structured output"):
            masks.Masks(tokenizer, 10**7, [2], engine.growing).compile('start: "a"')


def test_a_busy_engine_gets_back_what_it_lent_and_lends_no_running_request_s_memory(checkpoint):
    with engine_for(checkpoint) as engine:
        budget, stop = engine.model.generator.budget, threading.Event()
        job = Job(engine, PROMPTS[0] * 300, request={"is_cancelled": stop.is_set}, max_tokens=-1)
        try:
            wait_for(lambda: engine.stats()["steps"] > 50)
            before = budget.available
            for _ in range(10):
                with engine.growing(50 * MIB, "a template"):
                    assert budget.available <= before - 50 * MIB
            wait_for(lambda: budget.available > before - 20 * MIB, 10)
            nearly_all = budget.available - 16 * MIB - engine.stats()["kv_bytes"] // 2
            with pytest.raises(OverloadedError, match="a template"):
                engine.growing(nearly_all, "a template").__enter__()
            assert not job.request.done
        finally:
            stop.set()


def test_a_tower_that_text_does_not_use_takes_no_memory(tmp_path, monkeypatch):
    plans = []
    for vision in (None, {"num_hidden_layers": 1}):
        monkeypatch.setitem(SPECIAL, "gemma4", {"vision_config": vision})
        with MoE(save_tiny(tmp_path / str(len(plans)), "gemma4")) as model:
            plans.append(model._model.plan)
    assert plans[1].inventory.towers
    assert plans[1].dense_bytes - plans[0].dense_bytes < MIB
