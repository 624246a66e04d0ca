"""Whole models as programs: the C core equals torch, and nothing but the batch changes a bit."""

import dataclasses
import functools
import os
import signal
import time

import pytest
import torch

from harness import (
    PROMPTS,
    Job,
    assert_close,
    assert_idle,
    engine_for,
    fail_planned_reads,
    greedy,
    random_prompts,
    shrink_cache,
)
from moe_infinity import MoE
from moe_infinity.kernels import native
from moe_infinity.kernels.reference import Kernels
from moe_infinity.loading import plan
from moe_infinity.model import ops
from moe_infinity.runtime.program import Inputs
from moe_infinity.runtime.reference import TorchProgram
from moe_infinity.state.batch import Batch, Segment
from moe_infinity.state.memory import StateMemory
from moe_infinity.state.table import PageTable
from moe_infinity.storage.source import CheckpointSource
from tiny import load_reference, save_tiny

# Between them they have every op but the sum over ranks, and every kind of each.
FAMILIES = [
    "granitemoe",
    "gpt_oss",
    "deepseek_v3",
    "qwen3_next",
    "nemotron_h",
    "olmoe",
    "ernie4_5_moe",
    "gemma4-26b",
    "llama4_text",
    "nemotron-latent",
    "kimi_linear",
    "glm-shared-indexer",
    "deepseek-v4-short",
    "minimax-m3-by-head",
    "mimo_v2_flash",
    "qwen4_exp_text",
]
LONG, SHORT = random_prompts(420, 9)
IDS = torch.tensor([LONG[:80]])
# Each step's sequences and spans: chunks that latent attention expands and absorbs, and a context
# that is split among threads.
STEPS = (
    [(1, 0, 5), (0, 0, 140)],
    [(1, 5, 6), (0, 140, 290)],
    [(0, 290, 310)],
    [(0, 310, 311), (1, 6, 7)],
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda family: save_tiny(tmp_path_factory.mktemp(family), family))


def program_of(model):
    return getattr(model, "_model", model).flat.runner.program


def run_steps(model, program, in_c=True):
    layout, logits = model._model.flat.layout, []
    table = PageTable(layout.pools)
    states = [table.new(), table.new()]
    for state, length in zip(states, (311, 7), strict=True):
        table.extend(state, length)
    memory = StateMemory(layout, table.tops)
    for spans in STEPS:
        segments = [Segment((LONG, SHORT)[i][a:b], a, states[i].spans) for i, a, b in spans]
        batch = Batch(segments, memory, in_c)
        with model._model.running(), model._model.pager.step(len(batch.tokens), len(spans)):
            logits.append(program.run(Inputs(batch, wanted=[end - 1 for end in batch.bounds[1:]])))
    return torch.cat(logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_c_core_equals_the_torch_executor(tiny, family):
    with MoE(tiny(family), num_threads=3) as model:
        program = program_of(model)
        runtime = dataclasses.replace(program._runtime, kernels=Kernels())
        expected = run_steps(model, TorchProgram(program.spec, runtime), in_c=False)
        assert_close(run_steps(shrink_cache(model, 5), program), expected)
        assert_idle(model)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "qwen3_next"])
def test_cache_size_threads_and_streamed_dense_layers_change_no_bit(tiny, family, monkeypatch):
    def logits(slots, threads):
        with shrink_cache(MoE(tiny(family), num_threads=threads), slots) as model:
            return run_steps(model, program_of(model))

    expected = logits(1000, 1)
    assert torch.equal(logits(1, 4), expected)
    if family != "deepseek_v3":  # whose heads' matrices must stay in memory
        monkeypatch.setattr(plan, "_MOST_DENSE_SHARE", 0)
    assert torch.equal(logits(6, 2), expected)


class Counting:
    def __init__(self, core):
        self._core, self.calls = core, []

    def __getattr__(self, name):
        self.calls += [name] * name.startswith("moe_")
        return getattr(self._core, name)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "qwen3_next"])
