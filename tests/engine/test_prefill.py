"""A long prefill says how far it has come, and ends early if nobody wants it."""

import threading
import time

import pytest

from harness import (
    Job,
    engine_for,
    fail_planned_reads,
    greedy,
    random_prompts,
    wait_for,
)
from moe_infinity.engine import prefill
from moe_infinity.engine.request import Prompt
from moe_infinity.errors import CancelledError, StoppedError
from moe_infinity.kernels import native
from moe_infinity.storage.source import CheckpointSource
from tiny import load_reference, save_tiny

LAYERS = 6
(PROMPT,) = random_prompts(120)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("deep"), "mixtral", num_hidden_layers=LAYERS)


@pytest.fixture(params=["native", "torch"])
def slow(request, deep, monkeypatch):
    """An engine in which each layer of a prefill waits for the disk so long that the core pauses,
    and the reads that it has made. Emptying `delays` ends that."""

    def read(*arguments):
        reads.append(arguments)
        time.sleep(sum(delays))
        real(*arguments)

    reads, real = [], CheckpointSource.read
    if request.param == "torch":
        monkeypatch.setattr(native, "available", lambda: False)
    fail_planned_reads(monkeypatch)
    monkeypatch.setattr(CheckpointSource, "read", read)
    delays = []
    with engine_for(deep, slots=1, prefetch=False) as engine:
        reads.clear()
        delays.append(0.07)
        yield engine, reads, delays


def test_progress_comes_from_within_one_pass(slow):
    class Watched(Job):
        def _on_progress(self, request):
            if found := request.completions[0].prefill:
                seen[found.processed] = found
            super()._on_progress(request)

    engine, seen = slow[0], {}
    Watched(engine, PROMPT, max_tokens=1, request={"reports_prefill": True}).wait()
    assert engine.stats()["steps"] == 1
    assert list(seen) == sorted(seen)
    assert {0, 20, 40, 60, 80, 100} <= seen.keys()
    assert (seen[0].total, seen[0].seconds_left) == (120, None)
    assert seen[40].seconds_left == pytest.approx(2 * seen[40].seconds)
    assert (engine.stats()["prefill_tokens"], engine.prefills.current()) == (120, [])


def test_stopping_does_not_wait_for_the_pass(slow):
    engine, reads, _ = slow
    job = Job(engine, PROMPT)
    wait_for(lambda: reads)
    engine.stop()
    with pytest.raises(StoppedError):
        job.wait()
    assert len(reads) <= 4 * 8


@pytest.mark.parametrize("is_agents", [False, True])
def test_a_cancelled_pass_is_given_up_unless_an_agent_may_retry(slow, deep, monkeypatch, is_agents):
    monkeypatch.setattr(prefill, "_WORTH_GIVING_UP", 0.1)
    monkeypatch.setattr("harness.Prompt", lambda *each: Prompt(*each, is_agents=is_agents))
    (engine, reads, delays), left = slow, threading.Event()
    job = Job(engine, PROMPT, request={"is_cancelled": left.is_set})
    wait_for(lambda: reads)
    left.set()
    with pytest.raises(CancelledError):
        job.wait()
    assert (len(reads) > 4 * 8) == is_agents
    delays.clear()
    (again,) = Job(engine, PROMPT).wait()
    assert again.answer == greedy(load_reference(deep), PROMPT)
    assert bool(again.prompt.cached_tokens) == is_agents


def test_stopping_does_not_wait_for_the_pass_of_an_agent_that_has_left(slow, monkeypatch):
    monkeypatch.setattr("harness.Prompt", lambda *each: Prompt(*each, is_agents=True))
    (engine, reads, _), left = slow, threading.Event()
    job = Job(engine, PROMPT, request={"is_cancelled": left.is_set})
    wait_for(lambda: reads)
    left.set()
    engine.stop()
    with pytest.raises(StoppedError):
        job.wait()
    assert len(reads) <= 4 * 8
