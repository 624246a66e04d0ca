"""The cache that transformers' `generate` and its callers see, while its content is in our pages.

An empty cache is adopted by a change of class. It changes back, and fills its layers as
transformers would have, as soon as anything looks at them.
"""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from moe_infinity.hf.fallback.chunk_cache import CONV, LINEAR, SCAN
from moe_infinity.hf.generate.rows import Rows
from moe_infinity.kernels.matrix import ceil_div
from moe_infinity.state.batch import gather
from moe_infinity.state.kinds import KEYS, VALUES, FullAttention, IndexerKeys, Recurrent
from moe_infinity.state.paging import Paging


class PagedCache:
    """Mixed into the class of the cache that it adopts."""

    rows: Rows
    is_compileable = False

    @property
    def layers(self) -> Any:
        return unpaged(self).layers

    @property
    def is_croppable(self) -> bool:
        return all(type(pool.paging) is Paging for pool in self.rows.layout.pools)

    def __len__(self) -> int:
        return max(len(vars(self)["layers"]), *(s.layer + 1 for s in self.rows.layout.states))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.rows.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.rows.select(beam_idx.tolist())

    def activate_past_recording(self, **options: Any) -> None:
        if not self.is_croppable:
            unpaged(self).activate_past_recording(**options)

    def crop(self, tokens_to_remove: int) -> None:
        if self.is_croppable and -self.rows.length <= tokens_to_remove <= 0:
            self.rows.truncate(-int(tokens_to_remove))
        else:
            unpaged(self).crop(tokens_to_remove)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unpaged(self).__reduce_ex__(protocol)


@functools.cache
def _paged(kind: type) -> type:
    return type(kind.__name__, (PagedCache, kind), {})


def can_adopt(cache: Any, kind: type[Cache]) -> bool:
    """`kind` is the class that the model makes for itself."""
    if type(cache) is not kind or cache.offloading or cache.get_seq_length():
        return False
    return not any(getattr(layer, "record_past", False) for layer in cache.layers)


def adopt(cache: Any, rows: Rows) -> None:
    cache.rows, cache.__class__ = rows, _paged(cache.__class__)


def unpaged(cache: Any) -> Any:
    """The same object, as a cache of transformers' own."""
    if isinstance(cache, PagedCache):
        rows: Rows = vars(cache).pop("rows")
        cache.__class__ = type(cache).__bases__[1]
        for state in rows.layout.states if rows.length else ():
            if isinstance(state, FullAttention):
                _export_attention(cache, rows, state)
            elif isinstance(state, IndexerKeys):
                _export_entries(cache, rows, state)
            elif isinstance(state, Recurrent):
                _export_slot(cache, rows, state)
    return cache


def _export_attention(cache: Any, rows: Rows, state: FullAttention) -> None:
    window = getattr(state.paging, "size", 0)
    kept = min(rows.length, window - 1) if window else rows.length

    def padded(name: str) -> Tensor:
        pages, pool = rows.memory.tensors[state.layer, name], _pool(rows, state.layer, name)
        parts = [
            gather(pages, row.spans[pool], state.paging.first_seen(row.length), row.length)
            for row in rows.states
        ]
        return torch.cat([F.pad(x, (0, 0, kept - x.shape[2], 0)) for x in parts])

    cache.update(padded(KEYS), padded(VALUES), state.layer)
    if window:
        cache.layers[state.layer].cumulative_length = rows.length


def _export_entries(cache: Any, rows: Rows, state: IndexerKeys) -> None:
    """transformers counts only real tokens here, so the padding is on the right."""
    pages, pool = rows.memory.tensors[state.layer, state.name], _pool(rows, state.layer, state.name)
    parts = [gather(pages, r.spans[pool], 0, ceil_div(r.length, state.group)) for r in rows.states]
    most = ceil_div(rows.length, state.group)
    entries = torch.cat([F.pad(x[:, 0], (0, 0, 0, most - x.shape[2])) for x in parts])
    cache.layers[state.layer].compressed_states[state.name.partition(":")[2]] = entries.float()


def _export_slot(cache: Any, rows: Rows, state: Recurrent) -> None:
    slots, pool = rows.memory.tensors[state.layer, state.name], _pool(rows, state.layer, state.name)
    value = torch.stack([slots[row.spans[pool].pages[0]] for row in rows.states])
    role, _, which = state.name.partition(":")
    if role == CONV:
        cache.update_conv_state(value, state.layer, int(which))
        cache.layers[state.layer].cumulative_length_linear.fill_(rows.length)
    elif role == SCAN:
        cache.update_recurrent_state(value, state.layer, int(which))
    elif role == LINEAR:
        cache.set_linear_cache(state.layer, value)
    else:
        cache.layers[state.layer].compression_tails[which] = value


def _pool(rows: Rows, layer: int, name: str) -> int:
    return rows.layout.locations[layer, name].pool
