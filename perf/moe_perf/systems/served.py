"""This project's engine behind the real Triton, streaming over gRPC."""

import asyncio
import contextlib
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from moe_client import AsyncClient
from moe_converter.repository import convert
from moe_infinity.config import Config
from moe_perf.peak import peak_bytes
from moe_perf.systems import Setup
from moe_server.endpoints import Endpoints
from moe_server.launcher import Server, triton_server


@contextlib.contextmanager
def serving(model: str, config: Config, settled: bool = True) -> Iterator[Server]:
    """A server that is ready, on ports of its own. If `settled`, any store of its is built."""
    with tempfile.TemporaryDirectory() as repository:
        convert(model, config, Path(repository))
        with triton_server(Path(repository), Endpoints.unused()) as server:
            server.wait_until_ready(threading.Event())
            time.sleep(settled)  # until the metrics are published
            while settled and 0 < server.endpoints.metric("moe_store_built_ratio") < 1:
                time.sleep(1)
            yield server


def engine_process(server: Server) -> psutil.Process:
    return max(server.process.children(), key=lambda child: child.memory_info().rss)


def engine_memory(server: Server) -> tuple[int, int]:
    """Resident bytes of the engine's process: now, and at their most."""
    engine = engine_process(server)
    return engine.memory_info().rss, peak_bytes(engine.pid)


class Triton:
    def __init__(self, setup: Setup) -> None:
        self._running = contextlib.ExitStack()
        self._url = self._running.enter_context(
            serving(setup.weights, Config.parse(setup.config))
        ).url

    def run(self, prompts: list[list[int]], new_tokens: int) -> list[float]:
        return asyncio.run(self._run(prompts, new_tokens))

    async def _run(self, prompts: list[list[int]], new_tokens: int) -> list[float]:
        async def stream(prompt: list[int]) -> list[float]:
            chunks = client.stream(prompt, max_tokens=new_tokens, temperature=0, ignore_eos=True)
            return [time.perf_counter() - start async for _ in chunks]

        async with AsyncClient(self._url) as client:
            start = time.perf_counter()
            streams = await asyncio.gather(*map(stream, prompts))
        return [max(times) for times in zip(*streams, strict=True)]

    def counters(self) -> dict[str, float]:
        return {}

    def close(self) -> dict[str, Any]:
        self._running.close()
        return {}
