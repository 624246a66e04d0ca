"""Eviction and lookahead, on made-up routing."""

import contextlib
import time

import numpy as np
import pytest
import torch

from harness import shrink_cache
from made_up import paged
from moe_infinity import MoE
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.native import core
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
            with pager.step(len(routes), sequences, streams=1):
                for layer in layers:
                    layer.mlp.experts(torch.ones(len(routes), 44), routes, torch.ones(routes.shape))

        stream, prompt = torch.tensor([[0, 1]]), torch.arange(2, 64).repeat(4).view(-1, 2)
        step(stream, 1)
        for _ in range(12):
            step(torch.cat([stream, prompt]), 2)
        before = pager.counts().misses
        step(stream, 1)
        assert pager.counts().misses == before


def experts(count, size=1):
    return [WeightBuffer.of(torch.ones(size, 1024))] * count


def use(cache, *keys):
    with cache.fetch(keys) as batches:
        list(batches)


def chosen_after(cache, outcomes, pause=0):
    """Which of the second layer's experts 0 to 3 are prefetched, once those predictions have had
    these outcomes. Each layer takes so long."""
    for used in outcomes:
        cache.observe(0, np.array([[0]]))
        cache.prefetch(1, np.array([[0, 1, 2, 3]]))
        chosen = [key - 8 for key in cache.expected()]
        cache.expect([])
        time.sleep(pause)
        cache.observe(1, np.array([used]))
    return chosen


@contextlib.contextmanager
def never_loading(seconds):
    """A cache that has measured its disk, has key 8, and from then on reads nothing."""
    with paged(experts(8), experts(8), slots=10, delays=[seconds] * 16) as found:
        use(cache := found.pager.cache, 8)
        core().moe_cache_close(cache._state)
        yield cache


def test_prefetching_goes_as_deep_as_predictions_are_right():
    with never_loading(0) as cache:
        assert chosen_after(cache, [[1, 2]] * 300) == [0, 1, 2]
        assert chosen_after(cache, [[1, 2, 3]] * 300) == [0, 1, 2, 3]


@pytest.mark.parametrize(("read", "layer", "expected"), [(0, 0.3, [0, 1, 2]), (0.2, 0, [0, 1])])
def test_a_slow_disk_is_given_only_sure_predictions(read, layer, expected):
    outcomes = [[1, 2], [1, 2], [1, 2], [1]] * 60
    with never_loading(read) as cache:
        chosen_after(cache, outcomes)
        chosen_after(cache, outcomes[:1], layer)
        assert chosen_after(cache, outcomes[:1]) == expected


def test_experts_of_different_sizes_waste_no_memory():
    with paged(experts(40, 3), experts(40), experts(40), slots=1) as found:
        cache, half = found.pager.cache, 100 * 4096
        cache.resize(cache.slots_in(half))
        for key in range(20):
            use(cache, key, 40 + key, 80 + key)
        assert sum(cache.layouts[key].size for key in range(120) if cache.has(key)) == half
