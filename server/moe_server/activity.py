"""A line in the log, now and then, while the server is busy."""

import logging
import time
from collections.abc import Mapping
from typing import Any

log = logging.getLogger(__name__)

_SECONDS = 10


class ProgressLog:
    def __init__(self, name: str, stats: Mapping[str, Any]) -> None:
        self._name, self._before, self._since = name, stats, time.monotonic()

    def note(self, stats: Mapping[str, Any], now: float) -> None:
        if stats["steps"] == self._before["steps"] and not stats["running"]:
            self._before, self._since = stats, now
        if (seconds := now - self._since) < _SECONDS:
            return
        new, prompt, hits, misses = (
            stats.get(key, 0) - self._before.get(key, 0)
            for key in ("new_tokens", "prefill_tokens", "hits", "misses")
        )
        spent = {kind: x - self._before["seconds"][kind] for kind, x in stats["seconds"].items()}
        log.info(
            "%s: %.1f tokens/s, %.1f prompt tokens/s, %d running, %d waiting, %sbound by %s",
            self._name,
            new / seconds,
            prompt / seconds,
            stats["running"],
            stats["waiting"],
            f"hit rate {hits / (hits + misses):.0%}, " if hits + misses else "",
            max(spent, key=spent.__getitem__),
        )
        self._before, self._since = stats, now
