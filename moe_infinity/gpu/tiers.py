"""Disk, host, device: the way of weights through both caches."""

import contextlib
import dataclasses
import logging
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moe_infinity.cache.base import Batches, CacheStats, Choices, ExpertCache
from moe_infinity.cache.directory import Directory
from moe_infinity.cache.native import NativeCache
from moe_infinity.cache.pager import Pager
from moe_infinity.gpu.cache import DeviceCache
from moe_infinity.gpu.device import DeviceError, Gpu
from moe_infinity.gpu.split import Speeds, keep_on_host
from moe_infinity.kernels.native import best_kernels

log = logging.getLogger(__name__)

_TIMED_EXPERTS, _TIMED_ROWS = 8, 17
_WAVE = 32  # experts that are computed together, while later ones are copied
_FILL_SECONDS = 0.05  # between looks at whether the cache is idle and has room
_LOCK_SECONDS = 1e-4  # between two slots, in which a step can take the lock


class TieredPager(Pager):
    """`cache` is the device's, and `host` the one below, which does not change size."""

    cache: DeviceCache

    def __init__(
        self, directory: Directory, host: ExpertCache, prefetch: bool, gpu: Gpu, device_bytes: int
    ) -> None:
        """`host` has its final size, and is pinned here. The device's cache has one slab."""
        if not isinstance(host, NativeCache):
            raise DeviceError("its cache needs the C core, which cannot be loaded")
        self.host, self.gpu = host, gpu
        super().__init__(directory, DeviceCache(gpu, directory, host, device_bytes, prefetch))
        self.later: Callable[[], None] | None = None  # to do while the device is next busy
        self.for_host: list[int] = []  # experts that the CPU is about to compute, pinned there
        self._counts, self._closed = Counter[str](), threading.Event()
        self._mailboxes: dict[object, Tensor] = {}
        self.predicts = prefetch and self.cache.most_slots < len(directory)
        self._streams_dense = len(directory.trace_rows) < len(directory.keys)
        # By layer, and by an expert's number plus one.
        self._keys = [
            np.array([len(directory)] * (1 + keys.start - first) + [*keys, len(directory)])
            for keys, first in zip(directory.keys, directory.offsets, strict=True)
        ]
        with contextlib.ExitStack() as undo:
            if len(pinned := host.memory()) and gpu.pin(pinned):
                undo.callback(gpu.unpin, pinned)
            elif len(pinned):
                log.warning("warning: the host's cache cannot be pinned, so copies will be slower")
            undo.callback(self.cache.close)
            self.cache.resize(1)
            timed = [directory.keys[layer][:_TIMED_EXPERTS] for layer in directory.trace_rows]
            self.speeds = self._measure(timed[0]) if timed else Speeds(0, 0, 0)
            filler = threading.Thread(target=self._fill, name="moe-filler", daemon=True)
            filler.start()
            undo.callback(self._stop, filler)
            self._undo = undo.pop_all()

    @property
    def levels(self) -> list[ExpertCache]:
        return [self.cache, self.host]

    def _measure(self, keys: range) -> Speeds:
        kernels, timings = best_kernels(), []
        with self.host.fetch(keys, counted=False) as batches:
            for weights in (weights for batch in batches for weights in batch.values()):
                start, target = time.perf_counter(), self.cache.base[: len(weights.buffer)]
                self.gpu.copy([(weights.buffer, target)]).synchronize()
                seconds = [time.perf_counter() - start]
                for rows in (1, _TIMED_ROWS):
                    halves = [(torch.ones(rows, part.inputs), part) for part in weights.halves]
                    start = time.perf_counter()
                    for x, part in halves:
                        kernels.linear(x, part)
                    seconds.append(time.perf_counter() - start)
                timings.append(seconds)
        copy, one, many = map(statistics.median, zip(*timings, strict=True))
        return Speeds(copy, one, max(0, many - one) / (_TIMED_ROWS - 1))

    def _fill(self) -> None:
        is_filling = False
        while not self._closed.wait(_LOCK_SECONDS if is_filling else _FILL_SECONDS):
            with self.cache.lock, self.gpu.current():
                is_filling = self.cache.fill_a_slot()

    def _stop(self, filler: threading.Thread) -> None:
        self._closed.set()
        if filler is not threading.current_thread():  # where the garbage collector may close it
            filler.join()

    @contextlib.contextmanager
    def step(self, tokens: int, sequences: int, streams: int = 0) -> Iterator[None]:
        with self.cache.lock, super().step(tokens, sequences, streams):
            try:
                yield
                with self.waiting():
                    self.gpu.synchronize()
            finally:
                self.later = None
                self.release_host()
                self.cache.let_go()
                self.cache.finish_copies()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Inside, the caller waits for all the kernels that it has launched."""
        if later := self.later:
            self.later = None
            later()
        yield
        self.cache.let_go(is_idle=True)

    def keys_of(self, layer: int, routes: Choices) -> NDArray[np.int64]:
        """A route that leads to no expert of this rank gets the key after the last."""
        return self._keys[layer].take(routes + 1, mode="clip")

    def _lacking(self, layer: int, routes: Choices | None) -> Choices | None:
        """The disk need not bring what the device has."""
        if routes is None:
            return None
        return np.where(self.cache.is_cached[self.keys_of(layer, routes)], -1, routes)

    def prefetch(
        self,
        layer: int = 0,
        routes: Choices | None = None,
        promoted: Sequence[int] = (),
        most: int | None = None,
    ) -> None:
        """Start up to so many copies: of what is predicted, and then of the `promoted` keys.
        Without those, an expert that the CPU always computes would never reach the device."""
        cache, expected = self.cache, list[int]()
        if self.host.wants_prefetch:
            self.host.prefetch(layer, self._lacking(layer, routes))
            if self._streams_dense:
                self.host.expect([key for key in self.host.expected() if key not in cache.resident])
        if cache.wants_prefetch:
            cache.prefetch(layer, routes)
            expected = cache.expected()
        present = [key for key in expected if key in cache.resident]
        if absent := [key for key in (*expected, *promoted) if key not in cache.resident]:
            room = len(absent) if most is None else max(0, most - len(cache.on_their_way()))
            cache.take_ahead(present, [*filter(self.host.has, dict.fromkeys(absent))][:room])

    def hold(self, keys: Iterable[int]) -> tuple[list[int], list[int]]:
        """Returns those that the device has, which it keeps for now, and the others."""
        present, absent = list[int](), list[int]()
        for key in keys:
            (present if key in self.cache.resident else absent).append(key)
        self.cache.hold(present)
        self._counts["hits"] += len(present)
        return present, absent

    def split(self, rows: Mapping[int, int]) -> list[int]:
        """Of absent experts, put those that the CPU computes sooner in `for_host`, and return the
        others."""
        moving = self.cache.on_their_way()
        here = {key: n for key, n in rows.items() if self.host.has(key) and key not in moving}
        self.for_host = self.host.keep(keep_on_host(here, self.speeds, len(moving)))
        self._counts["computed_on_host"] += len(self.for_host)
        return [key for key in rows if key not in self.for_host]

    def bring(self, keys: Collection[int], meanwhile: Callable[[], None]) -> None:
        """All to the device at once. An expert that finds no slot is left `for_host`."""
        with contextlib.closing(self._from_host(keys, meanwhile)) as arriving:
            for key in arriving:
                if not self.cache.take(key):
                    self.cache.finish_copies()  # it may be on its way back
                    self._counts.update(computed_on_host=1, copied_on_demand=-1)
                    self.for_host += self.host.keep([key])

    def release_host(self) -> None:
        self.host.release(self.for_host)
        self.for_host = []

    def mailbox(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Pinned memory for one kind of message, which all layers take turns with."""
        if (key := (name, *shape)) not in self._mailboxes:
            self._mailboxes[key] = self.gpu.pinned(*shape, dtype=dtype)
        return self._mailboxes[key]

    def _from_host(
        self, keys: Collection[int], meanwhile: Callable[[], None]
    ) -> Generator[int, None, None]:
        """Each, once the host has it pinned. Reads need the host's slots, so before any is waited
        for, copies are finished, and `meanwhile` must release those `for_host`."""
        left = set(keys)
        self._counts["copied_on_demand"] += len(left)
        self._counts["misses"] += len(left) - sum(map(self.host.has, left))
        with self.host.fetch(left) as batches:
            while left:
                if not any(map(self.host.has, left)):
                    self.cache.send()
                    meanwhile()
                    self.cache.finish_copies()
                left.difference_update(batch := next(batches))
                yield from batch

    def waves(
        self, present: list[int], absent: Collection[int], meanwhile: Callable[[], None]
    ) -> Generator[list[int], None, None]:
        """All the keys, in groups. A group's kernels must be launched before the next is taken."""
        cache, wave = self.cache, list[int]()

        def ready(keys: list[int]) -> Iterator[list[int]]:
            cache.need(set(keys))
            if keys:
                yield keys

        yield from ready(present)
        with contextlib.closing(self._from_host(absent, meanwhile)) as arriving:
            for key in arriving:
                if not cache.take(key):
                    yield from ready(wave)
                    wave = []
                    cache.let_go()
                    if not cache.take(key):
                        raise DeviceError("the GPU's cache has no slot for a weight")
                wave.append(key)
                if len(wave) == _WAVE:
                    yield from ready(wave)
                    wave = []
        yield from ready(wave)

    @contextlib.contextmanager
    def fetch(self, keys: Iterable[int]) -> Iterator[Batches]:
        with self.cache.lock:
            try:
                with contextlib.closing(self.waves(*self.hold(keys), lambda: None)) as waves:
                    yield ({key: self.cache.weights_of(key) for key in wave} for wave in waves)
            finally:
                self.cache.let_go()

    def reset_counts(self) -> None:
        self._counts.clear()

    def counts(self) -> CacheStats:
        used = sum(self._counts[x] for x in ("hits", "copied_on_demand", "computed_on_host"))
        misses = self._counts["misses"]
        return dataclasses.replace(self.host.stats, hits=used - misses, misses=misses)

    def device_stats(self) -> dict[str, Any]:
        stats, names = self.cache.stats, ("hits", "copied_on_demand", "computed_on_host")
        return {name: self._counts[name] for name in names} | {
            "slots": self.cache.capacity,
            "copied_ahead": stats.prefetches,
            "bytes_copied": stats.bytes_read,
        }

    def close(self) -> None:
        """The device's tier. The host's cache is its owner's to close, afterwards."""
        self._undo.close()
