"""Offloading on a whole model, beside the peers, the resident speed and the disk's limit.

A run is the recording's steps, once: *cold* on a model that has just loaded, and then *warm*.
"""

import contextlib
import logging
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moe_infinity.checkpoint.locate import locate
from moe_infinity.memory.units import MIB, mib
from moe_perf.cgroup import throttled
from moe_perf.compare import Bench, Contender, Run, RunError
from moe_perf.policies import belady_reads
from moe_perf.whole_model import NARROW, WHOLE, Routes, model_file, token_for
from moe_perf.workloads import step_rate

log = logging.getLogger(__name__)

_IDLE_SECONDS = 30
_NARROW_SHARE = 0.2  # of the experts, cached
_WORKING_BYTES = 8 * MIB  # for one stream's KV and activations
_STREAMS, _STREAM_TOKENS = 16, 24
_CHAT, _TURN = 4096, 16  # tokens


@dataclass(frozen=True)
class Pass:
    """One run of one system."""

    times: list[float]
    counters: dict[str, float]
    stats: dict[str, Any]  # at the end of its process

    @property
    def rate(self) -> float:
        return step_rate(self.times)

    @property
    def busy_seconds(self) -> float:
        return self.times[-1] - self.counters["stall_seconds"]

    @property
    def serial_share(self) -> float:
        """Of the time that did not wait for the disk, that in which one thread worked."""
        return 1 - self.counters["shared_seconds"] / self.busy_seconds


