"""Continuous and padded batching, against transformers."""

import threading
import time

import pytest
import torch

from harness import (
    PROMPTS,
    Job,
    assert_close,
    assert_idle,
    engine_for,
    greedy,
    random_prompts,
    wait_for,
)
from moe_infinity.config import Config
from moe_infinity.engine.engine import Engine
from moe_infinity.engine.kv_capacity import KVCapacity
from moe_infinity.errors import CancelledError, OverloadedError, StoppedError
from moe_infinity.loading.load import load
from moe_infinity.memory.budget import Budget
from tiny import load_reference, save_tiny


@pytest.fixture(scope="module")
def engine(checkpoint):
    with engine_for(checkpoint, slots=6, max_batch_size=4) as running:
        yield running
        assert running.stats()["kv_bytes"] == 0
        assert_idle(running.model)


@pytest.fixture(scope="module", params=["attention", "hybrid", "padded"])
def either(request, engine, reference, tmp_path_factory):
    """An engine of each kind, and its oracle."""
    if request.param == "attention":
        yield engine, reference
        return
    family = "qwen3_next" if request.param == "hybrid" else "t5"
    folder = save_tiny(tmp_path_factory.mktemp(family), family, max_position_embeddings=16384)
    with engine_for(folder, max_batch_size=4) as other:
        yield other, load_reference(folder)


def test_requests_join_and_leave_at_any_step(either):
    engine, reference = either
    prompts, jobs = random_prompts(1, 40, 16, 17, 3, 700, 33, 2, 32), []
    for at, prompt in enumerate(prompts):
        jobs.append(Job(engine, prompt, max_tokens=3 + 5 * at % 23))
        time.sleep(0.005)
    for at, (prompt, job) in enumerate(zip(prompts, jobs, strict=True)):
        assert job.answers() == [greedy(reference, prompt, 3 + 5 * at % 23)]


def test_a_seed_gives_the_same_draws_whatever_is_in_the_batch(either):
    engine, _ = either
    options = {"temperature": 1.5, "seed": 7, "max_tokens": 20}
    (alone,) = Job(engine, PROMPTS[0], **options).answers()
    others = Job(engine, *PROMPTS[1:], temperature=1, max_tokens=30)
    first, second = Job(engine, PROMPTS[0], **options, n=2).answers()
    assert first == alone != second
    assert Job(engine, PROMPTS[0], **options | {"seed": 8}).answers() != [alone]
    others.wait()


def test_cancelling_frees_a_request_within_a_step(either):
    engine, reference = either
    left, before = threading.Event(), engine.stats()["steps"]
    job = Job(engine, PROMPTS[0], max_tokens=9000, request={"is_cancelled": left.is_set})
    neighbour = Job(engine, PROMPTS[1], max_tokens=30)
    wait_for(lambda: job.reports)
    left.set()
    steps = engine.stats()["steps"]
    with pytest.raises(CancelledError):
        job.wait()
    assert job.request.completions[0].answered <= steps - before + 2
    assert neighbour.answers() == [greedy(reference, PROMPTS[1], 30)]


def test_a_cancelled_prefill_stops_at_the_next_step(engine):
    before = engine.stats()["steps"]
    leaving = {"is_cancelled": lambda: engine.stats()["steps"] >= before + 2}
    job = Job(engine, random_prompts(9000)[0], request=leaving)
    with pytest.raises(CancelledError):
        job.wait()
    assert engine.stats()["steps"] - before == 2


def test_choices_share_one_prefill(engine, reference):
    (prompt,), before = random_prompts(75, seed=5), engine.stats()["prefix_cache_tokens"]
    assert Job(engine, prompt, n=3).answers() == [greedy(reference, prompt)] * 3
    assert engine.stats()["prefix_cache_tokens"] - before == 2 * 75


