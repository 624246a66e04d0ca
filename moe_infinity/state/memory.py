"""The tensors behind the page table."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_infinity.gpu.device import Gpu
from moe_infinity.kernels.abi import ffi, pointer
from moe_infinity.kernels.device.interface import LINE, KVPages
from moe_infinity.kernels.paged import Pages
from moe_infinity.memory.arena import Arena
from moe_infinity.state.kinds import (
    CONV_STATE,
    ENTRIES,
    KEYS,
    NGRAM_CONV,
    SCAN_STATE,
    TAILS,
    VALUES,
)
from moe_infinity.state.layout import StateLayout
from moe_infinity.state.table import Changes

_SLOT_FIELDS = {CONV_STATE: "conv", SCAN_STATE: "scan", NGRAM_CONV: "ngram_conv"}


class StateMemory:
    """On the host, a page takes memory from its first write until it is freed. A GPU keeps all."""

    def __init__(
        self, layout: StateLayout, capacities: Sequence[int], gpu: Gpu | None = None
    ) -> None:
        """`capacities` has each pool's number of pages."""
        self.layout, self.capacities, self.gpu = layout, capacities, gpu
        self.device = gpu.device if gpu else torch.device("cpu")
        sizes = [count * x.page_bytes for count, x in zip(capacities, layout.pools, strict=True)]
        self._arenas = [] if gpu else [Arena(size, huge_pages=False) for size in sizes]
        whole = [arena.bytes for arena in self._arenas] or [
            torch.zeros(size, dtype=torch.uint8, device=self.device) for size in sizes
        ]
        self._pools = [x.view(count, -1) for x, count in zip(whole, capacities, strict=True)]
        self.tensors: dict[tuple[int, str], Tensor] = {}  # [pages, *the field's shape]
        for key, at in layout.locations.items():
            part = self._pools[at.pool][:, at.offset : at.offset + at.field.size]
            self.tensors[key] = part.view(at.field.dtype).unflatten(1, at.field.shape)
        self.attention = {
            layer: (Pages(keys), Pages(self.tensors[layer, VALUES]))
            for (layer, name), keys in self.tensors.items()
            if name == KEYS
        }

    @functools.cached_property
    def described(self) -> Any:
        """The C core's `layer_state[]`."""
        states = ffi.new("layer_state[]", 1 + max(layer for layer, _ in self.tensors))
        for layer, (keys, values) in self.attention.items():
            states[layer].keys, states[layer].values = keys.described, values.described
            states[layer].pool = self.layout.locations[layer, KEYS].pool
        for (layer, name), x in self.tensors.items():
            if name in _SLOT_FIELDS:
                setattr(states[layer], _SLOT_FIELDS[name], (pointer(x), x.stride(0)))
            compressed: Any = getattr(states[layer], name.partition(":")[2], None)
            if name in ENTRIES.values():
                compressed.entries = Pages(x).described
                compressed.pool = self.layout.locations[layer, name].pool
            elif name in TAILS.values():
                compressed.tail = pointer(x), x.stride(0)
        return states

    @functools.cached_property
    def addresses(self) -> list[tuple[int, int]]:
        """Of each pool, with the size of its pages, as a GPU's kernels count them."""
        return [(pool.data_ptr() // LINE, pool.shape[1] // LINE) for pool in self._pools]

    def line_of(self, layer: int, name: str) -> int:
        """A field's place in its pages, in that unit too."""
        return self.layout.locations[layer, name].offset // LINE

    def kv_pages(self, layer: int, is_latent: bool = False) -> KVPages:
        keys, values = self.attention[layer]
        key, value = (self.line_of(layer, name) for name in (KEYS, VALUES))
        sizes = keys.heads, keys.width, values.width
        return KVPages(key, value, *sizes, keys.tensor.dtype, is_latent)

    def page(self, pool: int, page: int) -> Tensor:
        """Its bytes."""
        return self._pools[pool][page]

    def apply(self, changes: Changes) -> None:
        for pool, page in changes.freed if self._arenas else ():
            size = self.layout.pools[pool].page_bytes
            self._arenas[pool].release(page * size, (page + 1) * size)
        for pool, source, target in changes.copies:
            self._pools[pool][target].copy_(self._pools[pool][source])

    def clone(self, capacities: Sequence[int], pages: Sequence[Sequence[int]]) -> "StateMemory":
        """New memory, with the content of each pool's `pages`."""
        clone = StateMemory(self.layout, capacities, self.gpu)
        for source, target, wanted in zip(self._pools, clone._pools, pages, strict=True):
            for page in wanted:
                target[page].copy_(source[page])
        return clone
