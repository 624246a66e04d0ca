"""A model of a decode step on more threads than this machine has, from the times of its items.

One thread does every phase of a step, and times each item. In the model, the first thread that is
free takes the next one. It leaves out the memory's bandwidth, and the cost of starting a phase.
"""

import heapq
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
import typer

from moe_infinity import MoE
from moe_infinity.kernels.abi import ffi
from moe_infinity.kernels.native import core
from moe_perf.report import print_table
from moe_perf.workloads import DEFAULT_MODEL

_STEPS, _MOST_ITEMS = 16, 1 << 18

Phase = tuple[str, list[float]]  # its name, and each item's seconds


def makespan(seconds: Sequence[float], threads: int) -> float:
    free_at = [0.0] * threads
    for each in seconds:
        heapq.heapreplace(free_at, free_at[0] + each)
    return max(free_at)


def _phases(timed: bytes) -> Iterator[Phase]:
    items = ffi.from_buffer("timed_item[]", timed)
    starts = [at for at, item in enumerate(items) if not item.index]
    for begin, end in itertools.pairwise([*starts, len(items)]):
        name = ffi.string(items[begin].phase).decode()
        yield name, [item.nanoseconds / 1e9 for item in items[begin:end]]


class _Timer:
    """A streamer. The first things that it is given are the prompt and its token."""

    def __init__(self) -> None:
        self.steps: list[tuple[float, bytes]] = []
        self._items, self._start = ffi.new("timed_item[]", _MOST_ITEMS), 0.0

    def put(self, _: torch.Tensor) -> None:
        seconds = time.perf_counter() - self._start
        count = core().moe_time_items(self._items if self.steps else ffi.NULL, _MOST_ITEMS)
        self.steps.append((seconds, ffi.buffer(self._items[0:count])[:]))
        self._start = time.perf_counter()

    def end(self) -> None:
        core().moe_time_items(ffi.NULL, 0)


def _figures(seconds: float, timed: bytes, threads: int) -> dict[str, list[float]]:
    """For each kind of phase: how many, the fewest items, and ms on one thread and on all."""
    kinds: dict[str, list[list[float]]] = defaultdict(list)
    for name, items in _phases(timed):
        kinds[name].append(items)
    found = {
        name: [
            len(each),
            min(map(len, each)),
            1e3 * sum(map(sum, each)),
            1e3 * sum(makespan(items, threads) for items in each),
        ]
        for name, each in kinds.items()
    }
    between = 1e3 * seconds - sum(row[2] for row in found.values())
    found["between phases, and Python"] = [1, 1, between, between]
    count, _, alone, shared = map(sum, zip(*found.values(), strict=True))
    return found | {"the step": [count - 1, 1, alone, shared]}


def critical_path(model: Any, depth: int, threads: int) -> dict[str, list[float]]:
    """Medians over some steps."""
    timer, ids = _Timer(), torch.arange(depth)[None] % model.config.vocab_size
    model.generate(ids, max_new_tokens=_STEPS, eos_token_id=None, do_sample=False, streamer=timer)
    steps = [_figures(*step, threads) for step in timer.steps[2:]]
    rows = {name: [step[name] for step in steps if name in step] for name in steps[-1]}
    return {x: list(map(statistics.median, zip(*each, strict=True))) for x, each in rows.items()}


def main(
    model: str = DEFAULT_MODEL,
    depth: Annotated[int, typer.Option(min=1, help="Tokens of context.")] = 512,
    threads: Annotated[int, typer.Option(min=1, help="To model.")] = 16,
) -> None:
    """A model of a decode step's critical path on more threads, from its items' measured times."""
    with MoE(model) as loaded:
        critical_path(loaded, depth, threads)  # reads the experts
        found = critical_path(loaded, depth, threads)
    print_table(
        ["phase", "a step", "fewest items", "ms on one thread", f"on {threads}, modelled"],
        ([x, f"{a:.0f}", f"{b:.0f}", f"{c:.2f}", f"{d:.2f}"] for x, (a, b, c, d) in found.items()),
        "A model, which leaves out the memory's bandwidth and the cost of starting a phase",
    )
