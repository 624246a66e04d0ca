"""The binding to the C core's cache. csrc/cache has the state machine, and csrc/io its driver."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moe_infinity.cache.base import Batches, CacheStats, Choices, ExpertCache, Slots, Supply
from moe_infinity.cache.directory import Directory
from moe_infinity.cache.readers import PlannedReads, on_a_reader
from moe_infinity.cache.slot_map import SlotMap
from moe_infinity.errors import StoppedError
from moe_infinity.kernels.abi import Structs, ffi, pointer
from moe_infinity.kernels.native import allocated, core

_STATS = [field.name for field in dataclasses.fields(CacheStats)]
_open: set["NativeCache"] = set()  # their threads point into them


def describe_layout(
    structs: Structs, layers: Sequence[tuple[int, ...]], sizes: Sequence[int], slots: SlotMap
) -> Any:
    """The C core's `cache_layout`, of its `cache_layer`s and each key's bytes."""
    fields = {
        "keys": len(sizes),
        "layers": len(layers),
        "sizes": len(slots.sizes),
        "layer": structs.new("cache_layer[]", layers),
        "key_bytes": structs.new("int64_t[]", sizes),
        "key_sizes": structs.new("int64_t[]", slots.key_sizes),
        "slot_sizes": structs.new("int64_t[]", slots.slot_sizes),
        "offsets": structs.new("int64_t[]", slots.offsets),
    }
    return structs.new("cache_layout *", fields)


def _as_arguments(routes: Choices | None) -> tuple[Any, int, int]:
    if routes is None:
        return ffi.NULL, 0, 0
    tokens, top_k = routes.shape
    return ffi.from_buffer("int64_t[]", np.ascontiguousarray(routes, np.int64)), tokens, top_k


class NativeCache(ExpertCache):
    def __init__(
        self, slots: Slots, directory: Directory, supply: Supply, uniform: bool, prefetch: bool
    ) -> None:
        super().__init__(slots, supply, uniform)
        self._directory, self._prefetch, self._core = directory, prefetch, core()
        self._readers = _owned(self._core.moe_readers_new(), self._core.moe_readers_free)
        self._structs, driver = Structs(), self._core.moe_readers_driver(self._readers)
        state = self._core.moe_cache_new(self._layout(), driver)
        self._state, self._is_closed = _owned(state, self._core.moe_cache_free), False
        self._listed = ffi.new("int64_t[]", len(self.layouts))
        _open.add(self)
        self._serve(supply)

    def _layout(self) -> Any:
        directory, sizes = self._directory, [layout.size for layout in self.layouts]
        layers = [
            (keys.start, len(keys), at in directory.trace_rows, keys.start - directory.offsets[at])
            for at, keys in enumerate(directory.keys)
        ]
        layout = describe_layout(self._structs, layers, sizes, self._map)
        layout.prefetch, memory = self._prefetch, self._slots.bytes
        layout.memory = pointer(memory if memory.is_cpu else None)
        return layout

    def _serve(self, supply: Supply) -> None:
        def slot_of(key: int, offset: int) -> Tensor:
            return self._weights(key, offset).buffer

        units, memory = self._directory.units, self._slots.bytes
        self._reads = PlannedReads(self._readers, supply, units, memory, slot_of)
        self._reads.serve(self._state)

    def _use(self, supply: Supply) -> None:
        allocated(self._core.moe_cache_lay_out(self._state, self._layout()))
        vars(self).pop("described", None)
        self._serve(supply)

    @functools.cached_property
    def described(self) -> Any:
        """The C core's `paged_weights`."""
        new = self._structs.new
        each = dict.fromkeys(layout.placed for layout in self.layouts)
        for placed in each:
            each[placed] = new("paged_matrix[]", [x.describe_paged() for x in placed])
        units = new("paged_unit[]", [(each[x.placed], len(x.placed)) for x in self.layouts])
        layers = new("int64_t[]", self._directory.layer_of)
        return new("paged_weights *", (self._state, pointer(self._slots.bytes), units, layers))

    def _set_capacity(self, capacity: int) -> None:
        self._core.moe_cache_resize(self._state, capacity)

    def failure(self, key: int) -> Exception:
        """Why waiting for this key has ended without it."""
        return StoppedError("the model is closed") if self._is_closed else self._reads.failures[key]

    @contextlib.contextmanager
    def fetch(self, keys: Iterable[int], counted: bool = True) -> Iterator[Batches]:
        c, state, held = self._core, self._state, sorted(set(keys))

        def batches() -> Batches:
            while held:
                order = ffi.new("int64_t[]", held)
                if not (ready := c.moe_cache_next_ready(state, order, len(held), counted)):
                    raise self.failure(order[0])
                held[:] = order
                yield {x: self._weights(x, c.moe_cache_offset(state, x)) for x in held[:ready]}
                del held[:ready]
                c.moe_cache_release(state, order, ready)

        c.moe_cache_acquire(state, held, len(held), counted)
        try:
            yield batches()
        finally:
            c.moe_cache_release(state, held, len(held))
            held.clear()

    def has(self, key: int) -> bool:
        return bool(self._core.moe_cache_has(self._state, key))

    def keep(self, keys: Iterable[int]) -> list[int]:
        """Pin those of the keys that it has, until they are released, and return them."""
        found = list(filter(self.has, keys))
        self._core.moe_cache_acquire(self._state, found, len(found), False)
        if lost := [key for key in found if not self.has(key)]:  # to a reader, just now
            self.release(lost)
        return [key for key in found if key not in lost]

    def release(self, keys: Sequence[int]) -> None:
        self._core.moe_cache_release(self._state, keys, len(keys))

    def lend(self, key: int) -> None:
        self._core.moe_cache_lend(self._state, key)

    def take_back(self, key: int) -> bool:
        return bool(self._core.moe_cache_take_back(self._state, key))

    def bytes_of(self, key: int) -> Tensor:
        """Of one that is pinned."""
        offset = self._core.moe_cache_offset(self._state, key)
        return self._slots.bytes[offset : offset + self.layouts[key].size]

    @property
    def stats(self) -> CacheStats:
        stats = self._core.moe_cache_stats(self._state)
        return CacheStats(*[getattr(stats, name) for name in _STATS])

    def census(self) -> dict[str, int]:
        stats = self._core.moe_cache_stats(self._state)
        return {name: getattr(stats, name) for name in ("free", "loading", "cached", "pinned")}

    def view(self, seconds: float) -> NDArray[np.uint8]:
        flags = np.empty(len(self.layouts), np.uint8)
        self._core.moe_cache_view(self._state, seconds, ffi.from_buffer("uint8_t[]", flags))
        return flags

    @property
    def reached(self) -> int:
        """The layer that the running step, which has paused, comes to next."""
        return int(self._core.moe_cache_reached(self._state))

    def settle(self) -> int:
        return int(self._core.moe_cache_settle(self._state))

    @property
    def wants_prefetch(self) -> bool:  # type: ignore[override]
        return bool(self._core.moe_cache_wants_prefetch(self._state))

    def begin_step(self, tokens: int, sequences: int, streams: int = 0) -> None:
        self._core.moe_cache_begin_step(self._state, tokens, sequences, streams)

    def end_step(self) -> None:
        self._core.moe_cache_end_step(self._state)

    def observe(self, layer: int, routes: Choices | None = None) -> None:
        self._core.moe_cache_observe(self._state, layer, *_as_arguments(routes))

    def prefetch(self, layer: int = 0, routes: Choices | None = None) -> None:
        self._core.moe_cache_prefetch(self._state, layer, *_as_arguments(routes))

    def expected(self) -> list[int]:
        return list(self._listed[0 : self._core.moe_cache_expected(self._state, self._listed)])

    def expect(self, keys: Sequence[int]) -> None:
        self._core.moe_cache_expect(self._state, keys, len(keys))

    def suggest(self, chances: Sequence[float], steps: float) -> None:
        self._core.moe_cache_suggest(self._state, chances, steps)

    def fill(self, slots: int) -> None:
        self._core.moe_cache_fill(self._state, slots)

    def close(self) -> None:
        if on_a_reader():  # by the garbage collector; the thread cannot wait for its own end
            threading.Thread(target=self.close, name="moe-close").start()
            return
        self._is_closed = True
        self._core.moe_readers_stop(self._readers)
        super().close()
        _open.discard(self)


def _owned(allocation: Any, free: Any) -> Any:
    allocated(not allocation)
    return ffi.gc(allocation, free)
