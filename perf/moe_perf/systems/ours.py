"""This project's engine, in process."""

import dataclasses
import threading
import time
from collections.abc import Sequence
from typing import Any

from moe_infinity.config import Config
from moe_infinity.engine.engine import Engine
from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.request import Prompt, Request
from moe_infinity.kernels.native import core
from moe_infinity.loading.load import load
from moe_infinity.loading.model import LoadedModel
from moe_perf.systems import Setup


def run_greedy(
    engine: Engine, prompts: Sequence[list[int]], new_tokens: int
) -> tuple[Request, list[float]]:
    """The finished request, and when every prompt had its nth token."""
    params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    done, times, start = threading.Event(), list[float](), time.perf_counter()

    def on_progress(request: Request) -> None:
        if min(completion.answered for completion in request.completions) > len(times):
            times.append(time.perf_counter() - start)
        if request.done:
            done.set()

    request = Request([Prompt(tokens, params) for tokens in prompts], on_progress)
    engine.submit(request)
    done.wait()
    if request.error is not None:
        raise request.error
    return request, times


def wait_until_filled(model: LoadedModel) -> None:
    """The cache fills itself while idle. The peers load all of their weights at the start."""
    before = -1
    while before < (before := model.pager.counts().bytes_read):
        time.sleep(0.5)


class InProcess:
    def __init__(self, setup: Setup) -> None:
        start = time.perf_counter()
        config = setup.config
        idle = config.pop("idle", None)  # seconds, in place of all that it takes to be resident
        self._engine = Engine(load(setup.weights, Config.parse(config)))
        self._load_seconds = time.perf_counter() - start
        if idle is not None:
            time.sleep(idle)
        elif setup.limit is None:
            wait_until_filled(self._engine.model)

    def run(self, prompts: list[list[int]], new_tokens: int) -> list[float]:
        return run_greedy(self._engine, prompts, new_tokens)[1]

    def use_threads(self, count: int) -> None:
        """No more than it was loaded with."""
        self._engine.model.threads = count

    def counters(self) -> dict[str, float]:
        shared = {"shared_seconds": core().moe_shared_time() / 1e9}
        return dataclasses.asdict(self._engine.model.pager.counts()) | shared

    def close(self) -> dict[str, Any]:
        stats = self._engine.stats() | {"load_seconds": self._load_seconds}
        self._engine.close()
        return stats
