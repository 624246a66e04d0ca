"""The device's cache. It has the C core's policy, and no readers: a copy from the host's cache is
only queued, and kernels that need it are queued behind it.

What it evicts goes back to the host, which evicts first what the device has. So the two hold
different experts, and their sizes add up.
"""

import bisect
import logging
import threading
from collections import deque
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from moe_infinity.cache.base import Supply
from moe_infinity.cache.directory import Directory
from moe_infinity.cache.native import NativeCache
from moe_infinity.gpu.device import Fence, Gpu
from moe_infinity.kernels.matrix import WeightBuffer

log = logging.getLogger(__name__)

_SLABS = 32  # that the cache is allocated in, and gives back one at a time


class _Slabs:
    """`bytes` has only a length."""

    def __init__(self, size: int) -> None:
        self.bytes = torch.empty(size, dtype=torch.uint8, device="meta")
        self.starts, self.tensors = list[int](), list[Tensor]()

    def release(self, begin: int) -> None:
        kept = bisect.bisect_left(self.starts, begin)
        del self.starts[kept:], self.tensors[kept:]

    def view(self, offset: int, size: int) -> Tensor:
        at = bisect.bisect(self.starts, offset) - 1
        return self.tensors[at][offset - self.starts[at] :][:size]


class DeviceCache(NativeCache):
    """Whoever uses it holds its `lock`."""

    def __init__(
        self, gpu: Gpu, directory: Directory, host: NativeCache, size: int, prefetch: bool
    ) -> None:
        self._gpu, self._host, self._slabs, self.lock = gpu, host, _Slabs(size), threading.RLock()
        super().__init__(self._slabs, directory, host.supply, False, prefetch)
        self._slab_slots = max(1, self.most_slots // _SLABS)
        self.resident: dict[int, Tensor] = {}  # each cached key's bytes
        # For kernels: each key's distance from `base`, if it `is_cached`. There is one more key,
        # for routes that lead to no expert here.
        self.distances = np.zeros(len(directory) + 1, np.int64)
        self.is_cached = np.zeros(len(directory) + 1, np.bool_)
        self._owners: dict[int, int] = {}  # by a slot's offset
        self._held: list[int] = []
        # Copies either way, from a source to a target. Their keys are pinned on the host.
        self._unsent: list[tuple[int, Tensor, Tensor]] = []
        self._arriving: deque[tuple[Fence, list[int]]] = deque()

    def _serve(self, supply: Supply) -> None:
        """It has no readers."""

    @property
    def base(self) -> Tensor:
        return self._slabs.tensors[0]

    def weights_of(self, key: int) -> WeightBuffer:
        return WeightBuffer(self.resident[key], self.layouts[key].placed)

    @property
    def least_bytes(self) -> int:
        return self._map.offsets[min(self._slab_slots, self.most_slots)]

    def resize(self, capacity: int) -> None:
        """To whole slabs."""
        whole = capacity - capacity % self._slab_slots
        super().resize(capacity if capacity >= self.most_slots else max(whole, self._slab_slots))

    def _resize(self, capacity: int) -> None:
        with self.lock:
            self.let_go()
            self.finish_copies()
            for offset in [at for at in self._owners if at >= self._map.offsets[capacity]]:
                self._forget(offset, is_closing=not capacity)
            self.finish_copies()
            if capacity < self.capacity:
                super()._resize(capacity)
            self._gpu.trim()
            try:
                while self.capacity < capacity:
                    self._add_slab(min(self.capacity + self._slab_slots, capacity))
            except torch.OutOfMemoryError:
                if not self.capacity:
                    raise
                self.most_slots = self.capacity
                log.warning("warning: the GPU's memory is taken, so its cache stays smaller")

    def _add_slab(self, end: int) -> None:
        start, stop = self._map.offsets[self.capacity], self._map.offsets[end]
        slab = torch.empty(stop - start, dtype=torch.uint8, device=self._gpu.device)
        self._slabs.starts.append(start)
        self._slabs.tensors.append(slab)
        self._gpu.hold_copies()  # queued kernels may still use that memory
        super()._resize(end)

    def suggest(self, chances: Sequence[float], steps: float) -> None:
        with self.lock:
            super().suggest(chances, steps)

    def hold(self, keys: Sequence[int]) -> None:
        """These cached keys stay until `let_go`."""
        self._core.moe_cache_acquire(self._state, keys, len(keys), False)
        self._held += keys

    def let_go(self, is_idle: bool = False) -> None:
        """Of all that are held. Unless the device `is_idle`, kernels may still be reading them."""
        if self._held:
            if not is_idle:
                self._gpu.hold_copies()
            self.release(self._held)
            self._held = []

    def take(self, key: int) -> bool:
        """Give a slot to a key that is pinned on the host, and hold it. Returns whether there was
        one. Its copy starts with the next `send`."""
        self._core.moe_cache_acquire(self._state, [key], 1, False)
        if self._begin(self._host.keep([key])):
            self._held.append(key)
            return True
        self.release([key])
        return False

    def take_ahead(self, present: Sequence[int], absent: Iterable[int]) -> None:
        """Keep the `present` keys for their turn, and copy what the host has of the `absent`."""
        ready = self._host.keep(absent)
        self.expect([*present, *ready])
        self._begin(ready)
        self.send()

    def fill_a_slot(self) -> bool:
        """Between steps. Returns whether any was left to fill."""
        load = self._core.moe_cache_next_load(self._state)
        if load.key < 0:
            return False
        try:
            with self._host.fetch([load.key], counted=False) as batches:
                next(batches)
                self._host.keep([load.key])
        except Exception:  # a step that needs it will say why
            self._forget(load.offset)
            self._core.moe_cache_finish_load(self._state, load.key, False)
            return False
        self._occupy(load.key, load.offset)
        self.finish_copies()
        return True

    def _begin(self, keys: list[int]) -> bool:
        """Load as many as it will of these, which it wants, and which are pinned on the host."""
        left = set(keys)
        while left and (load := self._core.moe_cache_next_load(self._state)).key >= 0:
            left.remove(load.key)
            self._occupy(load.key, load.offset)
        if left:
            self._host.release(list(left))
            self.expect([])
        return not left

    def _occupy(self, key: int, offset: int) -> None:
        self._forget(offset)
        self._owners[offset] = key
        self.resident[key] = self._slabs.view(offset, self.layouts[key].size)
        self.distances[key] = self.resident[key].data_ptr() - self.base.data_ptr()
        self.is_cached[key] = True
        self._unsent.append((key, self._host.bytes_of(key), self.resident[key]))
        self._host.lend(key)
        self._core.moe_cache_finish_load(self._state, key, True)

    def _forget(self, offset: int, is_closing: bool = False) -> None:
        if (key := self._owners.pop(offset, None)) is not None:
            source, self.is_cached[key] = self.resident.pop(key), False
            if not is_closing and self._host.take_back(key):
                self._unsent.append((key, source, self._host.bytes_of(key)))

    def send(self) -> None:
        if copies := self._unsent:
            fence = self._gpu.copy((source, target) for _, source, target in copies)
            self._arriving.append((fence, [key for key, *_ in copies]))
            self._unsent = []

    def need(self, keys: Collection[int]) -> None:
        """Kernels that are launched from now on find these keys' bytes in their slots."""
        self.send()
        for fence, arriving in reversed(self._arriving):
            if any(key in keys for key in arriving):
                return self._gpu.hold_kernels(fence)
        return None

    def on_their_way(self) -> list[int]:
        """The keys of unfinished copies. It also releases the host's slots of the others."""
        while self._arriving and self._arriving[0][0].query():
            self._host.release(self._arriving.popleft()[1])
        return [key for _, keys in self._arriving for key in keys]

    def finish_copies(self) -> None:
        self.send()
        while self._arriving:
            fence, keys = self._arriving.popleft()
            try:
                fence.synchronize()
            finally:
                self._host.release(keys)
