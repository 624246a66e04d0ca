"""Disk, host, device: a second cache, on the device, whose loaders copy from the first."""

import contextlib
import dataclasses
import logging
import statistics
import time
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_infinity.cache.base import Batches, CacheStats, ExpertCache, Supply
from moe_infinity.cache.directory import Directory
from moe_infinity.cache.native import NativeCache
from moe_infinity.cache.pager import Pager
from moe_infinity.gpu.device import DeviceError, Fence, Gpu
from moe_infinity.gpu.split import Speeds, keep_on_host
from moe_infinity.kernels.native import best_kernels
from moe_infinity.kernels.reference import Kernels

log = logging.getLogger(__name__)

_TIMED_EXPERTS, _TIMED_ROWS = 8, 17


class _DeviceSlots:
    def __init__(self, size: int, gpu: Gpu) -> None:
        self.bytes = torch.empty(size, dtype=torch.uint8, device=gpu.device)

    def release(self, begin: int) -> None:
        """Only ever all of it."""
        self.bytes = self.bytes.new_empty(0)


class TieredPager(Pager):
    """`cache` is the device's, and `host` the one below. Neither changes size."""

    cache: NativeCache

    def __init__(
        self, directory: Directory, host: ExpertCache, prefetch: bool, gpu: Gpu, device_bytes: int
    ) -> None:
        """`host` has its final size, and is pinned here."""
        if not isinstance(host, NativeCache):
            raise DeviceError("its cache needs the C core, which cannot be loaded")
        self.host, self._gpu = host, gpu
        slots, supply = _DeviceSlots(device_bytes, gpu), Supply(host.layouts, self._copy)
        super().__init__(directory, NativeCache(slots, directory, supply, True, prefetch))
        self.cache.resize(len(directory))
        # By a slot's offset: after the last kernel that read it. At first, after any earlier user.
        self._unused, self._fences = gpu.fence(), dict[int, Fence]()
        self._expected: Sequence[int] = ()
        self._hits = self._misses = self._computed_on_host = 0
        with contextlib.ExitStack() as undo:
            if len(pinned := host.memory()) and gpu.pin(pinned):
                undo.callback(gpu.unpin, pinned)
            elif len(pinned):
                log.warning("warning: the host's cache cannot be pinned, so copies will be slower")
            undo.callback(self.cache.close)
            timed = [directory.keys[layer][:_TIMED_EXPERTS] for layer in directory.trace_rows]
            self.speeds = self._measure(timed[0], best_kernels()) if timed else Speeds(0, 0, 0)
            self._undo = undo.pop_all()

    @property
    def levels(self) -> list[ExpertCache]:
        return [self.cache, self.host]

    def _measure(self, keys: range, kernels: Kernels) -> Speeds:
        scratch, timings = _DeviceSlots(self.host.slot_size, self._gpu).bytes, []
        with self.host.fetch(keys, counted=False) as batches:
            for weights in (weights for batch in batches for weights in batch.values()):
                start, target = time.perf_counter(), scratch[: len(weights.buffer)]
                self._gpu.copy(weights.buffer, target, self._unused).synchronize()
                seconds = [time.perf_counter() - start]
                for rows in (1, _TIMED_ROWS):
                    start = time.perf_counter()
                    for part in weights.halves:
                        kernels.linear(torch.ones(rows, part.inputs), part)
                    seconds.append(time.perf_counter() - start)
                timings.append(seconds)
        copy, one, many = map(statistics.median, zip(*timings, strict=True))
        return Speeds(copy, one, max(0, many - one) / (_TIMED_ROWS - 1))

    def _copy(self, key: int, slot: Tensor) -> None:
        """The host's slot is held until the copy has ended, and only then is the key cached."""
        with self.host.fetch([key], counted=False) as batches:
            source = next(batches)[key].buffer
            after = self._fences.get(int(slot.storage_offset()), self._unused)
            self._gpu.copy(source, slot, after).synchronize()

    def observe(self, layer: int, routes: Tensor | None = None) -> None:
        """The host hears only of what the device lacks, so the two hold different experts."""
        super().observe(layer, routes)
        if routes is not None:
            first = self.directory.offsets[layer]
            used = {*(routes.flatten() + first).tolist()} & {*self.directory.keys[layer]}
            absent = [key for key in used if not self.cache.has(key)]
            routes = routes.where(torch.isin(routes + first, routes.new_tensor(absent)), -1)
        self.host.observe(layer, routes)

    def _count(self, keys: Collection[int]) -> None:
        on_disk = sum(not (self.cache.has(key) or self.host.has(key)) for key in keys)
        self._hits += len(keys) - on_disk
        self._misses += on_disk

    def for_host(self, counts: Mapping[int, int]) -> list[int]:
        """The experts that are better computed on the CPU."""
        absent = {key: n for key, n in counts.items() if not self.cache.has(key, or_loads=True)}
        keys = keep_on_host(absent, self.speeds)
        self._computed_on_host += len(keys)
        self._count(keys)
        return keys

    @contextlib.contextmanager
    def fetch(self, keys: Iterable[int], counted: bool = True) -> Iterator[Batches]:
        keys = set(keys)
        self._count(keys if counted else ())
        fetch = self.cache.fetch(keys, counted)
        with fetch as batches, contextlib.closing(self._fenced(batches)) as fenced:
            yield fenced

    def _fenced(self, batches: Batches) -> Generator[Any, None, None]:
        """A batch is given up while its kernels are still queued."""
        for batch in batches:
            try:
                yield batch
            finally:
                slots = (int(weights.buffer.storage_offset()) for weights in batch.values())
                self._fences.update(dict.fromkeys(slots, self._gpu.fence()))

    def prefetch(self, layer: int = 0, routes: Tensor | None = None) -> None:
        super().prefetch(layer, routes)
        self._expected = self.cache.expected()
        self.host.expect([key for key in self._expected if not self.cache.has(key)])

    def promote(self, keys: Sequence[int]) -> None:
        """Copy these too while the link is idle, or an expert that the CPU always computes would
        never reach the device."""
        self.cache.expect([*self._expected, *keys])

    def counts(self) -> CacheStats:
        stalled = self.host.stats.stall_seconds + self.cache.stats.stall_seconds
        return dataclasses.replace(
            self.host.stats, hits=self._hits, misses=self._misses, stall_seconds=stalled
        )

    def device_stats(self) -> dict[str, Any]:
        stats = self.cache.stats
        return {
            "slots": self.cache.capacity,
            "hits": stats.hits,
            "copied_on_demand": stats.misses,
            "copied_ahead": stats.prefetches,
            "computed_on_host": self._computed_on_host,
            "bytes_copied": stats.bytes_read,
        }

    def close(self) -> None:
        """The device's tier. The host's cache is its owner's to close, afterwards."""
        self._undo.close()
