"""Latent attention (MLA), whose pages hold one latent vector and one rotary key for each token.

One linear layer makes every head's keys and values from a latent. For a few queries it is absorbed:
the queries go through its transpose, attention runs on the latents themselves, and the result goes
through it. For many, expanding the context is cheaper, and is done a few heads at a time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels import paged
from moe_infinity.kernels.heads import HeadMatrices, can_cut
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.paged import PAGE_SIZE, Pages, Reach
from moe_infinity.layers.attention import Scoring
from moe_infinity.state.batch import Batch
from moe_infinity.state.kinds import KEYS, VALUES

_MANY_QUERIES = 128
_HEADS_AT_ONCE = 4


def _head_rows(weights: WeightBuffer, heads: int, key_width: int) -> list[list[range]]:
    """Each head's keys, and each one's values."""
    each = weights.outputs // heads
    starts = range(0, weights.outputs, each)
    return [
        [range(at + a, at + b) for at in starts] for a, b in ((0, key_width), (key_width, each))
    ]


class LatentAttention:
    def __init__(self, weights: WeightBuffer, heads: int, key_width: int) -> None:
        """`key_width` is without the rotary part."""
        key_rows, value_rows = _head_rows(weights, heads, key_width)
        self._keys, self.values = (
            HeadMatrices(weights, key_rows),
            HeadMatrices(weights, value_rows),
        )
        self.absorb, self._key_width = HeadMatrices(weights, key_rows, flip=True), key_width

    @staticmethod
    def takes(weights: WeightBuffer, heads: int, key_width: int) -> bool:
        return all(can_cut(weights, rows) for rows in _head_rows(weights, heads, key_width))

    def __call__(self, batch: Batch, layer: int, query: Tensor, how: Scoring) -> Tensor:
        """As `attention.attend`."""
        queries, outputs = query[0].transpose(0, 1), []  # [T, heads, D]
        if batch.singles:
            reach = batch.reach(layer, 0, batch.singles)
            outputs.append(self._absorbed(batch, layer, queries[: batch.singles], reach, how))
        for index, segment in enumerate(batch.segments[batch.singles :], batch.singles):
            own = queries[batch.bounds[index] : batch.bounds[index + 1]]
            reach = batch.reach(layer, index, index + 1)
            if len(own) < min(_MANY_QUERIES, segment.begin):
                outputs.append(self._absorbed(batch, layer, own, reach, how))
            else:
                first = batch.span(segment, layer, KEYS).first * PAGE_SIZE
                past = (batch.read(segment, layer, x, first, segment.end) for x in (KEYS, VALUES))
                latents, rotary = (
                    F.pad(x[0, 0], (0, 0, 0, -segment.end % PAGE_SIZE)) for x in past
                )
                outputs.append(self._expanded(latents, rotary, own, reach, how))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None]

    def _absorbed(
        self, batch: Batch, layer: int, queries: Tensor, reach: Reach, how: Scoring
    ) -> Tensor:
        latents, rotary = batch.memory.attention[layer]
        plain, turned = queries.split([self._key_width, rotary.width], dim=-1)
        query = torch.cat([self.absorb(plain), turned], dim=-1).transpose(0, 1)[None]
        mixed = paged.attend(
            query, latents, latents, reach, how.scale, how.sinks, how.softcap, shared_keys=rotary
        )
        return self.values(mixed[0])

    def _expanded(
        self, latents: Tensor, rotary: Tensor, queries: Tensor, reach: Reach, how: Scoring
    ) -> Tensor:
        def as_pages(x: Tensor) -> Pages:
            return Pages(x.unflatten(0, (-1, PAGE_SIZE)).transpose(1, 2))

        in_order = torch.arange(len(latents) // PAGE_SIZE)[None]
        reach, outputs = Reach(in_order, reach.bounds, reach.starts, reach.ends), list[Tensor]()
        for first in range(0, queries.shape[1], _HEADS_AT_ONCE):
            heads = slice(first, first + _HEADS_AT_ONCE)
            query = queries[:, heads].transpose(0, 1)[None]
            x = latents[:, None].expand(-1, query.shape[1], -1)
            keys, values = as_pages(self._keys(x, first)), as_pages(self.values(x, first))
            sinks, shared = (
                None if how.sinks is None else how.sinks[heads],
                as_pages(rotary[:, None]),
            )
            outputs += paged.attend(
                query, keys, values, reach, how.scale, sinks, how.softcap, shared
            )
        return torch.cat(outputs, dim=1)
