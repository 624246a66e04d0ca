"""What it costs the experts that cached prefixes have some of their memory."""

from moe_infinity.cache.base import ExpertCache

_READ_BYTES_PER_SECOND = 8e9  # a read that stalls nothing still takes its share of the memory bus
_MEMORY = 0.25  # weight of the newest prefill in the running speed


class PrefixCost:
    """Misses are taken to fall evenly on the experts that have no slot, so each byte that they were
    given would save the same share of the time lost."""

    def __init__(self, cache: ExpertCache, experts: int) -> None:
        self._cache, self._experts = cache, experts
        self._lost = self._lost_seconds()
        self._seconds_per_token: float | None = None

    @property
    def stall_seconds(self) -> float:
        return self._cache.stats.stall_seconds

    def _lost_seconds(self) -> float:
        stats = self._cache.stats
        return (
            stats.stall_seconds + (stats.bytes_read - stats.bytes_filled) / _READ_BYTES_PER_SECOND
        )

    def note_prefill(self, tokens: int, seconds: float) -> None:
        usual = self._seconds_per_token or seconds / tokens
        self._seconds_per_token = usual + _MEMORY * (seconds / tokens - usual)

    def due(self, cached_bytes: int) -> float:
        """Since the last call, in tokens of prefill for each byte."""
        before, self._lost = self._lost, self._lost_seconds()
        absent = (self._experts - self._cache.capacity) * self._cache.slot_size
        if absent <= 0 or not self._seconds_per_token:
            return 0
        return (self._lost - before) / max(absent, cached_bytes) / self._seconds_per_token
