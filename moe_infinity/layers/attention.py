"""Attention over a flat batch: many sequences' tokens in one row, with no padding.

It enters a stock model through three of transformers' seams: a cache that writes to our pages, an
attention function that reads them, and a mask function that only reports a layer's window.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from moe_infinity.kernels import native, paged
from moe_infinity.state.memory import KVMemory
from moe_infinity.state.pages import PAGE_SIZE

FLAT = "moe_infinity_flat"  # the name of this attention implementation
_QUERIES_AT_ONCE = 32  # where scores have to be formed in full


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's share of a step."""

    tokens: list[int]
    begin: int  # the position of the first
    pages: list[int]

    @property
    def end(self) -> int:
        return self.begin + len(self.tokens)


@dataclass(frozen=True, slots=True)
class Window:
    """Passed where a mask would be: how far back a layer looks. 0 is all the way."""

    size: int


class FlatBatch:
    """One step's segments, those of one token first. Also the `cache` that the model is given.

    With `latent`, the model makes keys and values from what it caches (as MLA does), so `update`
    returns every sequence's whole past. Otherwise attention reads the pages themselves.
    """

    def __init__(self, segments: Sequence[Segment], memory: KVMemory, latent: bool) -> None:
        self._segments, self._memory, self._latent = segments, memory, latent
        tensor = functools.partial(torch.tensor, device=memory.layers[0][0].tensor.device)
        positions = [(s, at) for s in segments for at in range(s.begin, s.end)]
        self.input_ids = tensor([[token for s in segments for token in s.tokens]])
        self.position_ids = tensor([[at for _, at in positions]])
        self._slots = tensor(
            [s.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for s, at in positions]
        )
        self.bounds = list(itertools.accumulate((len(s.tokens) for s in segments), initial=0))
        width = max(len(s.pages) for s in segments)
        self._tables = tensor([s.pages + [0] * (width - len(s.pages)) for s in segments])
        self._native = native.available() and not memory.gpu
        self._singles = singles = sum(len(s.tokens) == 1 for s in segments)
        self._ends = tensor([s.end for s in segments[:singles]])
        self._written: tuple[int, Tensor, Tensor] | None = None

    def _decoding(self, window: int) -> paged.Decoding:
        starts = (self._ends - (window or self._ends)).clamp(min=0)
        return paged.Decoding(self._tables[: self._singles], starts, self._ends)

    def get_query_offset(self, *_: object, **__: object) -> int:
        return 0

    get_seq_length = get_query_offset

    def get_mask_sizes(self, length: int, *_: object) -> tuple[int, int]:
        return length, 0

    def decode_into(
        self, layer: int, _: Tensor, window: Window
    ) -> tuple[paged.Pages, paged.Pages, Tensor, paged.Decoding] | None:
        """For `FusedLayer`."""
        if self._singles < len(self._segments):
            return None
        return *self._memory.layers[layer], self._slots, self._decoding(window.size)

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        """Write the step's [1, heads, T, D] to their pages."""
        for pages, x in zip(self._memory.layers[layer], (keys, values), strict=True):
            if self._native:
                paged.store(pages, x, self._slots)
            else:
                page, position = self._slots // PAGE_SIZE, self._slots % PAGE_SIZE
                pages.tensor[page, :, position] = x[0].transpose(0, 1).to(pages.tensor)
        if self._latent:
            pasts = [self._past(layer, index, keys) for index in range(len(self._segments))]
            keys, values = (torch.cat(parts, dim=2) for parts in zip(*pasts, strict=True))
        self._written = layer, keys, values
        return keys, values

    def _past(self, layer: int, index: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """One sequence's keys and values, [1, heads, length, D]."""
        length = self._segments[index].end
        table = self._tables[index, : -(-length // PAGE_SIZE)]
        keys, values = (
            pages.tensor.transpose(0, 1)[:, table].flatten(1, 2)[None, :, :length].to(like)
            for pages in self._memory.layers[layer]
        )
        return keys, values

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, how: "Scoring") -> Tensor:
        """[1, heads, T, D] -> [1, T, heads, D]"""
        if self._written is None:
            raise NotImplementedError("a layer attends to keys that it did not cache")
        (layer, cached_keys, cached_values), self._written = self._written, None
        if not self._latent and (keys is not cached_keys or values is not cached_values):
            raise NotImplementedError("a layer changes its keys after caching them")
        outputs, done = [], 0
        gpu = self._memory.gpu
        if self._singles and (gpu or self._native) and not self._latent and how.softcap is None:
            attend = gpu.kernels.attend if gpu else paged.attend
            pages, done = self._memory.layers[layer], self._singles
            outputs.append(attend(query, *pages, self._decoding(how.window), how.scale, how.sinks))
        at = 0
        for index in range(done, len(self._segments)):
            if self._latent:
                length = self._segments[index].end
                past = keys[:, :, at : at + length], values[:, :, at : at + length]
                at += length
            else:
                past = self._past(layer, index, query)
            own = query[:, :, self.bounds[index] : self.bounds[index + 1]]
            outputs.append(how.attend(own, *past).transpose(1, 2))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


@dataclass(frozen=True, slots=True)
class Scoring:
    scale: float
    window: int
    sinks: Tensor | None  # [heads]: a logit that takes a share of the softmax and gives nothing
    softcap: float | None

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Causal attention of a sequence's last T tokens: [1, heads, T, D]."""
        tokens = query.shape[2]
        if self.window:
            keys, values = (x[:, :, -(self.window + tokens - 1) :] for x in (keys, values))
        length = keys.shape[2]
        plain = self.sinks is None and self.softcap is None and keys.shape[3] == values.shape[3]
        fused = functools.partial(F.scaled_dot_product_attention, scale=self.scale, enable_gqa=True)
        if plain and tokens == length and not self.window:
            return fused(query, keys, values, is_causal=True)  # skips half the work
        allowed = query.new_ones(tokens, length, dtype=torch.bool).tril_(length - tokens)
        if self.window:
            allowed.triu_(length - tokens - self.window + 1)
        if plain:
            return fused(query, keys, values, allowed)
        blocks = zip(query.split(_QUERIES_AT_ONCE, 2), allowed.split(_QUERIES_AT_ONCE), strict=True)
        return torch.cat([self._in_full(q, keys, values, mask) for q, mask in blocks], dim=2)

    def _in_full(self, query: Tensor, keys: Tensor, values: Tensor, allowed: Tensor) -> Tensor:
        _, heads, tokens, width = query.shape
        scores = query.reshape(1, keys.shape[1], -1, width) @ keys.transpose(2, 3) * self.scale
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores = scores.view(1, heads, tokens, -1).masked_fill_(~allowed, -torch.inf)
        total = scores.logsumexp(dim=-1, keepdim=True)
        if self.sinks is not None:
            total = torch.logaddexp(total, self.sinks.view(1, heads, 1, 1))
        shares = scores.sub_(total).exp_().view(1, keys.shape[1], -1, keys.shape[2])
        return (shares @ values).view(1, heads, tokens, -1)


def _flat_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window,
    *,
    flat_batch: FlatBatch,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    how = Scoring(scale, attention_mask.size, s_aux, softcap)
    return flat_batch.attend(query, key, value, how), None


def _flat_mask(local_size: int | None = None, **_: object) -> Window:
    return Window(local_size or 0)


AttentionInterface.register(FLAT, _flat_attention)
AttentionMaskInterface.register(FLAT, _flat_mask)
