"""Where the cache's slots lie. Plain numbers."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence

_ALIKE = 0.98  # sizes within this ratio share their slots


class SlotMap:
    """Experts of different layers may differ in size. Each size then has slots of its own, mixed in
    proportion from the first on, so that any number of slots wastes little. A smaller expert may
    take a larger slot, and the first slot takes any."""

    def __init__(self, sizes: Sequence[int], uniform: bool = False) -> None:
        """`sizes` has each key's. With `uniform`, every slot takes any key."""
        rounded, largest = {}, 0
        for size in sorted(set(sizes), reverse=True):
            largest = largest if largest and (uniform or size >= _ALIKE * largest) else size
            rounded[size] = largest
        counts = Counter(map(rounded.get, sizes))
        order = sorted((at / n, -size) for size, n in counts.items() if size for at in range(n))
        self.sizes = sorted(set(rounded.values()))
        self.key_sizes = [self.sizes.index(rounded[size]) for size in sizes]
        self.slot_sizes = [self.sizes.index(-size) for _, size in order]
        self.offsets = list(itertools.accumulate((-size for _, size in order), initial=0))

    def slots_in(self, size: int) -> int:
        return max(0, bisect.bisect(self.offsets, size) - 1)
