"""KV memory for transformers' `generate`: in the configured type, and grown without copying."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from moe_infinity.kernels.paged import Decoding, Pages
from moe_infinity.memory.arena import Arena


class NarrowLayer(DynamicLayer):
    """`keys` and `values` are the filled start of larger buffers, whose rest takes no memory."""

    keys: Any
    values: Any

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype = dtype
        self._buffers: list[Pages] = []  # each row of the batch is one page

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not point into the original's buffers."""
        held = {name: x.clone() for name, x in vars(self).items() if torch.is_tensor(x)}
        return vars(self) | held | {"_buffers": []}

    def extend(self, tokens: int) -> list[Pages]:
        """Make room for so many more tokens, which the caller writes."""
        length = self.keys.shape[2] + tokens
        first = self._buffers[0].tensor if self._buffers else None
        # Beam search replaces `keys` with a reordered copy.
        if first is None or first.data_ptr() != self.keys.data_ptr() or length > first.shape[2]:
            self._buffers = [self._grown(x, 2 * length + 256) for x in (self.keys, self.values)]
        self.keys, self.values = (pages.tensor.narrow(2, 0, length) for pages in self._buffers)
        return self._buffers

    def _grown(self, held: Tensor, capacity: int) -> Pages:
        rows, heads, length, width = held.shape
        size = rows * heads * capacity * width * self._dtype.itemsize
        buffer = Arena(size, huge_pages=False).bytes.view(self._dtype)
        buffer = buffer.view(rows, heads, capacity, width)
        buffer[:, :, :length] = held
        return Pages(buffer)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.device, self.is_initialized = key_states.device, True
            self.keys, self.values = key_states[:, :, :0], value_states[:, :, :0]
        tokens = key_states.shape[2]
        self.extend(tokens)
        self.keys[:, :, -tokens:], self.values[:, :, -tokens:] = key_states, value_states
        return self.keys.to(key_states.dtype), self.values.to(value_states.dtype)


class NarrowCache(DynamicCache):
    def decode_into(
        self, index: int, hidden_states: Tensor, mask: Tensor | None
    ) -> tuple[Pages, Pages, Tensor, Decoding] | None:
        """For `FusedLayer`."""
        rows, tokens, _ = hidden_states.shape
        layer = self.layers[index]
        if tokens > 1 or mask is not None or not isinstance(layer, NarrowLayer):
            return None
        if not layer.is_initialized or len(layer.keys) != rows:
            return None
        keys, values = layer.extend(1)
        length = layer.keys.shape[2]
        places = torch.arange(rows) * keys.page_size + length - 1
        return keys, values, places, _one_page_each(rows, length)


@functools.lru_cache(maxsize=1)
def _one_page_each(rows: int, length: int) -> Decoding:
    ends = torch.full((rows,), length)
    return Decoding(torch.arange(rows)[:, None], torch.zeros_like(ends), ends)


def narrow(cache: object, dtype: torch.dtype) -> None:
    """Take over the plain, still empty layers of a cache."""
    if type(cache) is DynamicCache and cache.layers and not cache.offloading:
        cache.__class__ = NarrowCache
        cache.layers[:] = [
            NarrowLayer(dtype)
            if type(layer) is DynamicLayer and not layer.is_initialized
            else layer
            for layer in cache.layers
        ]
