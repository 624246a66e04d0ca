"""A model with recurrent layers, through Triton."""

import asyncio
import contextlib

import pytest

from harness import PROMPTS, greedy, random_prompts, wait_for
from moe_client import AsyncClient, Client, ClientError
from serving import serve
from tiny import load_reference, save_byte_tokenizer, save_tiny

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints") / "hybrid"
    return save_byte_tokenizer(save_tiny(folder, "qwen3_next", max_position_embeddings=262144))


@pytest.fixture(scope="module")
def served(folder):
    with serve("hybrid", "--model", folder, "--max-batch-size", 16) as running:
        yield running


@pytest.fixture
def client(served):
    with Client(served.url) as connected:
        yield connected
    served.wait_until_idle()


def test_a_second_turn_hits_though_the_template_drops_the_reasoning(served, client, folder):
    history, opening, rest = random_prompts(1000, 3, 40)
    client.generate(history + opening, max_tokens=30, **GREEDY)
    answer = client.generate(history + rest, max_tokens=8, **GREEDY)
    assert answer.token_ids == greedy(load_reference(folder), history + rest)
    wait_for(lambda: served.metric("moe_prefix_cache_tokens_total") >= 0.9 * len(history + rest))


def test_a_late_short_request_finishes_first(served, client):
    with contextlib.closing(client.stream(PROMPTS[0], max_tokens=200_000, **GREEDY)) as long:
        next(long)
        assert client.generate(PROMPTS[1], max_tokens=3, **GREEDY).finish_reason == "length"
        assert next(long).finish_reason is None


def test_sixteen_chats_with_no_max_tokens_run_together(served, client):
    async def chat(each, number):
        messages = [{"role": "user", "content": f"Hello {number}"}]
        return await each.generate(messages, logit_bias={2: 100}, min_tokens=40)

    async def all_chats():
        async with AsyncClient(served.url) as each:
            return await asyncio.gather(*(chat(each, number) for number in range(16)))

    before = served.metric("moe_steps_total")
    assert [len(answer.token_ids) for answer in asyncio.run(all_chats())] == [40] * 16
    served.wait_until_idle()
    assert served.metric("moe_steps_total") - before < 3 * 41


def test_a_cancelled_prefill_stops(served, client):
    before = served.metric("moe_steps_total")
    with Client(served.url, timeout=1.5) as impatient, pytest.raises(ClientError, match="in time"):
        impatient.generate(random_prompts(200_000)[0], max_tokens=1)
    served.wait_until_idle()
    assert 0 < served.metric("moe_steps_total") - before < 200_000 // 1024
