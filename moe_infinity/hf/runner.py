"""Run one forward pass, and return what it made."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from moe_infinity.cache.pager import Pager
from moe_infinity.cache.routes import RouteRecorder, Routes
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.hf.fallback.flat import FlatModel
from moe_infinity.kernels import native
from moe_infinity.runtime.program import Inputs, Program
from moe_infinity.state.batch import Batch, Segment
from moe_infinity.state.memory import StateMemory

T = TypeVar("T")

_BETWEEN_STEPS = 0.2  # seconds, at most
_MEMORY_BOUND_TOKENS = 8  # up to so many tokens in a step, reading weights outlasts multiplying


class Runner:
    """Any forward pass: a flat one, or one of transformers' own."""

    def __init__(self, pager: Pager, recorder: RouteRecorder, ranks: Ranks) -> None:
        self._pager, self._recorder, self._ranks = pager, recorder, ranks
        # Seconds so far, and the kind and start of a pass that runs: one value, for other threads.
        self._times: tuple[dict[str, float], tuple[str, float] | None]
        self._times = {"memory": 0.0, "compute": 0.0}, None
        self._busy_until = 0.0

    def seconds(self) -> dict[str, float]:
        """Of the passes that are bound by each, less the disk's. A running one counts."""
        seconds, running = self._times
        if running is None:
            return seconds
        kind, start = running
        return seconds | {kind: seconds[kind] + max(0, self._clock() - start)}

    @property
    def is_busy(self) -> bool:
        """For other threads to ask."""
        return time.monotonic() < self._busy_until

    def run(
        self,
        forward: Callable[[], T],
        tokens: int,
        sequences: int,
        reference_mixers: bool = True,
        streams: int = 0,
    ) -> tuple[T, Routes]:
        """With `reference_mixers`, torch has work that is worth its threads."""
        kind = "memory" if tokens <= _MEMORY_BOUND_TOKENS else "compute"
        threads = native.own_threads(not reference_mixers)
        self._times, self._busy_until = (self.seconds(), (kind, self._clock())), math.inf
        try:
            step = self._pager.step(tokens, sequences, streams)
            with step, threads, self._ranks.in_step(), self._recorder.recording() as routes:
                output = forward()
        finally:
            self._busy_until = time.monotonic() + _BETWEEN_STEPS
            self._times = self.seconds(), None
        return output, routes

    def _clock(self) -> float:
        return time.perf_counter() - self._pager.counts().stall_seconds


@dataclass(frozen=True)
class Step:
    segments: list[Segment]  # those of one token first
    wanted: list[int]  # the tokens whose logits are needed, by their place in the flat batch


@dataclass(frozen=True)
class FlatRunner:
    model: FlatModel
    program: Program | None  # of the whole model; without one, transformers' forward pass leads
    runner: Runner

    def run(self, step: Step, memory: StateMemory) -> tuple[Tensor, Routes]:
        """The wanted tokens' logits, and all tokens' routes."""
        batch, program = Batch(step.segments, memory), self.program

        def forward() -> Tensor:
            if program is None:
                return self.model.run(batch, step.wanted)
            return program.run(Inputs(batch, wanted=step.wanted))

        counts = len(batch.tokens), len(step.segments)
        return self.runner.run(forward, *counts, self.model.has_reference_mixers, batch.singles)