def test_prompt_logprobs_equal_transformers_though_the_prompt_is_cached(engine, reference):
    (prompt,) = random_prompts(300, seed=6)
    Job(engine, prompt).wait()
    expected = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    beside = Job(engine, prompt, PROMPTS[0])
    jobs = [Job(engine, prompt, prompt_logprobs=1, max_tokens=n, n=2) for n in (0, 3)]
    for job, count in zip(jobs, (0, 3), strict=True):
        for completion in job.wait():
            steps = completion.prompt.logprobs
            own = torch.tensor([step[0].logprob for step in steps])
            assert_close(own, expected[range(299), prompt[1:]])
            assert [step[-1].token for step in steps] == expected.argmax(-1).tolist()
            assert completion.answer == greedy(reference, prompt, 3)[:count]
            assert (completion.finish_reason, completion.prompt.cached_tokens) == ("length", 0)
    assert beside.wait()[0].prompt.cached_tokens >= 288


def test_a_slow_tokenizer_holds_up_no_step(engine):
    threads, go_on = set(), threading.Event()

    def decode(ids):
        threads.add(threading.current_thread().name)
        go_on.wait(60)
        return "a" * len(ids)

    before = engine.stats()["steps"]
    job = Job(engine, PROMPTS[1], max_tokens=30, stop="aaa", decode=decode)
    wait_for(lambda: engine.stats()["steps"] == before + 30)
    go_on.set()
    (completion,) = job.wait()
    assert (completion.answered, completion.text, completion.finish_reason) == (3, "", "stop")
    assert threads == {"moe-output"}


def test_repetition_penalty_and_bias_equal_transformers(engine, reference):
    ours = Job(engine, PROMPTS[0], max_tokens=20, repetition_penalty=1.7, logit_bias={"9": 2.5})
    options = {"repetition_penalty": 1.7, "sequence_bias": [[[9], 2.5]]}
    assert ours.answers() == [greedy(reference, PROMPTS[0], 20, **options)]


def test_eos_min_tokens_and_stop_tokens(engine, reference):
    eager = {"logit_bias": {2: 100}, "ignore_eos": False}
    tokens = greedy(reference, PROMPTS[0])
    (at_once,), (later,) = (Job(engine, PROMPTS[0], **eager, min_tokens=n).wait() for n in (0, 3))
    assert (at_once.answer, at_once.finish_reason) == ([2], "stop")
    assert later.answer == [*tokens[:3], 2]
    assert Job(engine, PROMPTS[0], stop_token_ids=[tokens[2]]).answers() == [
        tokens[: tokens.index(tokens[2]) + 1]
    ]


def test_a_second_turn_reuses_the_first_one_s_pages(engine, reference):
    (history,) = random_prompts(100, seed=3)
    (answer,) = Job(engine, history, max_tokens=20).answers()
    before, turn = engine.stats()["prefix_cache_tokens"], history + answer + PROMPTS[1]
    assert Job(engine, turn).answers() == [greedy(reference, turn)]
    assert engine.stats()["prefix_cache_tokens"] - before == 119
    turn[5] += 1
    assert Job(engine, turn).answers() == [greedy(reference, turn)]


def test_answers_that_outgrow_kv_memory_take_turns(checkpoint, reference, monkeypatch):
    monkeypatch.setattr(KVCapacity, "fits", lambda _, pages, activations: pages[0] <= 7)
    with engine_for(checkpoint) as engine:
        assert Job(engine, *PROMPTS, max_tokens=60).answers() == [
            greedy(reference, p, 60) for p in PROMPTS
        ]
        assert engine.stats()["steps"] > 70


@pytest.mark.parametrize("hog", ["every place", "all the memory"])
def test_a_short_request_gets_past_one_that_has(checkpoint, reference, monkeypatch, hog):
    prompt, choices = (PROMPTS[0], 100) if hog == "every place" else (random_prompts(600)[0], 1)
    monkeypatch.setattr(KVCapacity, "fits", lambda _, pages, activations: pages[0] <= 39)
    with engine_for(checkpoint, max_batch_size=4) as engine:
        steps = []
        slowly = {"is_cancelled": lambda: time.sleep(0.03)}
        long = Job(engine, prompt, n=choices, max_tokens=20, request=slowly)
        wait_for(lambda: long.reports)
        short = Job(
            engine, PROMPTS[1], max_tokens=2, request={"is_cancelled": lambda: steps.append(1)}
        )
        assert short.answers() == [greedy(reference, PROMPTS[1], 2)]
        assert len(steps) <= 3
        assert long.request.completions[-1].finish_reason is None
        wait_for(lambda: long.request.completions[3 % choices].finish_reason)
        assert long.request.completions[3 % choices].answer == greedy(reference, prompt, 20)


