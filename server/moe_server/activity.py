"""What the engine has done lately, and a line about it in the log while it is busy."""

import itertools
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moe_client.terminal import duration
from moe_infinity.engine.request import Prefill

log = logging.getLogger(__name__)

_LINE_SECONDS = 5
_LEAST_LOOKS, _RECENT_LOOKS = 3, 12
_COUNTS = "new_tokens", "prefill_tokens", "hits", "misses", "bytes_read"
_KINDS = "disk", "memory", "compute"

Stats = Mapping[str, Any]


@dataclass(frozen=True)
class Period:
    """What was done in some busy seconds."""

    seconds: float
    counts: dict[str, float]
    spent: dict[str, float]  # seconds, by what the passes were bound by

    def rate(self, name: str) -> float:
        return self.counts[name] / self.seconds

    @property
    def hit_rate(self) -> float | None:
        needed = self.counts["hits"] + self.counts["misses"]
        return self.counts["hits"] / needed if needed else None

    @property
    def bottleneck(self) -> str:
        return max(self.spent, key=self.spent.__getitem__)


def _total(periods: Sequence[Period]) -> Period:
    counts = {name: sum(each.counts[name] for each in periods) for name in _COUNTS}
    spent = {kind: sum(each.spent[kind] for each in periods) for kind in _KINDS}
    return Period(sum(each.seconds for each in periods), counts, spent)


class Activity:
    def __init__(self, name: str, stats: Stats, now: float) -> None:
        self._name, self._before, self._looked_at = name, stats, now
        self._recent, self._unlogged = deque[Period](maxlen=_RECENT_LOOKS), list[Period]()
        self._is_idle = True

    def recent(self) -> Period | None:
        """From any thread: the last few busy seconds, however long ago they were."""
        periods = list(self._recent)
        # A prompt's many cheap tokens would hide what those of its answer cost.
        decoding = list(
            itertools.takewhile(lambda x: not x.counts["prefill_tokens"], periods[::-1])
        )
        is_decoding = len(decoding) >= _LEAST_LOOKS and any(
            x.counts["new_tokens"] for x in decoding
        )
        return _total(decoding if is_decoding else periods) if periods else None

    def look(self, stats: Stats, prefills: Sequence[Prefill], now: float) -> None:
        before, seconds = self._before, now - self._looked_at
        self._before, self._looked_at = stats, now
        was_idle = self._is_idle
        self._is_idle = stats["steps"] == before["steps"] and not stats["running"]
        if self._is_idle:
            return
        if was_idle:
            self._recent.clear()
            self._unlogged.clear()
        counts = {name: stats[name] - before[name] for name in _COUNTS}
        spent = {x: max(0, stats["seconds"][x] - before["seconds"][x]) for x in _KINDS}
        self._recent.append(period := Period(seconds, counts, spent))
        self._unlogged.append(period)
        if sum(each.seconds for each in self._unlogged) >= _LINE_SECONDS:
            log.info("%s: %s", self._name, _line(_total(self._unlogged), stats, prefills))
            self._unlogged.clear()


def _line(period: Period, stats: Stats, prefills: Sequence[Prefill]) -> str:
    parts = []
    if prefills:
        done, total = sum(x.processed for x in prefills), sum(x.total for x in prefills)
        left = max(each.seconds_left or 0 for each in prefills)
        parts.append(
            f"prefill at {done} of {total} tokens" + f" ({duration(left)} left)" * bool(left)
        )
    rates = {"tokens/s": "new_tokens", "prompt tokens/s": "prefill_tokens"}
    parts += [f"{period.rate(x):.1f} {unit}" for unit, x in rates.items() if period.counts[x]]
    parts += [f"{stats['running']} running", f"{stats['waiting']} waiting"]
    if period.hit_rate is not None:
        parts.append(f"hit rate {period.hit_rate:.0%}")
    return ", ".join([*parts, f"bound by {period.bottleneck}"])
