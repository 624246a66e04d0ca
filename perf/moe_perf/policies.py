"""The eviction policies that ours is measured against. A visit is the keys that one layer needs."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence, Set

import numpy as np
from numpy.typing import NDArray


class Lru:
    def __init__(self, visits: Sequence[Set[int]]) -> None:
        self._visits = visits
        self._order: dict[int, None] = {}  # the cached keys, least recently used first

    def misses(self, capacity: int) -> int:
        """From an empty cache."""
        count, cached = 0, self._order
        for keys in self._visits:
            self._observe(keys)
            for key in sorted(keys - cached.keys()):
                if len(cached) == capacity:
                    spare = self._choose(other for other in cached if other not in keys)
                    del cached[next(iter(cached)) if spare is None else spare]
                cached[key], count = None, count + 1
        return count

    def _observe(self, keys: Set[int]) -> None:
        for key in keys & self._order.keys():
            self._order[key] = self._order.pop(key)

    def _choose(self, keys: Iterable[int]) -> int | None:
        return next(iter(keys), None)


class Lfu(Lru):
    """Counts are kept for experts that are not cached too, which is its stronger form."""

    def __init__(self, visits: Sequence[Set[int]]) -> None:
        super().__init__(visits)
        self._uses: Counter[int] = Counter()

    def _observe(self, keys: Set[int]) -> None:
        super()._observe(keys)
        self._uses.update(keys)

    def _choose(self, keys: Iterable[int]) -> int | None:
        return min(keys, key=self._uses.__getitem__, default=None)


class Belady(Lru):
    """Knows the future: the bound for any policy."""

    def __init__(self, visits: Sequence[Set[int]]) -> None:
        super().__init__(visits)
        self._uses: dict[int, deque[float]] = defaultdict(deque)
        for time, keys in enumerate(visits):
            for key in keys:
                self._uses[key].append(time)
        for uses in self._uses.values():
            uses.append(float("inf"))

    def _observe(self, keys: Set[int]) -> None:
        for key in keys:
            self._uses[key].popleft()

    def _choose(self, keys: Iterable[int]) -> int | None:
        return max(keys, key=lambda key: self._uses[key][0], default=None)


def belady_reads(routes: NDArray[np.int64], slots: int) -> float:
    """The fewest experts that any policy could read for each of [steps, layers, k]."""
    keys = routes + (routes.max() + 1) * np.arange(routes.shape[1])[:, None]
    visits = [set(row) for step in keys.tolist() for row in step]
    return Belady(visits).misses(slots) / len(routes)
