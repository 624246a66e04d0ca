"""Where the cache's slots lie, and which are free. Plain numbers."""

import bisect
import heapq
import itertools
from collections import Counter
from collections.abc import Sequence

_ALIKE = 0.98  # sizes within this ratio share their slots


class SlotMap:
    """Experts of different layers may differ in size. Each size then has slots of its own, mixed in
    proportion from the first on, so that any number of slots wastes little. A smaller expert may
    take a larger slot, and the first slot takes any."""

    def __init__(self, sizes: Sequence[int], most_bytes: int) -> None:
        """`sizes` has each key's."""
        rounded, largest = {}, 0
        for size in sorted(set(sizes), reverse=True):
            largest = largest if largest and size >= _ALIKE * largest else size
            rounded[size] = largest
        self.needs = [rounded[size] for size in sizes]  # by key
        counts = Counter(self.needs)
        order = sorted((at / count, -size) for size, count in counts.items() for at in range(count))
        self.sizes = [-size for _, size in order]  # by slot
        self.least = min(counts, default=0)
        self.offsets = list(itertools.accumulate(self.sizes, initial=0))
        self.most = self.slots_in(most_bytes)
        self._free: dict[int, list[int]] = {size: [] for size in sorted(counts)}  # heaps

    def slots_in(self, size: int) -> int:
        return max(0, bisect.bisect(self.offsets, size) - 1)

    @property
    def free(self) -> int:
        return sum(map(len, self._free.values()))

    def take(self, key: int) -> int | None:
        """The lowest free slot of the least size that will do: memory fills from the bottom."""
        fitting = (x for size, x in self._free.items() if x and size >= self.needs[key])
        return next(map(heapq.heappop, fitting), None)

    def give(self, slot: int) -> None:
        heapq.heappush(self._free[self.sizes[slot]], slot)

    def drop_from(self, first: int) -> None:
        for size, slots in self._free.items():
            self._free[size] = sorted(slot for slot in slots if slot < first)