class OffloadBench:
    """`figures` has each one's value in every round."""

    def __init__(self, routes: Routes, threads: int, contenders: Mapping[str, Contender]) -> None:
        self._routes, self._steps = routes, len(routes)
        self.whole, self._narrow = (
            Bench(locate(model_file(routes, widths)), threads, None, contenders)
            for widths in (WHOLE, NARROW)
        )
        self._once: Run = [[[token_for(0, self._steps)]]], self._steps
        self.figures: dict[str, list[float]] = defaultdict(list)
        self.failures: dict[str, str] = {}

    def _note(self, name: str, value: float) -> None:
        log.info("%s: %.3g", name, value)
        self.figures[name].append(value)

    def _passes(
        self, bench: Bench, name: str, runs: Sequence[Run], limit: int | None, **options: Any
    ) -> list[Pass]:
        found = bench.run(name, runs, limit, options=options)
        each = zip(found["timings"], found["counters"], strict=True)
        return [Pass(times, counters, found["stats"]) for (times,), counters in each]

    def bookkeeping(self) -> None:
        """On the narrow twin, where paging is nearly all that there is."""
        _, resident = self._passes(self._narrow, "ours", [self._once] * 2, None)
        budget = resident.stats["budget"]
        cache = _NARROW_SHARE * resident.stats["bytes_read"]
        limit = int(budget["fixed"] + _WORKING_BYTES + cache)
        _, paging = self._passes(self._narrow, "ours", [self._once] * 2, limit)
        for name, each in (("resident", resident), ("a fifth cached", paging)):
            self._note(
                f"narrow, {name}: ms a token, stalls aside", 1e3 * each.busy_seconds / self._steps
            )

    def _twice(self, name: str, limit: int | None, **options: Any) -> list[Pass]:
        """Cold and warm, or nothing if the system fails."""
        if not self.whole.contenders[name].is_ours:
            decode, steps = self.whole.tokenizer.decode, self._steps
            answer = [decode([token_for(step + 1, steps)]) for step in range(steps)]
            options = {"prompt": decode([0]), "answer": answer}  # token 0 is routed as step 0
        try:
            return self._passes(self.whole, name, [self._once] * 2, limit, **options)
        except RunError as error:
            self.failures[f"{mib(limit) if limit else 'resident'}: {name}"] = str(error)
            return []

    def resident(self, name: str) -> None:
        if not (passes := self._twice(name, None, idle=_IDLE_SECONDS)):
            return
        first, warm = passes
        self._note(f"resident: {name}", warm.rate)
        if name == "ours":
            self._note(f"no limit, after {_IDLE_SECONDS} s of idling: ours", first.rate)
            self._note("resident: serial share", warm.serial_share)

    def paging(self, name: str, limit: int) -> None:
        if not (passes := self._twice(name, limit)):
            return
        cold, warm = passes
        self._note(f"{mib(limit)}, cold: {name}", cold.rate)
        self._note(f"{mib(limit)}, warm: {name}", warm.rate)
        if name == "ours":
            hits, misses = warm.counters["hits"], warm.counters["misses"]
            self._note(f"{mib(limit)}, warm: serial share", warm.serial_share)
            self._note(f"{mib(limit)}, warm: stalled share", 1 - warm.busy_seconds / warm.times[-1])
            self._note(f"{mib(limit)}, warm: hit rate", hits / (hits + misses))

    def streams(self, name: str, limit: int) -> None:
        """Each starts at another point of the recording."""
        starts = [[token_for(self._steps * at // _STREAMS, self._steps)] for at in range(_STREAMS)]
        (run,) = self._passes(self.whole, name, [([starts], _STREAM_TOKENS)], limit)
        self._note(f"{mib(limit)}, {_STREAMS} streams: {name}", _STREAMS * run.rate)

    def slow_disk(self, limit: int, bytes_per_second: int) -> None:
        """Belady's limit is the speed of the fewest reads that fill an empty cache."""
        for name in ("ours", "ours-no-prefetch"):
            with throttled(self.whole.checkpoint.files, bytes_per_second):
                (run,) = self._passes(self.whole, name, [self._once], limit)
            self._note(f"{mib(limit)}, throttled, cold: {name}", run.rate)
        size = run.counters["bytes_read"] / run.counters["misses"]
        reads = belady_reads(self._routes, run.stats["budget"]["slots"])
        self._note(
            f"{mib(limit)}, throttled, cold: Belady's limit", bytes_per_second / size / reads
        )

    def appended_turn(self, limit: int) -> None:
        chat = [token_for(step, self._steps) for step in range(_CHAT + _TURN)]
        first, turn = self._passes(
            self.whole, "ours", [([[chat[:_CHAT]]], 1), ([[chat]], 1)], limit
        )
        self._note(f"{mib(limit)}, prefill of {_CHAT}: ours", _CHAT / first.times[0])
        name, counters = f"{mib(limit)}, a turn of {_TURN} after that", turn.counters
        self._note(f"{name}: seconds", turn.times[0])
        self._note(f"{name}: experts used", counters["hits"] + counters["misses"])
        size = first.counters["bytes_read"] / (
            first.counters["misses"] + first.counters["prefetches_used"]
        )
        self._note(
            f"{name}: experts read", (counters["bytes_read"] - counters["bytes_filled"]) / size
        )

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(values) for name, values in self.figures.items()}


def ratios(medians: Mapping[str, float], limit: int, peers: Sequence[str]) -> dict[str, float]:
    """Those whose figures have been measured."""
    under, narrow = mib(limit), "narrow, {}: ms a token, stalls aside".format
    slow = f"{under}, throttled, cold: "

    def over(above: str, below: str) -> Callable[[], float]:
        return lambda: medians[above] / medians[below]

    warm = f"{under}, warm: ours"
    wanted = {
        "ms that paging adds to a narrow token": lambda: (
            medians[narrow("a fifth cached")] - medians[narrow("resident")]
        ),
        "warm, of resident": over(warm, "resident: ours"),
        **{f"warm, speed-up over {peer}": over(warm, f"{under}, warm: {peer}") for peer in peers},
        "cold, of warm": over(f"{under}, cold: ours", warm),
        "after idling, of resident": over(
            f"no limit, after {_IDLE_SECONDS} s of idling: ours", "resident: ours"
        ),
        "throttled, of Belady's limit": over(slow + "ours", slow + "Belady's limit"),
        "throttled, speed-up from prefetch": over(slow + "ours", slow + "ours-no-prefetch"),
    }
    found = {}
    for name, ratio in wanted.items():
        with contextlib.suppress(KeyError):
            found[name] = ratio()
    return found


PARTS = "bookkeeping", "resident", "paging", "throttled", "smaller", "streams", "turn"


def measure(
    bench: OffloadBench,
    parts: Sequence[str],
    peers: Sequence[str],
    limits: Sequence[int],
    throttle: int,
    rounds: int,
) -> None:
    """The first four parts run in every round, and the rest once."""
    limit, *smaller = limits
    for _ in range(rounds):
        if "bookkeeping" in parts:
            bench.bookkeeping()
        for name in ("ours", *peers) if "resident" in parts else ():
            bench.resident(name)
        for name in ("ours", *peers) if "paging" in parts else ():
            bench.paging(name, limit)
        if "throttled" in parts:
            bench.slow_disk(limit, throttle)
    for other in smaller if "smaller" in parts else ():
        for name in ("ours", *peers):
            bench.paging(name, other)
    for name in ("ours", *peers) if "streams" in parts else ():
        if not bench.whole.contenders[name].command:  # which has one stream
            bench.streams(name, limit)
    if "turn" in parts:
        bench.appended_turn(limit)
