"""Seeded arrivals, cancellations, prefix hits, grammars, limits and read errors, all at once."""

import random
import time

import pytest

from harness import Job, assert_idle, engine_for, fail_planned_reads, random_prompts, wait_for
from moe_infinity.engine.kv_capacity import KVCapacity
from moe_infinity.engine.params import SamplingParams
from moe_infinity.errors import CancelledError, MemoryLimitError, RequestError, StorageError
from moe_infinity.storage.source import CheckpointSource
from moe_infinity.text.frontend import Frontend
from moe_infinity.text.tokenizer import Tokenizer
from tiny import byte_tokenizer, save_tiny

FAMILIES = {
    "full": "qwen3_moe",
    "sliding": "gpt_oss",
    "latent": "deepseek_v3",
    "recurrent": "qwen3_next",
}
STEMS = random_prompts(1, 40, 90)


def requests(draw, frontend):
    for _ in range(24):
        prompt = draw.choice(STEMS) + random_prompts(draw.randrange(20), seed=draw.randrange(3))[0]
        options = {"max_tokens": draw.randint(1, 14), "n": draw.choice([1, 1, 3]), "seed": 1}
        options |= draw.choice(
            [{}, {"logprobs": 2}, {"prompt_logprobs": 0}, {"guided_regex": "[a-f]{3,9}"}]
        )
        mask = frontend.prepare(prompt, SamplingParams.parse(options)).prompt.constraint
        yield prompt, options | {"constraint": mask}


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_request_ends_once_with_its_own_tokens_or_a_clear_error(kind, tmp_path, monkeypatch):
    draw, fits, faults = random.Random(kind), KVCapacity.fits, random.Random(0)
    fail_planned_reads(monkeypatch)
    with engine_for(save_tiny(tmp_path, FAMILIES[kind]), slots=12, max_batch_size=5) as engine:
        asked = list(
            requests(
                draw, Frontend(Tokenizer(byte_tokenizer()), engine.limits, [2], engine.growing)
            )
        )
        alone = [Job(engine, prompt, **options | {"n": 1}).answers() for prompt, options in asked]
        read = CheckpointSource.read

        def flaky(*arguments):
            if faults.random() < 0.004:
                raise StorageError("a bad sector")
            read(*arguments)

        monkeypatch.setattr(CheckpointSource, "read", flaky)
        monkeypatch.setattr(KVCapacity, "fits", lambda *a: fits(*a) and max(a[1]) <= 20)
        jobs = []
        for prompt, options in asked:
            patience = iter(range(draw.choice([3, 9, 10**6, 10**6]), -(10**6), -1))
            leaves = {"is_cancelled": lambda patience=patience: next(patience) <= 0}
            jobs.append(Job(engine, prompt, request=leaves, **options))
            with pytest.raises((RequestError, MemoryLimitError)):
                Job(engine, prompt, max_tokens=10**6, logprobs=20)
            time.sleep(draw.random() / 50)
        answered = 0
        for job, solo, (_, options) in zip(jobs, alone, asked, strict=True):
            try:
                answers = job.answers()
            except (CancelledError, StorageError):
                continue
            assert answers == solo * options["n"]
            answered += 1
        assert answered >= 8
        wait_for(lambda: not engine.stats()["request_bytes"])
        with engine.model.lock:
            stats, budget = engine.stats(), engine.model.generator.budget
            assert (stats["kv_bytes"], stats["running"], stats["waiting"]) == (0, 0, 0)
            assert budget.reserved == stats["prefix_cache_bytes"]
            assert_idle(engine.model)
    assert [job.endings for job in jobs] == [1] * len(jobs)