def test_a_step_is_one_call_and_its_misses_need_no_python(tiny, family, monkeypatch):
    expected = greedy(load_reference(tiny(family)), PROMPTS[0], 4)
    counting = Counting(native.core())
    with shrink_cache(MoE(tiny(family)), 3) as model:
        model._model.generator.module.model.forward = None
        monkeypatch.setattr(CheckpointSource, "read", None)
        monkeypatch.setattr("moe_infinity.runtime.native.core", lambda: counting)
        assert greedy(model, PROMPTS[0], 4) == expected
        assert counting.calls == ["moe_run"] * 4
        assert model.stats()["misses"] > 12


def test_a_spec_reads_like_its_model(checkpoint):
    with MoE(checkpoint) as model:
        lines = str(program_of(model).spec).splitlines()
    layer = [
        "Norm",
        "Linear",
        "Attention",
        "Linear",
        "Add",
        "",
        "Norm",
        "Route",
        "Experts",
        "Add",
        "",
    ]
    last = [*layer[:8], "SelectRows", *layer[8:]]
    assert [x.partition("(")[0] for x in lines] == ["Embed", *layer * 3, *last, "Norm", "Linear"]
    assert lines[-1] == "Linear(weights=lm_head, outputs=259)"


@pytest.mark.parametrize(
    ("family", "options", "after"),
    [("qwen3_next", {}, ops.Route), ("qwen3_moe", {"mlp_only_layers": [3]}, ops.Attention)],
)
def test_what_follows_the_last_mixer_runs_only_for_wanted_rows(family, options, after, tmp_path):
    reference = load_reference(save_tiny(tmp_path, family, **options))
    with MoE(tmp_path, prefetch=False) as model:
        assert_close(model(IDS, logits_to_keep=3).logits, reference(IDS).logits[:, -3:])
        sequence = program_of(model).spec.ops
    at = sequence.index(ops.SelectRows())
    assert type(sequence[at - 1]) is after
    assert not any(isinstance(op, ops.Attention | ops.Scan | ops.Route) for op in sequence[at:])


def test_prompts_that_share_a_step_keep_their_own_rows(checkpoint, reference):
    with engine_for(checkpoint, slots=3) as engine:
        assert Job(engine, LONG[:80], SHORT).answers() == [
            greedy(reference, p) for p in (LONG[:80], SHORT)
        ]


def test_a_short_turn_of_a_long_chat_reads_only_its_own_experts(tmp_path):
    folder = save_tiny(tmp_path, "mixtral", num_local_experts=128, max_position_embeddings=8192)
    chat, turn = random_prompts(4096, 16)
    with engine_for(folder, slots=40, prefetch=False) as engine:
        Job(engine, chat, max_tokens=1).wait()
        before = engine.stats()
        Job(engine, chat + turn, max_tokens=1).wait()
        grown = {
            key: engine.stats()[key] - before[key]
            for key in ("misses", "bytes_read", "prefill_tokens")
        }
    assert grown["prefill_tokens"] == 16
    assert 0 < grown["misses"] <= 3 * 16 * 2 + 2
    assert grown["bytes_read"] <= grown["misses"] * before["budget"]["slot_size"]


def test_a_long_step_lets_a_signal_in_and_holds_nothing(checkpoint, reference, monkeypatch):
    def slow(*arguments):
        reads.append(arguments)
        if reads[0] is arguments:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.6)
        read(*arguments)

    reads, read = [], CheckpointSource.read
    fail_planned_reads(monkeypatch)
    with MoE(checkpoint, prefetch=False) as model:
        monkeypatch.setattr(CheckpointSource, "read", slow)
        with pytest.raises(KeyboardInterrupt):
            model(IDS)
        assert len(reads) == 8  # the first layer's
        assert_idle(model)
        assert_close(model(IDS).logits, reference(IDS).logits)
