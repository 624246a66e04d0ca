"""One memory limit, shared: whatever KV memory and activations are not using holds experts."""

import time
from typing import Protocol

from moe_infinity.errors import MemoryLimitError
from moe_infinity.memory.host import resident_bytes, trim_heap
from moe_infinity.memory.units import MIB, mib, round_up

# For what no estimate covers: library code paged in on first use, thread stacks, Python objects.
MARGIN = 40 * MIB
LEAST_SLOTS = 2  # one to compute on while another loads
_NOTICE_SECONDS = 0.5


def enough(needed: int) -> int:
    """A limit to advise: a process's size varies a little between runs."""
    return round_up(needed + 8 * MIB, 16 * MIB)


def too_small(limit: int, needed: int, what: str) -> MemoryLimitError:
    return MemoryLimitError(
        f"a memory_limit of {mib(limit)} is too small for {what}; {mib(enough(needed))} would do"
    )


class ElasticCache(Protocol):
    slot_size: int

    def settle(self) -> int: ...

    def slots_in(self, size: int) -> int: ...

    def resize(self, capacity: int) -> None: ...


class SlabCache(ElasticCache, Protocol):
    @property
    def least_bytes(self) -> int: ...


class WorkingMemory(Protocol):
    """Memory for KV and activations. It has one user at a time."""

    available: int
    reserved: int

    def require(self, size: int, what: str) -> None: ...

    def reserve(self, size: int, what: str = "this step") -> None: ...

    def remeasure(self, in_use: int = 0) -> None: ...

    def notice_growth(self, in_use: int) -> None: ...

    def expect(self, taken: int, pending: int) -> None: ...


class DeviceBudget:
    """A GPU's: limit = reserved + the cache's slots."""

    def __init__(self, limit: int, cache: SlabCache, least_reserved: int) -> None:
        """So much is always left free, so that small steps do not resize the cache."""
        self._limit, self._cache, self._least = limit, cache, least_reserved
        self.available = limit - cache.least_bytes
        self.reserve(0)

    def require(self, size: int, what: str) -> None:
        if size > self.available:
            raise MemoryLimitError(
                f"{what} needs {mib(size)} of the GPU's memory, and {mib(self.available)} are "
                "left; raise device_memory_ratio, or set max_input_len and max_output_len"
            )

    def reserve(self, size: int, what: str = "this step") -> None:
        self.require(size, what)
        self.reserved = size
        self._cache.resize(self._cache.slots_in(self._limit - max(size, self._least)))

    def remeasure(self, in_use: int = 0) -> None:
        """Nothing else takes from this limit."""

    def notice_growth(self, in_use: int) -> None:
        """Likewise."""

    def expect(self, taken: int, pending: int) -> None:
        """Likewise."""


class Budget:
    """The host's: limit = fixed + reserved + the cache's slots."""

    def __init__(self, limit: int, cache: ElasticCache, pending: int) -> None:
        """`pending` is memory that is not resident yet but may become so at any time."""
        self.limit, self._cache, self._pending = limit, cache, MARGIN + pending
        self.reserved, self._noticed_at = 0, 0.0
        self.remeasure()

    def _measure(self) -> int:
        cached = self._cache.settle()
        return resident_bytes() - cached + self._pending

    def remeasure(self, in_use: int = 0) -> None:
        """Follow the rest of the process as it changes size. `in_use` of `reserved` is resident."""
        self._fix(self._measure() - in_use)

    def notice_growth(self, in_use: int) -> None:
        """The same between two steps, for a process that is never idle. It only ever takes, and
        leaves small growth to the margin, so that a tight limit keeps what it has promised."""
        if time.monotonic() > self._noticed_at + _NOTICE_SECONDS:
            self._fix(max(self.fixed, self._measure() - in_use - MARGIN // 2))
            self._noticed_at = time.monotonic()

    def expect(self, taken: int, pending: int) -> None:
        """Changes in what the rest of the process takes, and in what measuring it cannot see."""
        self._pending += pending
        self._fix(self.fixed + taken)

    def _fix(self, fixed: int) -> None:
        self.fixed = fixed
        self.available = self.limit - self.fixed - LEAST_SLOTS * self._cache.slot_size
        self._resize()

    def require(self, size: int, what: str) -> None:
        """Raise unless `size` bytes could be reserved."""
        if size > self.available:
            raise too_small(self.limit, self.limit - self.available + size, what)

    def reserve(self, size: int, what: str = "this step") -> None:
        """Reserve `size` bytes in all. The cache has shrunk to make room when this returns."""
        if size > self.reserved:  # giving back must work even if the process has grown
            self.require(size, what)
        if size < self.reserved - 8 * MIB:
            trim_heap()  # freed activations must leave before experts take their place
        self.reserved = size
        self._resize()

    def _resize(self) -> None:
        slots = self._cache.slots_in(self.limit - self.fixed - self.reserved)
        self._cache.resize(max(LEAST_SLOTS, slots))
