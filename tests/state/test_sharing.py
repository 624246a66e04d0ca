"""What one request may take over from another: state, under the same salt, and no random draws."""

import pytest

from harness import Job, engine_for, greedy, random_prompts
from moe_infinity.config import Config
from moe_infinity.engine.params import SamplingParams
from moe_infinity.errors import ConfigError, RequestError
from tiny import load_reference, save_tiny

PREAMBLE, SECRET, GUESS, REST = random_prompts(250, 6, 6, 300)
PROMPT = PREAMBLE + SECRET + REST


@pytest.fixture(scope="module", params=["qwen3_moe", "qwen3_next"])
def folder(request, tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("a"), request.param, max_position_embeddings=4096)


def cached(*jobs):
    return [completion.prompt.cached_tokens for job in jobs for completion in job.wait()]


def test_a_salt_hides_whether_a_guess_was_right(folder, tmp_path):
    with engine_for(folder, prefix_cache_path=tmp_path) as engine:
        cached(Job(engine, PROMPT, cache_salt="owner"))
        assert cached(Job(engine, PROMPT, cache_salt="right")) == [0]
        assert cached(Job(engine, PREAMBLE + GUESS + REST, cache_salt="wrong")) == [0]
        assert cached(Job(engine, PROMPT)) == [0]
        assert cached(Job(engine, PROMPT, cache_salt="owner")) >= [512]
        with engine.model.lock:  # so that they all arrive in one step
            together = [Job(engine, REST, cache_salt=salt) for salt in "aba"]
        assert cached(*together) == [0, 0, len(REST)]
    with engine_for(folder, prefix_cache_path=tmp_path) as engine:
        assert cached(Job(engine, PROMPT, cache_salt="stranger")) == [0]
        assert cached(Job(engine, PROMPT, cache_salt="owner")) == [512]


@pytest.mark.parametrize("salt", ["", "x" * 1025, "\ud800", 7], ids=range(4))
def test_a_bad_salt_is_named(salt):
    with pytest.raises(RequestError, match="cache_salt"):
        SamplingParams(cache_salt=salt)


def test_without_prefix_caching_nothing_is_reused(folder):
    with engine_for(folder, enable_prefix_caching=False) as engine:
        jobs = [Job(engine, PROMPT, n=2)]
        jobs[0].wait()
        jobs.append(Job(engine, PROMPT, PROMPT))
        assert cached(*jobs) == [0] * 4
        assert jobs[1].answers() == [greedy(load_reference(folder), PROMPT)] * 2
        stats = engine.stats()
    assert (stats["prefix_cache_tokens"], stats["prefix_cache_bytes"]) == (0, 0)
    with pytest.raises(ConfigError, match="needs enable_prefix_caching"):
        Config.parse(enable_prefix_caching=False, prefix_cache_path=folder)


def test_a_seed_of_minus_one_is_a_fresh_draw(checkpoint):
    with engine_for(checkpoint) as engine:

        def draws(seed):
            jobs = [Job(engine, SECRET, temperature=5, max_tokens=24, seed=seed) for _ in range(2)]
            return len({tuple(job.answers()[0]) for job in jobs})

        assert [draws(-1), draws("-1"), draws(-2), draws(0)] == [2, 2, 1, 1]
