"""The server lives through a pause, and says so when it cannot answer."""

import asyncio
import contextlib
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import PROMPTS, greedy
from moe_client import AsyncClient, Client
from serving import serve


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


def test_pauses_under_load_fail_no_request(checkpoint, stock):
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
        assert list(answers.result()) == [tuple(greedy(stock, PROMPTS[1], 2))]
        with Client(served.url) as client:
            assert client.generate(PROMPTS[0], max_tokens=1).finish_reason
        served.process.kill()  # Triton may wait 20 s for a request whose client hung up
