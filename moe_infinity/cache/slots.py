"""Fixed slots, filled by loader threads while the caller computes."""

import contextlib
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from moe_infinity.cache.policy import ActivationPolicy
from moe_infinity.cache.slot_map import SlotMap
from moe_infinity.errors import StoppedError
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.storage.reader import LOADERS
from moe_infinity.storage.source import Layout

MOST_GUESSES_IN_FLIGHT = 2  # enough to keep a disk busy; more would only delay a demand

MOST_SCANNED_AHEAD = 2 * LOADERS

Batches = Iterator[dict[int, WeightBuffer]]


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
    read_seconds: float = 0.0  # during which some read was under way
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
        uniform: bool = False,
    ) -> None:
        """With `uniform`, every slot takes any key."""
        self.stats = CacheStats()
        self._slots, self._policy, self._uniform = slots, policy, uniform
        self._lay_out(layouts, load)
        self._lock = threading.Lock()
        self._work, self._progress = (threading.Condition(self._lock) for _ in range(2))
        self._loading: dict[int, bool] = {}  # key -> whether it is a guess
        self._cached: dict[int, WeightBuffer] = {}
        self.present = self._cached.keys()  # a live view
        # For the C core, by key: a cached expert's address once a fetch has used it, or else 0.
        self.addresses = array("Q", [0]) * len(layouts)
        self._slot_of: dict[int, int] = {}
        self._fetches: list[Fetch] = []
        self._demands: deque[int] = deque()
        self._guesses: deque[int] = deque()
        self._expected: set[int] = set()
        self._warming: deque[int] = deque()
        self._unproven: set[int] = set()  # loaded on a guess, and not used yet
        self._paused = self._closed = self._scanning = False
        self._noted_at = 0.0
        self._threads = [
            threading.Thread(target=self._serve, name="moe-loader", daemon=True)
            for _ in range(LOADERS)
        ]
        for thread in self._threads:
            thread.start()

    def _lay_out(self, layouts: Sequence[Layout], load: Callable[[int, Tensor], None]) -> None:
        self._layouts, self._load = layouts, load
        self.slot_size = max((layout.size for layout in layouts), default=1)  # of the largest
        sizes = [self.slot_size if self._uniform else layout.size for layout in layouts]
        self._map = SlotMap(sizes, len(self._slots.bytes))
        self.most_slots, self.capacity, self._touched_slots = self._map.most, 0, 0

    def slots_in(self, size: int) -> int:
        return self._map.slots_in(size)

    @property
    def resident_bytes(self) -> int:
        return self._map.offsets[self._touched_slots]

    def memory(self) -> Tensor:
        """The bytes of all the slots that it has now."""
        return self._slots.bytes[: self._map.offsets[self.capacity]]

    def holds_or_loads(self, key: int) -> bool:
        return key in self._cached or key in self._loading

    def begin_step(self, tokens: int, sequences: int, scanning: bool = False) -> None:
        """While `scanning`, loads run only a little ahead of their use. So they pass through a few
        slots, and the rest keep what they have."""
        with self._lock:
            self._scanning = scanning
            self._policy.begin_step(tokens, sequences)

    def observe(self, layer: int, counts: Mapping[int, int], tokens: int) -> None:
        with self._lock:
            self._policy.observe(layer, counts, tokens)

    def suggest(self, chances: Sequence[float], steps: float) -> None:
        with self._lock:
            self._policy.suggest(chances, steps)

    def fetch(self, keys: Iterable[int], stats: CacheStats | None = None) -> "Fetch":
        """Start loading what is missing. Use the result in a `with`. Its hits, misses and stalls
        are counted in `stats`, if that is given."""
        fetch = Fetch(self, set(keys), stats or self.stats)
        with self._lock:
            self._fetches.append(fetch)
            missing = sorted(key for key in fetch.held if key not in self._cached)
            fetch.stats.hits += len(fetch.held) - len(missing)
            fetch.stats.misses += len(missing)
            if missing:
                self._demands.extend(missing)
                self._work.notify(len(missing))
        return fetch

    def _next_batch(self, fetch: "Fetch", done: Iterable[int]) -> dict[int, WeightBuffer]:
        """Unpin `done`, and wait for some of the rest, if there is any."""
        with self._lock:
            fetch.held.difference_update(done)
            if self._demands:
                self._work.notify(LOADERS)
            while fetch.held:
                if batch := {key: self._cached[key] for key in fetch.held if key in self._cached}:
                    proven = self._unproven.intersection(batch)
                    self.stats.prefetches_used += len(proven)
                    self._unproven -= proven
                    fetch.given = batch.keys()
                    return batch
                if fetch.failure or self._closed:
                    raise fetch.failure or StoppedError("the model is closed")
                start = time.perf_counter()
                self._progress.wait()
                fetch.stats.stall_seconds += time.perf_counter() - start
            if fetch in self._fetches:
                self._fetches.remove(fetch)
            return {}

    def _pinned(self) -> set[int]:
        return {key for fetch in self._fetches for key in fetch.held}

    def expect(self, keys: Sequence[int]) -> None:
        """Keep or load these keys, likeliest first, in place of all earlier guesses. With none,
        nothing is evicted until the next fetch."""
        with self._lock:
            self._expected = set(keys)
            self._guesses = deque(key for key in keys if key not in self._cached)
            if self._guesses:
                idle = MOST_GUESSES_IN_FLIGHT - sum(self._loading.values())
                self._work.notify(min(len(self._guesses), idle))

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

    def _weights(self, key: int, slot: int) -> WeightBuffer:
        layout, start = self._layouts[key], self._map.offsets[slot]
        return WeightBuffer(self._slots.bytes[start : start + layout.size], layout.placed)

    def _next_job(self) -> tuple[int, int] | None:
        if self._paused:
            return None
        pinned = self._pinned()
        for queue in (self._demands, self._guesses, self._warming):
            guess = queue is not self._demands
            while queue and (self.holds_or_loads(queue[0]) or not (guess or queue[0] in pinned)):
                queue.popleft()
            if not queue:
                continue
            if guess and sum(self._loading.values()) >= MOST_GUESSES_IN_FLIGHT:
                return None
            slot = self._map.take(queue[0])
            if slot is None and self._scanning and self._waiting() >= MOST_SCANNED_AHEAD:
                return None
            if slot is None and queue is not self._warming:
                self._evict(pinned | self._too_small_for(queue[0]), force=not guess)
                slot = self._map.take(queue[0])
            if slot is None:
                if guess:
                    queue.clear()
                return None
            key = queue.popleft()
            self._note_reading()
            self._loading[key] = guess
            self._touched_slots = max(self._touched_slots, slot + 1)
            return key, slot
        return None

    def _waiting(self) -> int:
        """Keys that are loading, or are loaded for a fetch that has not yet given them."""
        ready = sum(len((x.held - x.given) & self.present) for x in self._fetches)
        return len(self._loading) + ready

    def _note_reading(self) -> None:
        """Before the number of loads changes."""
        before, self._noted_at = self._noted_at, time.perf_counter()
        self.stats.read_seconds += bool(self._loading) * (self._noted_at - before)

    def _too_small_for(self, newcomer: int) -> set[int]:
        """The keys whose slots are."""
        sizes, need = self._map.sizes, self._map.needs[newcomer]
        if need == self._map.least:
            return set()
        return {key for key, slot in self._slot_of.items() if sizes[slot] < need}

    def _evict(self, pinned: set[int], *, force: bool) -> None:
        """Free one slot, if one can be. Only with `force` may it be one whose key is expected."""
        key = self._policy.evict(pinned | self._expected)
        if key is None and force:
            key = self._policy.evict(pinned)
        if key is None:
            return
        self.addresses[key] = 0
        del self._cached[key]
        self._map.give(self._slot_of.pop(key))
        if key in self._unproven:
            self._unproven.remove(key)
            self.stats.prefetches_wasted += 1

    def _finish(self, key: int, slot: int, weights: WeightBuffer) -> None:
        with self._lock:
            self._note_reading()
            self._cached[key], self._slot_of[key] = weights, slot
            self._policy.add(key)
            self.stats.bytes_read += self._layouts[key].size
            if self._loading.pop(key):
                self.stats.prefetches += 1
                self._unproven.add(key)
            self._progress.notify_all()

    def _fail(self, key: int, slot: int, error: Exception) -> None:
        with self._lock:
            self._map.give(slot)
            was_guess = self._loading.pop(key)
            for fetch in self._fetches:
                if key in fetch.held and was_guess:
                    self._demands.append(key)  # a failed guess is nobody's error yet
                elif key in fetch.held:
                    fetch.failure = error
            self._progress.notify_all()

    def resize(self, capacity: int) -> None:
        """Between fetches, change the number of slots. Shrinking keeps the best experts, moves
        them to the bottom of the arena, and gives the top back."""
        capacity = min(max(1, min(capacity, self.most_slots)), len(self._layouts))
        with self._lock:
            for slot in range(self.capacity, capacity):
                self._map.give(slot)
            if capacity < self._touched_slots:
                with self._without_loads():
                    self._shrink(capacity)
            if capacity < self.capacity:
                self._map.drop_from(capacity)
            self.capacity = capacity

    @contextlib.contextmanager
    def _without_loads(self) -> Iterator[None]:
        self._paused = True
        try:
            self._progress.wait_for(lambda: not self._loading)
            yield
        finally:
            self._paused = False
            self._work.notify_all()

    def _shrink(self, capacity: int) -> None:
        while len(self._cached) > capacity:
            self._evict(set(), force=True)
        self._map.drop_from(capacity)
        above = [key for key, slot in self._slot_of.items() if slot >= capacity]
        for key in sorted(above, key=self._map.needs.__getitem__, reverse=True):
            if (slot := self._map.take(key)) is None:
                self._evict(self._cached.keys() - {key}, force=True)
                self._map.drop_from(capacity)
                continue
            moved, self._slot_of[key] = self._weights(key, slot), slot
            moved.buffer.copy_(self._cached[key].buffer)
            self._cached[key], self.addresses[key] = moved, 0
        self._touched_slots = capacity
        self._slots.release(self._map.offsets[capacity])

    def switch(self, layouts: Sequence[Layout], load: Callable[[int, Tensor], None]) -> None:
        """Between fetches, change to another source. What was cached is read again from there."""
        with self._lock, self._without_loads():
            keys, size = sorted(self._cached), self._map.offsets[self.capacity]
            self._shrink(0)
            self._lay_out(layouts, load)
        self.resize(self.slots_in(size))
        self.warm(keys)

    def census(self) -> dict[str, int]:
        with self._lock:
            return {
                "free": self._map.free,
                "loading": len(self._loading),
                "cached": len(self._cached),
                "pinned": len(self._pinned()),
            }

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._work.notify_all()
            self._progress.notify_all()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        for key in self._cached:
            self.addresses[key] = 0
        self._cached.clear()
        self._slots.release(0)


class Fetch:
    """Gives each key once, in batches as they are ready. A batch's weights are valid until the next
    is asked for."""

    def __init__(self, cache: ExpertCache, keys: set[int], stats: CacheStats) -> None:
        self._cache, self.held, self.stats = cache, keys, stats
        self.given: Set[int] = set()  # the batch in use
        self.failure: Exception | None = None

    def __enter__(self) -> Batches:
        return self._batches()

    def _batches(self) -> Batches:
        batch: dict[int, WeightBuffer] = {}
        while len(batch) < len(self.held) and (batch := self._cache._next_batch(self, batch)):
            yield batch

    def __exit__(self, *_: object) -> None:
        self._cache._next_batch(self, list(self.held))
