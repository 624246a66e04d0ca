"""The eviction policies that ours is measured against, behind its interface."""

from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Mapping, Sequence

from moe_infinity.cache.policy import ActivationPolicy


class Lru(ActivationPolicy):
    def __init__(self, layer_of: Sequence[int]) -> None:
        self._order: dict[int, None] = {}  # least recently used first

    def begin_step(self, tokens: int, sequences: int) -> None:
        pass

    def suggest(self, chances: Sequence[float], steps: float) -> None:
        pass

    def observe(self, layer: int, counts: Mapping[int, int], tokens: int) -> None:
        for key in counts.keys() & self._order.keys():
            self._order[key] = self._order.pop(key)

    def add(self, key: int) -> None:
        self._order[key] = None

    def evict(self, spared: Container[int]) -> int | None:
        key = self._choose(key for key in self._order if key not in spared)
        if key is not None:
            del self._order[key]
        return key

    def _choose(self, keys: Iterable[int]) -> int | None:
        return next(iter(keys), None)


class Lfu(Lru):
    """Counts are kept for experts that are not cached too, which is its stronger form."""

    def __init__(self, layer_of: Sequence[int]) -> None:
        super().__init__(layer_of)
        self._uses: Counter[int] = Counter()

    def observe(self, layer: int, counts: Mapping[int, int], tokens: int) -> None:
        super().observe(layer, counts, tokens)
        self._uses.update(counts.keys())

    def _choose(self, keys: Iterable[int]) -> int | None:
        return min(keys, key=self._uses.__getitem__, default=None)


class Belady(Lru):
    """Knows the future: the bound for any policy."""

    def __init__(self, visits: Iterable[Iterable[int]]) -> None:
        super().__init__(())
        self._uses: dict[int, deque[float]] = defaultdict(deque)
        for time, keys in enumerate(visits):
            for key in keys:
                self._uses[key].append(time)
        for uses in self._uses.values():
            uses.append(float("inf"))

    def observe(self, layer: int, counts: Mapping[int, int], tokens: int) -> None:
        for key in counts:
            self._uses[key].popleft()

    def _choose(self, keys: Iterable[int]) -> int | None:
        return max(keys, key=lambda key: self._uses[key][0], default=None)
