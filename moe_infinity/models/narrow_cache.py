"""KV memory for transformers' `generate`: kept in the configured type, and grown without copying."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from moe_infinity.offload.memory import Arena


class NarrowLayer(DynamicLayer):
    """`keys` and `values` are the filled start of larger buffers, whose rest takes no memory."""

    keys: Any
    values: Any

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._buffers: list[Tensor] = []

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add [B, heads, T, D], and return all that is held, as it is held."""
        if not self.is_initialized:
            self.device, self.is_initialized = keys.device, True
            self.keys, self.values = keys[:, :, :0], values[:, :, :0]
        old = self.keys.shape[2]
        new = old + keys.shape[2]
        if not self._has_room(new):
            self._buffers = [self._grown(held, 2 * new + 256) for held in (self.keys, self.values)]
        self.keys, self.values = (buffer.narrow(2, 0, new) for buffer in self._buffers)
        self.keys.narrow(2, old, new - old).copy_(keys)
        self.values.narrow(2, old, new - old).copy_(values)
        return self.keys, self.values

    def _has_room(self, length: int) -> bool:
        # Beam search replaces `keys` with a reordered copy.
        return any(
            buffer.data_ptr() == self.keys.data_ptr() and length <= buffer.shape[2]
            for buffer in self._buffers
        )

    def _grown(self, held: Tensor, capacity: int) -> Tensor:
        rows, heads, length, width = held.shape
        size = rows * heads * capacity * width * self._dtype.itemsize
        buffer = Arena(size, huge_pages=False).bytes.view(self._dtype)
        buffer = buffer.view(rows, heads, capacity, width)
        buffer[:, :, :length] = held
        return buffer

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.append(key_states, value_states)
        return keys.to(key_states.dtype), values.to(value_states.dtype)


def narrow(cache: object, dtype: torch.dtype) -> None:
    """Take over the plain, still empty layers of a cache."""
    if type(cache) is DynamicCache and not cache.offloading:
        cache.layers[:] = [
            NarrowLayer(dtype) if type(layer) is DynamicLayer and not layer.is_initialized else layer
            for layer in cache.layers
        ]
