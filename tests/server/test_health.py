"""The server lives through a pause, and says so when it cannot answer."""

import asyncio
import contextlib
import json
import os
import shutil
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PROMPTS, Job, engine_for, greedy, run, wait_for
from moe_client import AsyncClient, Client
from moe_infinity.errors import StoppedError
from moe_server import health, vitals
from moe_server.launcher import Server, ServerError
from serving import KEY, serve


@contextlib.contextmanager
def paused(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


async def crowd(url, stop):
    """64 clients, of which a quarter hang up. What the others were answered."""
    answers = Counter()

    async def ask(client, hangs_up):
        while not stop.is_set():
            chunks = client.stream(PROMPTS[1], max_tokens=50 if hangs_up else 2, temperature=0)
            async with contextlib.aclosing(chunks):
                if hangs_up:
                    await anext(chunks)
                else:
                    answers[tuple([x async for chunk in chunks for x in chunk.token_ids])] += 1

    async with AsyncClient(url, timeout=120) as client:
        await asyncio.gather(*(ask(client, at % 4 == 0) for at in range(64)))
    return answers


def test_pauses_under_load_fail_no_request(checkpoint, reference):
    """Triton gives up on a backend that is silent for a second in `execute`, and then crashes."""
    stop = threading.Event()
    with serve("tiny", "--model", checkpoint) as served, ThreadPoolExecutor(1) as pool:
        answers = pool.submit(asyncio.run, crowd(served.url, stop))
        try:
            for at in range(8):
                time.sleep(0.5)
                # The engine alone is what swapping does, and is sure to be caught in `execute`.
                family = served.process.children(recursive=True)
                with paused(*(family if at % 2 else [served.engine_process()])):
                    time.sleep(1.5 if at else 3)
        finally:
            stop.set()
        assert list(answers.result()) == [tuple(greedy(reference, PROMPTS[1], 2))]
        with Client(served.url) as client:
            assert client.generate(PROMPTS[0], max_tokens=1).finish_reason
        served.process.kill()  # Triton may wait 20 s for a request whose client hung up


def is_healthy(served):
    try:
        with urllib.request.urlopen(f"{served.gateway}/health", timeout=60):
            return True
    except urllib.error.HTTPError as refusal:
        return refusal.code != 503


def test_a_touch_harms_no_batch_and_a_rewrite_fails_health(checkpoint, tmp_path):
    folder, rows = shutil.copytree(checkpoint, tmp_path / "tiny"), tmp_path / "rows.txt"
    weights, output = folder / "model.safetensors", tmp_path / "answers.jsonl"
    rows.write_text("".join(f"Row {at}\n" for at in range(200)))
    with serve("tiny", "--model", folder, openai=True) as served, ThreadPoolExecutor(1) as pool:
        flags = "--url", served.url, "--file", rows, "--output", output, "--max-tokens", 8
        batch = pool.submit(run, "moe-client", *flags)
        while not batch.done():
            weights.touch()
            time.sleep(0.2)
        batch.result()
        assert ["text" in json.loads(line) for line in output.read_bytes().splitlines()] == [
            True
        ] * 200
        assert is_healthy(served)

        with weights.open("r+b") as file:
            file.seek(-weights.stat().st_size // 2, os.SEEK_END)
            file.write(bytes(weights.stat().st_size // 4))
        wait_for(lambda: not is_healthy(served))
        status, body = served.post("/v1/completions", {"model": "tiny", "prompt": "a"})
        assert (status, "was modified" in body["error"]["message"]) == (503, True)


def part_of(server, name):
    (triton,), engine = server.process.children(), server.engine_process()
    (unary,) = set(triton.children()) - {engine}
    return {"Triton": triton, "the engine": engine, "the unary model": unary}[name]


@pytest.mark.parametrize("part", ["Triton", "the engine", "the unary model"])
def test_health_fails_while_a_part_hangs_and_the_launcher_gives_up(
    server, part, monkeypatch, tmp_path
):
    """A second launcher watches the shared server, with less patience and no power to kill."""
    monkeypatch.setattr(health, "PROBE_SECONDS", 0.3)
    launcher, kills = Server(part_of(server, "Triton"), server.endpoints, tmp_path, KEY), []
    launcher.process.poll, launcher.kill = lambda: None, lambda: kills.append(part)
    with paused(part_of(server, part)), ThreadPoolExecutor(1) as pool:
        healthy = pool.submit(is_healthy, server)
        with pytest.raises(ServerError, match=r"stopped answering.*in time"):
            launcher.watch(threading.Event())
        assert (kills, healthy.result()) == ([part], False)
    wait_for(lambda: is_healthy(server))


def test_a_stuck_engine_is_told_from_a_slow_one(checkpoint):
    entered, release = threading.Event(), threading.Event()

    def slow():
        entered.set()
        while not release.is_set():
            sum(range(1000))

    def stuck():
        entered.set()
        release.wait()

    def passes_for_two_minutes(signs):
        for _ in range(int(120 / vitals.LOOK_SECONDS)):
            time.sleep(0.001)
            signs.look()
        with contextlib.suppress(StoppedError):
            signs.check()
            return True
        return False

    with engine_for(checkpoint) as engine:
        signs = vitals.Vitals(engine)
        assert passes_for_two_minutes(signs)  # idle
        for step, passes in ((slow, True), (stuck, False)):
            entered.clear(), release.clear()
            job = Job(engine, PROMPTS[0], request={"is_cancelled": step})
            try:
                assert entered.wait(60)
                assert passes_for_two_minutes(signs) == passes
            finally:
                release.set()
            job.wait()
        assert passes_for_two_minutes(signs)
