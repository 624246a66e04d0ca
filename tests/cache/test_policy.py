"""Eviction and lookahead, on made-up routing."""

import sys

import numpy as np
import torch

from harness import shrink_cache
from moe_infinity import MoE
from moe_infinity.cache.policy import ActivationPolicy
from moe_infinity.cache.prefetch import Lookahead, is_worth_reading
from moe_perf.replay import Recording, sweep
from tiny import save_tiny


def topical(requests, experts=16, layers=6):
    """Routing in which each request favours the experts of one of three topics."""
    draw = np.random.default_rng(0)
    topics = draw.dirichlet(np.full(experts, 0.4), size=(3, 2, layers))

    def routes(chances, tokens):
        scores = np.log(chances + 1e-9) + draw.gumbel(size=(tokens, layers, experts))
        return np.argsort(-scores)[..., :3] + experts * np.arange(layers)[:, None]

    picks = [topics[at % 3] for at in range(requests)]
    return Recording(
        experts, [(routes(asked, 12), routes(answered, 16)) for asked, answered in picks]
    )


def test_the_policy_beats_lru_and_lfu_in_batches():
    rates = sweep(topical(48), [0.125, 0.25, 0.5], streams=12)
    for lru, lfu, ours, _, belady in zip(*rates.values(), strict=True):
        assert max(lru, lfu) <= ours <= belady


def test_traces_of_similar_requests_raise_the_hit_rate():
    rates = sweep(topical(48), [0.25], streams=1)
    assert rates["ours with traces"][0] > rates["ours"][0] + 0.01


def test_a_prompt_s_scan_leaves_a_stream_its_experts(tmp_path):
    folder = save_tiny(tmp_path, "mixtral", num_local_experts=64)
    with shrink_cache(MoE(folder, {"prefetch": False}), 32) as x:
        pager, layers = x._model.pager, x._model.generator.module.model.layers

        def step(routes, sequences):
            pager.begin_step(len(routes), sequences, streams=1)
            for layer in layers:
                layer.mlp.experts(torch.ones(len(routes), 44), routes, torch.ones(routes.shape))

        stream, prompt = torch.tensor([[0, 1]]), torch.arange(2, 64).repeat(4).view(-1, 2)
        step(stream, 1)
        for _ in range(12):
            step(torch.cat([stream, prompt]), 2)
        before = pager.counts().misses
        step(stream, 1)
        assert pager.counts().misses == before


def test_lookahead_depth_follows_precision():
    lookahead = Lookahead(cached={100})
    for used, expected in (({101, 102}, [100, 101, 102]), ({101, 102, 103}, [100, 101, 102, 103])):
        for _ in range(100):
            chosen = lookahead.choose(1, 100, range(100, 104), [[0, 1, 2, 3, 4]], idle=9)
            lookahead.score(1, used)
        assert chosen == expected


def test_a_slow_disk_is_given_only_sure_guesses():
    assert [is_worth_reading(0.75, idle) for idle in (0, 0.5, 1)] == [False, False, True]
    assert is_worth_reading(0.99, idle=0)
    assert not is_worth_reading(0.6, idle=9)


def test_bookkeeping_does_not_grow_with_the_number_of_experts():
    def lines_run(experts):
        policy, count = ActivationPolicy([layer for layer in range(8) for _ in range(experts)]), [0]
        for key in range(8 * experts):
            policy.add(key)

        def tracer(*_):
            count[0] += 1
            return tracer

        sys.settrace(tracer)
        for step in range(50):
            policy.begin_step(1, 1)
            for layer in range(8):
                policy.observe(layer, {layer * experts + step % 16: 1}, 1)
                policy.add(policy.evict(()))
        sys.settrace(None)
        return count[0]

    assert lines_run(2048) < 1.2 * lines_run(16)
