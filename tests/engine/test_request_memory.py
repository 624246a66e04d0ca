"""Requests' own data stays inside its share of the limit."""

import pytest

from harness import PROMPTS, Job, engine_for, greedy, random_prompts, wait_for
from moe_infinity.errors import MemoryLimitError, OverloadedError

WORDY = {"n": 8, "logprobs": 20, "max_tokens": 200}


@pytest.fixture(scope="module")
def engine(checkpoint):
    with engine_for(checkpoint) as running:
        running._request_memory.most = 3 << 20
        yield running
        wait_for(lambda: running.stats()["request_bytes"] == 0)


def test_what_cannot_fit_is_refused_at_the_door(engine):
    for options in (WORDY, {"prompt_logprobs": 20, "n": 16}):
        with pytest.raises(MemoryLimitError, match=r"may hold 3\.00 MiB.*stream it"):
            Job(engine, PROMPTS[0], **options)


def test_what_grows_too_far_fails_alone(engine, reference):
    job = Job(engine, PROMPTS[0], **WORDY, ignore_eos=False, logit_bias={2: -100})
    beside = Job(engine, PROMPTS[1], max_tokens=60, logprobs=0)
    with pytest.raises(MemoryLimitError):
        job.wait()
    assert job.request.completions[0].answered < 70
    assert beside.answers() == [greedy(reference, PROMPTS[1], 60)]


def test_queued_prompts_count_but_a_small_request_still_gets_in(engine):
    (long,) = random_prompts(30000)
    first = Job(engine, long)
    with pytest.raises(OverloadedError, match="other requests hold"):
        Job(engine, long)
    Job(engine, PROMPTS[1]).wait()
    first.request.deadline = 0
