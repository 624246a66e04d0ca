"""Prefixes that outlive the process."""

import shutil
import stat

import pytest

from harness import Job, engine_for, greedy, random_prompts
from tiny import load_reference, save_tiny

PREAMBLE, SHORT, LONG, OTHER = random_prompts(1100, 9, 300, 1100)


@pytest.fixture(scope="module", params=["qwen3_moe", "gpt_oss", "qwen3_next"])
def folder(request, tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("a"), request.param, max_position_embeddings=4096)


def ask(folder, cache, *prompts, **config):
    """After a restart: the last prompt's answer, and how much of it was cached."""
    with engine_for(folder, prefix_cache_path=cache, **config) as engine:
        for prompt in prompts:
            (completion,) = Job(engine, prompt).wait()
    return completion.answer, completion.prompt.cached_tokens


def test_a_restart_keeps_the_preamble_and_damage_costs_only_time(folder, tmp_path):
    expected = greedy(load_reference(folder), PREAMBLE + SHORT)
    ask(folder, tmp_path, PREAMBLE + LONG, PREAMBLE + LONG[::-1])
    assert ask(folder, tmp_path, PREAMBLE + SHORT) == (expected, 1024)
    files = list(tmp_path.glob("*/*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert stat.S_IMODE(files[0].parent.stat().st_mode) == 0o700
    for path in files:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    assert ask(folder, tmp_path, PREAMBLE + SHORT) == (expected, 0)
    assert ask(folder, tmp_path, PREAMBLE + SHORT) == (expected, 1024)


def test_other_weights_or_arithmetic_share_nothing(checkpoint, tmp_path):
    other = save_tiny(
        tmp_path / "b", "mixtral", seed=1, sliding_window=None, max_position_embeddings=32768
    )
    ask(checkpoint, tmp_path, PREAMBLE)
    assert ask(other, tmp_path, PREAMBLE)[1] == 0
    assert ask(checkpoint, tmp_path, PREAMBLE, dtype="bfloat16")[1] == 0


def test_the_oldest_make_room_and_the_folder_may_be_removed(checkpoint, tmp_path):
    def size():
        return sum(path.stat().st_size for path in tmp_path.glob("*/*"))

    with engine_for(checkpoint, prefix_cache_path=tmp_path, prefix_cache_size=1_250_000) as engine:
        shutil.rmtree(tmp_path / "moe-prefixes")
        Job(engine, PREAMBLE).wait()
        one = size()
        Job(engine, OTHER).wait()
    assert one < size() <= 1_250_000 < 2 * one
    assert ask(checkpoint, tmp_path, OTHER)[1] == 1024
    assert ask(checkpoint, tmp_path, PREAMBLE)[1] == 512
