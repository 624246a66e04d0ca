"""Compressed entries and indexers in torch. csrc/ops/compress.c describes a tail."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels.matrix import ceil_div
from moe_infinity.model import ops
from moe_infinity.runtime.torch_step import TorchStep
from moe_infinity.state.batch import Batch, Segment
from moe_infinity.state.kinds import ENTRIES, TAILS

_QUERIES_AT_ONCE = 32


def run_compress(op: ops.Compress, x: Tensor, step: TorchStep) -> None:
    batch, is_gated = step.batch, op.pooling is ops.Pooling.GATED
    keys, gates = (
        x[:, op.column :].split(op.width << op.overlaps, dim=1)[:2]
        if is_gated
        else (x[:, op.column : op.column + op.width], x[:, :0])
    )
    if norm := op.key_norm:
        weight, bias = step.weights[norm.weight], step.weights[norm.bias]
        keys = F.layer_norm(keys, weight.shape, weight, bias, norm.eps)
    if op.pooling is ops.Pooling.NONE:
        keys = step.rotate(op.rope, step.norm(op.entry_norm, keys)[:, None])[:, 0]
    angles = step.angles(op.rope) if op.rope and op.pooling is ops.Pooling.MEAN else ()
    rows = torch.cat([keys, gates, *(each[:, 0].repeat(1, 2) for each in angles)], dim=1)
    for segment, (first, end) in zip(batch.segments, itertools.pairwise(batch.bounds), strict=True):
        own = rows[first:end]
        entries = own if op.pooling is ops.Pooling.NONE else _pooled(op, own, segment, step)
        at = segment.begin // op.group
        batch.write(segment, op.layer, ENTRIES[op.for_indexer], at, entries[None, None])


def _pooled(op: ops.Compress, new: Tensor, segment: Segment, step: TorchStep) -> Tensor:
    """An entry for each group that the segment has tokens of. It updates the tail."""
    name, size, first = TAILS[op.for_indexer], op.group << op.overlaps, segment.begin // op.group
    start, tail = (first - op.overlaps) * op.group, step.batch.slot(segment, op.layer, name)
    before = (
        tail[: segment.begin - start] if segment.begin else tail.new_zeros(-start, new.shape[1])
    )
    rows = torch.cat([before, new])

    def window(length: int, group: int) -> Tensor:
        own = rows[(group - first) * op.group : length - start][:size]
        return F.pad(own, (0, 0, 0, size - len(own)))

    step.batch.save(segment, op.layer, name, lambda length: window(length, length // op.group))
    numbers = range(first, ceil_div(segment.end, op.group))
    groups = torch.stack([*map(functools.partial(window, segment.end), numbers)])
    if op.pooling is ops.Pooling.MEAN:
        entries, stored = groups[..., : op.width].mean(dim=1), groups[:, :1, op.width :]
        cos, _, sin, _ = stored.tensor_split(4, dim=2)
    else:
        positions = op.group * torch.tensor(numbers, device=new.device)
        entries = _by_gates(op, groups, step.weights[op.position_bias or ""], positions)
        cos, sin = step.angles(op.rope, positions) if op.rope else (entries, entries)
    return step.rotate(op.rope, step.norm(op.entry_norm, entries)[:, None], (cos, sin))[:, 0]


def _by_gates(op: ops.Compress, groups: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    keys, gates = groups.chunk(2, dim=2)
    gates = gates + bias.repeat(1 + op.overlaps, 1)
    if op.overlaps:
        gates[positions == 0, : op.group] = -torch.inf
        keys, gates = (
            torch.cat([each[:, : op.group, : op.width], each[:, op.group :, op.width :]], dim=1)
            for each in (keys, gates)
        )
    return (keys * gates.softmax(dim=1)).sum(dim=1)


def whole_entries(batch: Batch, segment: Segment, layer: int, name: str) -> tuple[Tensor, Tensor]:
    """[n, D], and which of them are whole at each of the segment's tokens: [tokens, n]."""
    group, device = batch.paging(layer, name).group, batch.memory.device
    entries = batch.read(segment, layer, name, 0, segment.end // group)[0, 0]
    counts = torch.arange(segment.begin + 1, segment.end + 1, device=device)[:, None] // group
    return entries, torch.arange(len(entries), device=device) < counts


def run_indexer(op: ops.Indexer, x: Tensor, step: TorchStep) -> list[Tensor]:
    """For each segment, what each of its tokens may see."""
    queries = step.norm(op.norm, x[:, op.column :][:, : op.heads * op.width])
    queries, batch, chosen = (
        step.rotate(op.rope, queries.unflatten(1, (op.heads, -1))),
        step.batch,
        [],
    )
    weights = x[:, op.weights_column :][:, : op.heads] if op.weights_column >= 0 else None
    weights = (x.new_ones(len(x), op.heads) if weights is None else weights)[:, None]
    for segment, (first, end) in zip(batch.segments, itertools.pairwise(batch.bounds), strict=True):
        entries, seen = whole_entries(batch, segment, op.layer, ENTRIES[True])
        if op.block:
            parts = (each.split(_QUERIES_AT_ONCE) for each in (queries[first:end], seen))
            chosen.append(
                torch.cat([_best_blocks(op, q, entries, s) for q, s in zip(*parts, strict=True)], 1)
            )
            continue
        best = seen
        if len(entries) > op.budget:
            blocks = (each[first:end].split(_QUERIES_AT_ONCE) for each in (weights, queries))
            scores = torch.cat([w @ (q @ entries.T).relu() for w, q in zip(*blocks, strict=True)])
            order = (
                scores[:, 0].masked_fill_(~seen, -torch.inf).argsort(descending=True, stable=True)
            )
            best = torch.zeros_like(seen).scatter_(1, order[:, : op.budget], True) & seen
        chosen.append(best if op.spread == 1 else _spread(best | ~seen, op.spread, segment))
    return chosen


def _best_blocks(op: ops.Indexer, queries: Tensor, entries: Tensor, seen: Tensor) -> Tensor:
    """[heads, tokens, positions]"""
    scores = (queries.transpose(0, 1) @ entries.T).masked_fill_(~seen, -torch.inf)
    tops = F.max_pool1d(scores, op.block, ceil_mode=True)
    numbers = torch.arange(tops.shape[2], device=tops.device)
    ages = (seen.sum(dim=1, keepdim=True) - 1) // op.block - numbers
    tops.masked_fill_((ages >= 0) & (ages < op.last_blocks), torch.inf)
    order = tops.argsort(descending=True, stable=True)[..., : op.budget]
    best = torch.zeros_like(tops, dtype=torch.bool).scatter_(2, order, True)
    return best.repeat_interleave(op.block, dim=2)[..., : len(entries)] & seen


def _spread(groups: Tensor, size: int, segment: Segment) -> Tensor:
    positions = groups.repeat_interleave(size, dim=1)
    positions = F.pad(positions, (0, segment.end - positions.shape[1]), value=True)
    return positions.tril_(segment.begin)
