"""Causal attention over a flat batch, whose keys and values are in pages."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels import paged
from moe_infinity.kernels.device.tables import MatrixTable
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.state.batch import Batch
from moe_infinity.state.kinds import KEYS, VALUES
from moe_infinity.state.paging import Paging

_QUERIES_AT_ONCE = 32  # where scores have to be formed in full

Expand = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # from MLA's latents to keys and values


@dataclass(frozen=True, slots=True)
class Scoring:
    scale: float
    sinks: Tensor | None = None  # [heads]: a logit that takes a share of the softmax, for nothing
    softcap: float | None = None

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None) -> Tensor:
        """One sequence's [1, heads, T, D]. Without `allowed`, [T, n], query i sees keys 0 to i."""
        if self.sinks is None and self.softcap is None and keys.shape[3] == values.shape[3]:
            causal = allowed is None  # skips half the work
            # Each KV head is a batch of its own. With `enable_gqa`, float32 on CUDA may find no
            # fused kernel, and form every score at once.
            grouped = query[0].unflatten(0, (keys.shape[1], -1))
            keys, values = (
                x.transpose(0, 1).expand(-1, grouped.shape[1], -1, -1) for x in (keys, values)
            )
            return F.scaled_dot_product_attention(
                grouped, keys, values, allowed, is_causal=causal, scale=self.scale
            ).flatten(0, 1)[None]
        if allowed is None:
            allowed = query.new_ones(query.shape[2], keys.shape[2], dtype=torch.bool).tril_()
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
        probs = scores.sub_(total).exp_().view(1, keys.shape[1], -1, keys.shape[2])
        return (probs @ values).view(1, heads, tokens, -1)


def allowed_by(paging: Paging, begin: int, end: int, device: torch.device) -> Tensor:
    """[T, n]: what each token sees, from the earliest position that the first one does."""
    tensor = functools.partial(torch.tensor, device=device)
    seen = torch.arange(paging.first_seen(begin), end, device=device)
    firsts = tensor([[paging.first_seen(at)] for at in range(begin, end)])
    return (seen >= firsts).logical_and_(seen <= seen[begin - end :, None])


def attend(
    batch: Batch,
    layer: int,
    query: Tensor,
    how: Scoring,
    expand: Expand | None = None,
    chosen: Sequence[Tensor] | None = None,
) -> Tensor:
    """[1, heads, T, D] -> [1, T, heads, D]. The step's own keys and values are stored already.
    `chosen` has, for each segment, the [tokens, positions] that an indexer allows, or those
    for each KV head."""
    keys, values = batch.memory.attention[layer]
    is_plain = expand is None and chosen is None
    if batch.native and is_plain:
        metadata = batch.metadata(layer)
        return paged.attend(query, keys, values, metadata, how.scale, how.sinks, how.softcap)
    if batch.memory.gpu and expand is None:
        return _attend_on_gpu(batch, layer, query[0].transpose(0, 1), how, chosen)[None]
    outputs = []
    for index in range(len(batch.segments)):
        own = query[:, :, batch.bounds[index] : batch.bounds[index + 1]]
        y = _attend_segment(
            batch, index, layer, own, how, expand, chosen[index] if chosen else None
        )
        outputs.append(y.transpose(1, 2))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def attend_absorbed(
    batch: Batch,
    layer: int,
    query: Tensor,
    how: Scoring,
    expansion: WeightBuffer,
    chosen: Sequence[Tensor] | None = None,
) -> Tensor | None:
    """The same for latent attention on a GPU, with no key or value made: queries go through the
    `expansion` backwards, and results forwards. None if its heads cannot be told apart."""
    assert batch.memory.gpu
    kernels, (_, heads, tokens, size) = batch.memory.gpu.kernels, query.shape
    key_size = size - batch.memory.attention[layer][1].width
    if (tables := kernels.latent_heads(expansion, heads, key_size)) is None:
        return None

    def by_head(x: Tensor, table: MatrixTable) -> Tensor:
        """[heads, T, inputs] -> [T, heads, outputs]"""
        y = kernels.multiply(x.flatten(0, 1), table, expansion.buffer)
        return y.view(heads, tokens, -1).transpose(0, 1)

    plain, rotary = query[0].tensor_split([key_size], dim=2)
    absorbed = torch.cat([by_head(plain, tables[0]), rotary.transpose(0, 1)], dim=2)
    latents = _attend_on_gpu(batch, layer, absorbed, how, chosen, is_latent=True)
    return by_head(latents.transpose(0, 1), tables[1]).contiguous()[None]


def _attend_on_gpu(
    batch: Batch,
    layer: int,
    queries: Tensor,
    how: Scoring,
    chosen: Sequence[Tensor] | None,
    is_latent: bool = False,
) -> Tensor:
    assert batch.memory.gpu
    marks, widest = None, max(segment.end for segment in batch.segments)
    if chosen:
        marks = torch.cat([F.pad(each, (0, widest - each.shape[-1])) for each in chosen], dim=-2)
    pages = batch.memory.kv_pages(layer, is_latent), batch.page_tables(layer)
    return batch.memory.gpu.kernels.attend(
        queries, *pages, how.scale, how.sinks, how.softcap, marks
    )


def _attend_segment(
    batch: Batch,
    index: int,
    layer: int,
    query: Tensor,
    how: Scoring,
    expand: Expand | None,
    chosen: Tensor | None,
) -> Tensor:
    segment, paging = batch.segments[index], batch.paging(layer)
    begin, end, first = segment.begin, segment.end, paging.first_seen(segment.begin)
    keys, values = (batch.read(segment, layer, name, first, end) for name in (KEYS, VALUES))
    plainly_causal = paging.first_seen(end - 1) == first == begin
    allowed = None if plainly_causal else allowed_by(paging, begin, end, query.device)
    if chosen is not None and chosen.ndim == 3:
        each = zip(
            query.chunk(len(chosen), 1),
            keys.chunk(len(chosen), 1),
            values.chunk(len(chosen), 1),
            chosen,
            strict=True,
        )
        return torch.cat([how.attend(*head) for head in each], dim=1)
    if chosen is not None:
        used = chosen.any(dim=0).nonzero()[:, 0]
        keys, values, allowed = keys[:, :, used], values[:, :, used], chosen[:, used]
    if expand is not None:
        keys, values = expand(keys, values)
    return how.attend(query, keys, values, allowed)
