"""The C core's cache, with no threads and no bytes: every load is done as soon as it begins."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moe_infinity.cache.native import describe_layout
from moe_infinity.cache.slot_map import SlotMap
from moe_infinity.kernels.abi import Structs, ffi
from moe_infinity.kernels.native import core


class SimulatedCache:
    def __init__(self, layers: int, experts: int, capacity: int) -> None:
        self._core, self._structs, self._experts = core(), Structs(), experts
        sizes, each = (
            [1] * (layers * experts),
            [(at * experts, experts, 1, 0) for at in range(layers)],
        )
        layout = describe_layout(self._structs, each, sizes, SlotMap(sizes))
        driver = ffi.new("cache_driver *")
        self._state = ffi.gc(self._core.moe_cache_new(layout, driver[0]), self._core.moe_cache_free)
        self._core.moe_cache_resize(self._state, capacity)

    def begin_step(self, tokens: int, sequences: int) -> None:
        self._core.moe_cache_begin_step(self._state, tokens, sequences, 0)

    def suggest(self, chances: Sequence[float], steps: float) -> None:
        self._core.moe_cache_suggest(self._state, chances, steps)

    def visit(self, layer: int, keys: NDArray[np.int64]) -> None:
        """[T, K]"""
        c, state, wanted = self._core, self._state, np.unique(keys).tolist()
        c.moe_cache_observe(state, layer, (keys % self._experts).ravel().tolist(), *keys.shape)
        c.moe_cache_acquire(state, wanted, len(wanted), True)
        while wanted:
            while (key := c.moe_cache_next_load(state).key) >= 0:
                c.moe_cache_finish_load(state, key, True)
            order = ffi.new("int64_t[]", wanted)
            ready = c.moe_cache_next_ready(state, order, len(wanted), True)
            c.moe_cache_release(state, order, ready)
            wanted = list(order)[ready:]

    @property
    def hit_rate(self) -> float:
        stats = self._core.moe_cache_stats(self._state)
        return float(stats.hits / (stats.hits + stats.misses))