@pytest.mark.parametrize("options", [{}, {"prompt_logprobs": 1}], ids=["read", "scored"])
def test_a_short_request_is_answered_while_a_long_prompt_is(checkpoint, reference, options):
    with engine_for(checkpoint) as engine:
        steps, leave = [], threading.Event()
        slowly = {"is_cancelled": lambda: leave.wait(0.03)}
        long = Job(engine, *random_prompts(9000), request=slowly, **options)
        wait_for(lambda: engine.stats()["running"])
        short = Job(
            engine, PROMPTS[1], max_tokens=2, request={"is_cancelled": lambda: steps.append(1)}
        )
        assert short.answers() == [greedy(reference, PROMPTS[1], 2)]
        assert len(steps) <= 3
        assert not long.request.done


def test_a_lone_prompt_reads_each_expert_once(checkpoint, reference, monkeypatch):
    monkeypatch.setattr(Budget, "_resize", lambda budget: budget._cache.resize(4))
    (prompt,) = random_prompts(1500)
    with engine_for(checkpoint, prefetch=False) as engine:
        assert Job(engine, prompt, max_tokens=1).answers() == [greedy(reference, prompt, 1)]
        assert engine.stats()["misses"] == 3 * 8 + 2  # the last layer runs for one token


def test_streams_keep_moving_while_a_long_prompt_is_read(engine):
    stream = Job(engine, PROMPTS[0], max_tokens=9000, request={"deadline": time.monotonic() + 60})
    wait_for(lambda: stream.reports)
    before = stream.reports
    Job(engine, random_prompts(3000, seed=9)[0], max_tokens=1).wait()
    assert stream.reports - before >= 3000 // 256
    stream.request.deadline = 0
    with pytest.raises(CancelledError, match="deadline"):
        stream.wait()


def test_kv_memory_is_taken_from_the_cache_and_given_back(checkpoint):
    with engine_for(checkpoint) as engine:
        budget, cache = engine.model.generator.budget, engine.model.pager.cache
        budget.limit = budget.fixed + 1_000_000
        budget.remeasure = budget.notice_growth = lambda in_use: None
        slots, watch = [], lambda: slots.append(cache.capacity)
        Job(engine, PROMPTS[1], max_tokens=600, request={"is_cancelled": watch}).wait()
        assert slots[5] >= slots[-1] + 5
        with engine.model.lock:
            engine._batching._scheduler.prefixes.charge(1e9)
            engine._batching.rest()
        assert cache.capacity == 1_000_000 // cache.slot_size


def test_a_full_queue_refuses_and_closing_fails_the_rest(checkpoint):
    with engine_for(checkpoint, max_batch_size=2) as engine:
        endless = {"max_tokens": 30000}  # a short request would pass the queue, and end
        jobs = [Job(engine, PROMPTS[1], **endless) for _ in range(2)]
        wait_for(lambda: all(job.reports for job in jobs))
        jobs += [Job(engine, PROMPTS[1], **endless) for _ in range(engine.limits.most_waiting)]
        with pytest.raises(OverloadedError):
            Job(engine, PROMPTS[1])
    for job in jobs:
        with pytest.raises(StoppedError):
            job.wait()


def test_a_crash_of_the_engine_s_thread_fails_every_request(checkpoint):
    crashed = threading.Event()
    engine = Engine(load(checkpoint, Config()), on_crash=crashed.set)
    job = Job(engine, PROMPTS[0], max_tokens=9000)
    engine._batching._scheduler.schedule = lambda: 1 / 0
    with pytest.raises(StoppedError, match=r"crashed: division by zero"):
        job.wait()
    assert crashed.wait(5)
    with pytest.raises(StoppedError, match="crashed"):
        Job(engine, PROMPTS[0])
    engine.close()
