"""The real model, which does not fit in its limit."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import GRANITE, ROOT, Job, engine_for, greedy, run, shrink_cache, wait_for
from moe_client import Client
from moe_infinity import MoE
from moe_infinity.hf.fallback.padding import pad
from moe_perf.analyzer import find_analyzer
from moe_perf.cgroup import memory_cgroup
from moe_perf.load import LoadTest
from moe_perf.peak import peak_bytes
from moe_perf.quality import answer_logits, mean_kl
from moe_perf.replay import Recording, sweep
from moe_perf.workloads import short_prompts
from serving import serve
from tiny import load_reference

LIMIT = 1536 << 20
NEW = 12


@pytest.fixture(scope="module")
def oracle():
    """Prompts, transformers' float32 answers to them, and its logits along those answers."""
    reference, prompts = (
        load_reference(GRANITE),
        short_prompts(AutoTokenizer.from_pretrained(GRANITE))[:3],
    )
    batch = pad(prompts, reference) | {"max_new_tokens": NEW, "eos_token_id": None}
    output = reference.generate(**batch, output_logits=True, return_dict_in_generate=True)
    return prompts, output.sequences[:, -NEW:].tolist(), list(torch.stack(output.logits, 1))


def test_float32_tokens_equal_transformers_in_place_at_the_least_cache(oracle):
    prompts, answers, _ = oracle
    with shrink_cache(MoE(GRANITE, dtype="float32", prefetch=False)) as model:
        assert greedy(model, prompts[0], NEW) == answers[0]
    with engine_for(GRANITE, slots=2, dtype="float32") as engine:
        assert Job(engine, *prompts, max_tokens=NEW).answers() == answers


def test_bfloat16_is_nearer_to_float32_than_transformers_own(oracle):
    prompts, answers, exact = oracle

    def divergence(model):
        return mean_kl(
            exact, [answer_logits(model, *pair) for pair in zip(prompts, answers, strict=True)]
        )

    with MoE(GRANITE) as ours:
        assert divergence(ours) <= divergence(AutoModelForCausalLM.from_pretrained(GRANITE))


def test_through_triton_packed_and_under_the_limit(oracle):
    prompts, answers, _ = oracle
    name = GRANITE.replace("/", "--")
    flags = "--model", GRANITE, "--memory-limit", LIMIT, "--dtype", "float32"
    with serve(name, *flags, openai=True) as served, Client(served.url, GRANITE) as client:
        wait_for(lambda: "Building the store" in served.log, 120)  # once it has been hashed
        options = {"sampling_parameters": {"ignore_eos": True}}
        assert (
            served.unary([prompts[0]], NEW, **options).as_numpy("output_ids")[0, -NEW:].tolist()
            == answers[0]
        )
        assert (
            client.generate(prompts[1], max_tokens=NEW, temperature=0, ignore_eos=True).token_ids
            == answers[1]
        )
        assert (
            json.loads(served.endpoints.get(served.openai_port, "/v1/models"))["data"][0]["id"]
            == GRANITE
        )
        for mode, batch in (("unary", 8), ("streaming", 1)):
            data = ROOT / "perf" / "data" / f"{mode}.json"
            test = LoadTest(find_analyzer(), served.url, name, data, mode == "streaming", 2, batch)
            assert test.measure("concurrency", 2, requests=4).tokens_per_second > 0
        for counter in ("expert_misses", "stall_seconds", "prefetches_used"):
            assert served.metric(f"moe_{counter}_total") > 0
        assert 0.8 * LIMIT < peak_bytes(served.engine_process().pid) <= LIMIT


def test_the_policy_hits_as_often_as_lru_and_lfu():
    prompts = short_prompts(AutoTokenizer.from_pretrained(GRANITE))[:8]
    with MoE(GRANITE, prefetch=False) as model:
        rates = sweep(Recording.make(model._model, prompts, 32), [0.125, 0.25, 0.5], streams=1)
    for lru, lfu, ours, _, belady in zip(*rates.values(), strict=True):
        assert max(lru, lfu) <= ours <= belady


WORK = """
import json, sys, torch
from moe_infinity import MoE
from moe_perf.peak import peak_bytes
model = MoE(sys.argv[1], json.loads(sys.argv[2]))
ids = torch.randint(100, 40000, (1, 600), generator=torch.Generator().manual_seed(0))
model.generate(ids[:, :30], max_new_tokens=8, num_beams=2)
assert model(ids).logits.shape == (1, 600, 49155)
print(peak_bytes())
"""


def test_the_budget_follows_a_cgroup_and_large_logits_stay_inside_it():
    with memory_cgroup(LIMIT) as group:
        command = group.command([sys.executable, "-c", WORK, GRANITE, "{}"])
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert (done.returncode, group.kills()) == (0, 0), done.stderr
    assert int(done.stdout) > 0.7 * LIMIT
    peak = int(run("python", "-c", WORK, GRANITE, json.dumps({"memory_limit": LIMIT})).stdout)
    assert peak <= LIMIT
