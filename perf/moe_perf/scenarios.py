"""The server's figures under a memory limit."""

import asyncio
import json
import os
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from moe_client import AsyncClient, Client, ClientError
from moe_converter.repository import render, served_name
from moe_infinity.checkpoint.locate import locate
from moe_infinity.config import Config
from moe_infinity.memory.units import mib
from moe_perf.analyzer import find_analyzer
from moe_perf.cgroup import memory_cgroup
from moe_perf.compare import drop_page_cache
from moe_perf.load import LoadTest, input_data
from moe_perf.systems.served import engine_memory, serving
from moe_perf.workloads import DEFAULT_MODEL, long_prompt, short_prompts
from moe_server.endpoints import Endpoints
from moe_server.launcher import triton_server

GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT_TOKENS, NEW_TOKENS = 16, 8  # of the requests that perf_analyzer and the overload send


def second_turn(model: str, config: Config, tokenizer: Any) -> None:
    """A server that has seen the first turn, and a new one that has not."""
    history, question = long_prompt(tokenizer, 1000, seed=0), short_prompts(tokenizer)[0]
    turn, results = list[int](), []
    for remembers in (True, False):
        with (
            serving(model, Config.parse(config, dtype="float32")) as server,
            Client(server.url) as client,
        ):
            answer = client.generate(history if remembers else question, max_tokens=16, **GREEDY)
            turn = turn or history + answer.token_ids + question
            start, chunks = time.perf_counter(), client.stream(turn, max_tokens=16, **GREEDY)
            first = next(chunks)
            results.append((time.perf_counter() - start, [c.token_ids for c in (first, *chunks)]))
    (cached, one), (fresh, other) = results
    print(
        f"Second turn: first token in {cached:.2f} s, against {fresh:.2f} s; "
        f"same output: {one == other}"
    )


def dead_prefixes(model: str, config: Config, tokenizer: Any) -> None:
    """One stream's hit rate, before and after 500 unrelated prompts and a minute of decoding."""
    questions, draw = short_prompts(tokenizer), random.Random(0)
    with serving(model, config) as server, Client(server.url) as client:

        def counts() -> list[float]:
            time.sleep(1)  # until the metrics are next published
            return [server.endpoints.metric(f"moe_expert_{x}_total") for x in ("hits", "misses")]

        def hit_rate() -> float:
            client.generate(questions[0], max_tokens=48, **GREEDY)
            before = counts()
            for question in questions[1:4]:
                client.generate(question, max_tokens=48, **GREEDY)
            hits, misses = (b - a for a, b in zip(before, counts(), strict=True))
            return hits / (hits + misses)

        fresh, prompts = hit_rate(), [draw.sample(range(100, 40000), 24) for _ in range(500)]
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda prompt: client.generate(prompt, max_tokens=1), prompts))
        held, start = server.endpoints.metric("moe_prefix_cache_bytes"), time.monotonic()
        while time.monotonic() < start + 60:
            client.generate(draw.choice(questions[4:]), max_tokens=96, **GREEDY)
        later, left = hit_rate(), server.endpoints.metric("moe_prefix_cache_bytes")
    sizes = f"{mib(int(held))} of prefixes, of which {mib(int(left))} are left"
    print(f"Hit rate: {fresh:.3f} fresh, {later:.3f} after {sizes}")


async def _tokens_per_second(url: str, prompts: list[list[int]]) -> float:
    """From the first request to the last token, with answers of different lengths."""
    async with AsyncClient(url) as client:
        start = time.perf_counter()
        answers = await asyncio.gather(
            *(
                client.generate(p, max_tokens=48 + 8 * (at % 5), **GREEDY)
                for at, p in enumerate(prompts)
            )
        )
    return sum(len(answer.token_ids) for answer in answers) / (time.perf_counter() - start)


async def _overload(url: str, prompts: list[list[int]], rate: float) -> Counter[str]:
    async def ask(at: int) -> str:
        await asyncio.sleep(at / rate)
        try:
            await client.generate(prompts[at], max_tokens=NEW_TOKENS, **GREEDY)
        except ClientError as error:
            return str(error).partition(":")[0]
        return "answered"

    async with AsyncClient(url, timeout=600) as client:
        return Counter(await asyncio.gather(*map(ask, range(len(prompts)))))


def _analyze(url: str, model: str, data: Path, concurrency: int, requests: int) -> float:
    test = LoadTest(find_analyzer(), url, served_name(model), data, False, NEW_TOKENS)
    return test.measure("concurrency", concurrency, requests).requests_per_second


def _baseline(model: str, config: Config, data: Path) -> float:
    name, checkpoint = served_name(model), locate(model)
    files = render(model, config)[name] | {
        "1/model.py": "from moe_perf.baseline import Baseline as TritonPythonModel\n"
    }
    drop_page_cache(checkpoint.files)
    with (
        tempfile.TemporaryDirectory() as repository,
        memory_cgroup(config.memory_limit or 0) as group,
    ):
        Path(repository, name, "1").mkdir(parents=True)
        for file, text in files.items():
            Path(repository, name, file).write_text(text)
        os.environ["MOE_BASELINE_CGROUP"] = str(group.folder)
        os.environ["MOE_BASELINE_MODEL"] = str(checkpoint.folder)
        with triton_server(Path(repository), Endpoints.unused()) as server:
            server.wait_until_ready(threading.Event())
            return _analyze(server.url, model, data, 16, 16)


def main(model: str = DEFAULT_MODEL, limit: str = "1536MiB") -> None:
    """Streams, a second turn, overload and dead prefixes, through Triton."""
    config, tokenizer = Config.parse(memory_limit=limit), AutoTokenizer.from_pretrained(model)
    second_turn(model, config, tokenizer)
    dead_prefixes(model, config, tokenizer)
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        data, prompts = Path(file.name), short_prompts(tokenizer)
        data.write_text(json.dumps(input_data(tokenizer, PROMPT_TOKENS, NEW_TOKENS, False)))
        with serving(model, config) as server:
            alone = [asyncio.run(_tokens_per_second(server.url, [p])) for p in prompts[:3]]
            print(f"1 stream: {sorted(alone)[1]:.1f} tokens/s")
            for batch in (prompts[32:], prompts[:32]):
                rate = asyncio.run(_tokens_per_second(server.url, batch))
                print(f"{len(batch)} streams: {rate:.1f} tokens/s")
            ours, most = (_analyze(server.url, model, data, *load) for load in ((16, 48), (64, 64)))
            flood = [long_prompt(tokenizer, PROMPT_TOKENS, seed) for seed in range(int(100 * most))]
            outcomes = asyncio.run(_overload(server.url, flood, rate=5 * most))
            _, peak = engine_memory(server)
            print(f"At 5 x {most:.1f} requests/s: {dict(outcomes)}; peak {mib(peak)}")
        plain = _baseline(model, config, data)
        print(f"Concurrency 16: {ours:.2f} requests/s; a plain wrapper, {plain:.3f}")
