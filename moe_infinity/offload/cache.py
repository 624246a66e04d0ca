"""Fixed slots, filled by loader threads while the caller computes."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from moe_infinity.errors import StoppedError
from moe_infinity.kernels.matrix import Weights
from moe_infinity.offload.policy import ActivationPolicy
from moe_infinity.offload.source import Layout

LOADERS = 4
MOST_GUESSES_IN_FLIGHT = 2  # enough to keep a disk busy; more would only delay a demand


class Slots(Protocol):
    """The memory under a cache."""

    bytes: Tensor

    def release(self, begin: int) -> None:
        """Everything from this byte on is no longer needed."""


@dataclass
class CacheStats:
    hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    stall_seconds: float = 0.0
    prefetches: int = 0
    prefetches_used: int = 0
    prefetches_wasted: int = 0  # evicted before their first use


class ExpertCache:
    """Keys are indices into `layouts`. `load(key, buffer)` fills a slot, on a loader thread.

    A slot is free, loading or cached, and the three always add up to `capacity`. A cached key that
    a fetch has asked for is pinned until that fetch has yielded it and moved on. Demand loads come
    before guesses and wait for a slot rather than fail, so one slot is enough for any fetch.
    """

    def __init__(
        self,
        slots: Slots,
        layouts: Sequence[Layout],
        load: Callable[[int, Tensor], None],
        policy: ActivationPolicy,
    ) -> None:
        self.stats = CacheStats()
        self.slot_size = max((layout.size for layout in layouts), default=1)
        self.most_slots = min(len(layouts), len(slots.bytes) // self.slot_size)
        self.capacity = 0
        self._slots, self._layouts, self._load, self._policy = slots, layouts, load, policy
        self._lock = threading.Lock()
        self._work, self._progress = (threading.Condition(self._lock) for _ in range(2))
        self._free: list[int] = []  # the lowest last, so that memory is touched from the bottom
        self._loading: dict[int, bool] = {}  # key -> whether it is a guess
        self._cached: dict[int, Weights] = {}
        self._slot_of: dict[int, int] = {}
        self._touched_slots = 0
        self._pins: Counter[int] = Counter()
        self._demands: deque[int] = deque()
        self._guesses: deque[int] = deque()
        self._expected: Collection[int] = ()
        self._warming: deque[int] = deque()
        self._unproven: set[int] = set()  # loaded on a guess, and not used yet
        self._failures: dict[int, Exception] = {}
        self._paused = self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, name="moe-loader", daemon=True)
            for _ in range(LOADERS)
        ]
        for thread in self._threads:
            thread.start()

    def __contains__(self, key: int) -> bool:
        return key in self._cached

    def __len__(self) -> int:
        return len(self._cached)

    @property
    def resident_bytes(self) -> int:
        return self._touched_slots * self.slot_size

    def begin_step(self, tokens: int, sequences: int) -> None:
        with self._lock:
            self._policy.begin_step(tokens, sequences)

    def observe(self, layer: int, counts: Mapping[int, int], tokens: int) -> None:
        with self._lock:
            self._policy.observe(layer, counts, tokens)

    def suggest(self, chances: Sequence[float], steps: float) -> None:
        with self._lock:
            self._policy.suggest(chances, steps)

    @contextmanager
    def fetch(self, keys: Iterable[int]) -> Iterator[Iterator[dict[int, Weights]]]:
        """Start loading what is missing, and give an iterator over batches as they are ready.

        Each key comes once. A batch's weights are valid until the next batch is asked for.
        """
        held = set(keys)
        with self._lock:
            self._pins.update(held)
            missing = sorted(held - self._cached.keys())
            self.stats.hits += len(held) - len(missing)
            self.stats.misses += len(missing)
            if missing:
                self._demands.extend(missing)
                self._work.notify(len(missing))
        try:
            yield self._batches(held)
        finally:
            if held:
                with self._lock:
                    self._unpin(held)

    def _batches(self, held: set[int]) -> Iterator[dict[int, Weights]]:
        while held:
            with self._lock:
                while not (batch := {key: self._cached[key] for key in held if key in self._cached}):
                    self._stall(held)
                if proven := self._unproven.intersection(batch):
                    self.stats.prefetches_used += len(proven)
                    self._unproven -= proven
            yield batch
            with self._lock:
                held.difference_update(batch)
                self._unpin(batch)

    def _stall(self, held: set[int]) -> None:
        if self._closed:
            raise StoppedError("the model is closed")
        for key in held & self._failures.keys():
            raise self._failures[key]
        start = time.perf_counter()
        self._progress.wait()
        self.stats.stall_seconds += time.perf_counter() - start

    def _unpin(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._pins[key] -= 1
            if not self._pins[key]:
                del self._pins[key]
                self._failures.pop(key, None)
        if self._demands:
            self._work.notify(LOADERS)

    def expect(self, keys: Sequence[int]) -> None:
        """Keep or load these keys, likeliest first, in place of all earlier guesses."""
        with self._lock:
            self._expected = set(keys)
            self._guesses = deque(key for key in keys if key not in self._cached)
            self._work.notify(min(len(self._guesses), MOST_GUESSES_IN_FLIGHT))

    def warm(self, keys: Iterable[int]) -> None:
        """Load these keys into free slots whenever there is nothing else to load."""
        with self._lock:
            self._warming = deque(keys)
            self._work.notify(MOST_GUESSES_IN_FLIGHT)

    def _serve(self) -> None:
        while True:
            with self._lock:
                while not self._closed and (job := self._next_job()) is None:
                    self._work.wait()
                if self._closed or job is None:
                    return
            key, slot = job
            weights = self._weights(key, slot)
            try:
                self._load(key, weights.buffer)
            except Exception as error:
                self._fail(key, slot, error)
            else:
                self._finish(key, slot, weights)

    def _weights(self, key: int, slot: int) -> Weights:
        layout, start = self._layouts[key], slot * self.slot_size
        return Weights(self._slots.bytes[start : start + layout.size], layout.placed)

    def _next_job(self) -> tuple[int, int] | None:
        if self._paused:
            return None
        for queue in (self._demands, self._guesses, self._warming):
            guess = queue is not self._demands
            while queue and (
                queue[0] in self._cached
                or queue[0] in self._loading
                or not (guess or queue[0] in self._pins)
            ):
                queue.popleft()
            if not queue:
                continue
            if guess and sum(self._loading.values()) >= MOST_GUESSES_IN_FLIGHT:
                return None
            if not self._free and (queue is self._warming or not self._evict(force=not guess)):
                if guess:
                    queue.clear()
                return None
            key, slot = queue.popleft(), self._free.pop()
            self._loading[key] = guess
            self._touched_slots = max(self._touched_slots, slot + 1)
            return key, slot
        return None

    def _evict(self, *, force: bool) -> bool:
        """Free one slot. Only with `force` may it be one whose key is expected."""
        key = self._policy.evict({*self._pins, *self._expected})
        if key is None and force:
            key = self._policy.evict(self._pins)
        if key is None:
            return False
        del self._cached[key]
        self._free.append(self._slot_of.pop(key))
        if key in self._unproven:
            self._unproven.remove(key)
            self.stats.prefetches_wasted += 1
        return True

    def _finish(self, key: int, slot: int, weights: Weights) -> None:
        with self._lock:
            self._cached[key], self._slot_of[key] = weights, slot
            self._policy.add(key)
            self.stats.bytes_read += self._layouts[key].size
            if self._loading.pop(key):
                self.stats.prefetches += 1
                self._unproven.add(key)
            self._progress.notify_all()

    def _fail(self, key: int, slot: int, error: Exception) -> None:
        with self._lock:
            self._free.append(slot)
            was_guess = self._loading.pop(key)
            if key in self._pins and was_guess:
                self._demands.append(key)  # a failed guess is nobody's error yet
            elif key in self._pins:
                self._failures[key] = error
            self._progress.notify_all()

    def resize(self, capacity: int) -> None:
        """Between fetches, change the number of slots. Shrinking keeps the best experts, moves
        them to the bottom of the arena, and gives the top back."""
        capacity = max(1, min(capacity, self.most_slots))
        with self._lock:
            if capacity >= self.capacity:
                self._free[:0] = range(capacity - 1, self.capacity - 1, -1)
            elif capacity >= self._touched_slots:
                self._free = [slot for slot in self._free if slot < capacity]
            else:
                self._paused = True
                try:
                    self._progress.wait_for(lambda: not self._loading and not self._pins)
                    self._shrink(capacity)
                finally:
                    self._paused = False
                    self._work.notify_all()
            self.capacity = capacity

    def _shrink(self, capacity: int) -> None:
        while len(self._cached) > capacity:
            self._evict(force=True)
        self._free = sorted((slot for slot in self._free if slot < capacity), reverse=True)
        for key in [key for key, slot in self._slot_of.items() if slot >= capacity]:
            self._slot_of[key] = self._free.pop()
            moved = self._weights(key, self._slot_of[key])
            moved.buffer.copy_(self._cached[key].buffer)
            self._cached[key] = moved
        self._touched_slots = capacity
        self._slots.release(capacity * self.slot_size)

    def census(self) -> dict[str, int]:
        with self._lock:
            states = self._free, self._loading, self._cached, self._pins
            return dict(zip(("free", "loading", "cached", "pinned"), map(len, states), strict=True))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._work.notify_all()
            self._progress.notify_all()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        self._cached.clear()
        self._slots.release(0)
