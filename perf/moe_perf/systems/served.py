"""This project's engine behind the real Triton, streaming over gRPC."""

import asyncio
import contextlib
import threading
import time
from pathlib import Path
from typing import Any

from moe_client import AsyncClient
from moe_converter.repository import convert
from moe_infinity.config import Config
from moe_perf.systems import Setup
from moe_server.launcher import Endpoints, triton_server


class Triton:
    def __init__(self, setup: Setup) -> None:
        repository, endpoints = Path(setup.scratch) / "repository", Endpoints.unused()
        convert(setup.weights, Config.parse(setup.config), repository)
        self._running, self._url = contextlib.ExitStack(), endpoints.address(endpoints.grpc)
        server = self._running.enter_context(triton_server(repository, endpoints))
        server.wait_until_ready(threading.Event())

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

    def close(self) -> dict[str, Any]:
        self._running.close()
        return {}
