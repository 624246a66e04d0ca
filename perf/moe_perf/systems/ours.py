"""This project's engine, in process."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any
from unittest import mock

from moe_infinity.config import Config
from moe_infinity.engine.engine import Engine
from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.request import Prompt, Request
from moe_infinity.loading.load import load
from moe_infinity.loading.model import LoadedModel
from moe_perf.policies import Lru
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


def make_resident(model: LoadedModel) -> None:
    """Read every expert, if they all fit. The peers load all of theirs at the start."""
    cache, keys = model.pager.cache, range(len(model.pager.directory))
    if cache.capacity >= len(keys):
        with model.running(), cache.fetch(keys) as batches:
            deque(batches, maxlen=0)


class InProcess:
    def __init__(self, setup: Setup) -> None:
        start = time.perf_counter()
        self._engine = Engine(load(setup.weights, Config.parse(setup.config)))
        self._load_seconds = time.perf_counter() - start
        if setup.limit is None:
            make_resident(self._engine.model)

    def run(self, prompts: list[list[int]], new_tokens: int) -> list[float]:
        return run_greedy(self._engine, prompts, new_tokens)[1]

    def close(self) -> dict[str, Any]:
        stats = self._engine.stats() | {"load_seconds": self._load_seconds}
        self._engine.close()
        return stats


class WithLru(InProcess):
    """For the ablation."""

    def __init__(self, setup: Setup) -> None:
        with mock.patch("moe_infinity.cache.pager.ActivationPolicy", Lru):
            super().__init__(setup)
