"""The cache where there is no C core: the least recently used goes, and nothing is read ahead."""

import contextlib
import time
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from moe_infinity.cache.base import Batches, CacheStats, ExpertCache, Slots, Supply
from moe_infinity.errors import StoppedError
from moe_infinity.kernels.matrix import WeightBuffer


class ReadThroughCache(ExpertCache):
    def __init__(self, slots: Slots, supply: Supply) -> None:
        super().__init__(slots, supply, uniform=True)
        self._use(supply)
        self._stats, self._touched = CacheStats(), 0
        self._slot_of: dict[int, int] = {}  # the least recently used first
        self._free: list[int] = []  # the lowest last

    def _use(self, supply: Supply) -> None:
        self._load = supply.load

    def _set_capacity(self, capacity: int) -> None:
        self._slot_of = {key: slot for key, slot in self._slot_of.items() if slot < capacity}
        self._free = sorted({*range(capacity)} - {*self._slot_of.values()}, reverse=True)
        self._touched = min(self._touched, capacity)

    @contextlib.contextmanager
    def fetch(self, keys: Iterable[int], counted: bool = True) -> Iterator[Batches]:
        if not self.capacity:
            raise StoppedError("the model is closed")
        cached_first = sorted(keys, key=lambda key: key not in self._slot_of)
        yield ({key: self._get(key)} for key in cached_first)

    def _get(self, key: int) -> WeightBuffer:
        if key in self._slot_of:
            self._stats.hits += 1
            self._slot_of[key] = slot = self._slot_of.pop(key)
            return self._weights(key, slot * self.slot_size)
        if not self._free:
            self._free.append(self._slot_of.pop(next(iter(self._slot_of))))
        start, weights = time.perf_counter(), self._weights(key, self._free[-1] * self.slot_size)
        self._touched = max(self._touched, self._free[-1] + 1)
        self._load(key, weights.buffer)
        self._slot_of[key], stats = self._free.pop(), self._stats
        stats.misses += 1
        stats.bytes_read += len(weights.buffer)
        stats.read_seconds = stats.stall_seconds = stats.stall_seconds + time.perf_counter() - start
        return weights

    @property
    def stats(self) -> CacheStats:
        return CacheStats(**vars(self._stats))

    def view(self, seconds: float) -> NDArray[np.uint8]:
        """It knows only what is cached."""
        return np.isin(np.arange(len(self.layouts)), list(self._slot_of)).astype(np.uint8)

    def settle(self) -> int:
        return self._touched * self.slot_size
