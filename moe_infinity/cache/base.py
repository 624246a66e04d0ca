"""What a cache of experts offers. Hints about the future are its to ignore."""

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moe_infinity.cache.directory import Directory
from moe_infinity.cache.slot_map import SlotMap
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.storage.source import Layout, Source

Batches = Iterator[dict[int, WeightBuffer]]
Choices = NDArray[np.int64]  # [T, K]: the experts that a layer's router chose


class Slots(Protocol):
    """The memory under a cache."""

    bytes: Tensor

    def release(self, begin: int) -> None:
        """Everything from this byte on is no longer needed."""


class Supply(NamedTuple):
    """Where a cache's units come from."""

    layouts: Sequence[Layout]  # by key
    load: Callable[[int, Tensor], None]  # fills a slot with a key's unit, on any thread
    source: Source | None = None  # whose read plans spare `load` the usual case


def supply_from(source: Source, directory: Directory) -> Supply:
    units = directory.units
    layouts = [source.layout(unit) for unit in units]
    return Supply(layouts, lambda key, buffer: source.read(units[key], buffer), source)


@dataclass
class CacheStats:
    hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    bytes_filled: int = 0  # of those, while no step ran
    stall_seconds: float = 0.0
    read_seconds: float = 0.0  # during which some read was under way
    prefetches: int = 0
    prefetches_used: int = 0
    prefetches_wasted: int = 0  # evicted before their first use


class ExpertCache(abc.ABC):
    """It has no slots until it is resized."""

    def __init__(self, slots: Slots, supply: Supply, uniform: bool) -> None:
        """With `uniform`, every slot takes any key."""
        self._slots, self._uniform = slots, uniform
        self._lay_out(supply)

    def _lay_out(self, supply: Supply) -> None:
        self.supply, self.layouts = supply, supply.layouts
        self._map = SlotMap([layout.size for layout in supply.layouts], self._uniform)
        self.slot_size = max(self._map.sizes, default=1)  # of the largest
        self.most_slots, self.capacity = self.slots_in(len(self._slots.bytes)), 0

    def slots_in(self, size: int) -> int:
        return self._map.slots_in(size)

    def memory(self) -> Tensor:
        """The bytes of all the slots that it has now."""
        return self._slots.bytes[: self._map.offsets[self.capacity]]

    def _weights(self, key: int, offset: int) -> WeightBuffer:
        layout = self.layouts[key]
        return WeightBuffer(self._slots.bytes[offset : offset + layout.size], layout.placed)

    def resize(self, capacity: int) -> None:
        """Between fetches. Shrinking gives the top of its memory back."""
        capacity = min(max(1, min(capacity, self.most_slots)), len(self.layouts))
        if capacity != self.capacity:
            self._resize(capacity)

    def _resize(self, capacity: int) -> None:
        self._set_capacity(capacity)
        if capacity < self.capacity:
            self._slots.release(self._map.offsets[capacity])
        self.capacity = capacity

    def switch(self, supply: Supply) -> None:
        """Between fetches. It starts empty, with as much memory."""
        size = self._map.offsets[self.capacity]
        self._resize(0)
        self._lay_out(supply)
        self._use(supply)
        self.resize(self.slots_in(size))

    def close(self) -> None:
        self._resize(0)

    @abc.abstractmethod
    def _use(self, supply: Supply) -> None: ...

    @abc.abstractmethod
    def _set_capacity(self, capacity: int) -> None: ...

    @abc.abstractmethod
    def fetch(self, keys: Iterable[int], counted: bool = True) -> AbstractContextManager[Batches]:
        """Gives each key once, in batches as they are ready. A batch's weights are valid until the
        next is asked for. Unless it is `counted`, it has no part in the hits, misses and stalls."""

    @property
    @abc.abstractmethod
    def stats(self) -> CacheStats: ...

    @abc.abstractmethod
    def settle(self) -> int:
        """The bytes of memory that it takes, which will not change for a moment."""

    @abc.abstractmethod
    def view(self, seconds: float) -> NDArray[np.uint8]:
        """From any thread: each key's flags, as csrc/interface/cache.h has them."""

    # csrc/moe.h says what the hints mean.

    wants_prefetch = False

    def begin_step(self, tokens: int, sequences: int, streams: int = 0) -> None:
        return

    def end_step(self) -> None:
        return

    def observe(self, layer: int, routes: Choices | None = None) -> None:
        return

    def prefetch(self, layer: int = 0, routes: Choices | None = None) -> None:
        return

    def suggest(self, chances: Sequence[float], steps: float) -> None:
        return

    def fill(self, slots: int) -> None:
        return
