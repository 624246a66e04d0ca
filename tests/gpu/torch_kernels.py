"""The GPU's kernels in plain torch on the host: their oracle, and the stand-in's arithmetic."""

import ctypes
import dataclasses
import itertools
import math

import torch
import torch.nn.functional as F

from moe_infinity.kernels import router
from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.device.interface import LINE, DeviceKernels
from moe_infinity.kernels.native import is_narrowing
from moe_infinity.kernels.paged import PAGE_SIZE
from moe_infinity.model.ops import Rule
from moe_infinity.runtime.attention import Scoring
from moe_infinity.runtime.torch_scan import convolve_token, scan_token
from moe_infinity.runtime.torch_step import TorchStep


def bytes_at(address, size):
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


def _fields(page, kv):
    """A page's keys and values, each [heads, page size, D]."""
    return [
        bytes_at((page + field) * LINE, kv.heads * PAGE_SIZE * size * kv.dtype.itemsize)
        .view(kv.dtype)
        .view(kv.heads, PAGE_SIZE, size)
        for field, size in ((kv.key_field, kv.key_size), (kv.value_field, kv.value_size))
    ]


def _in_turn(states, field, shape, take):
    def state_at(slot):
        return bytes_at((slot + field) * LINE, 4 * math.prod(shape)).view(torch.float32).view(shape)

    (bounds, slots, begins, snapshots, _), outputs = (x.tolist() for x in states), []
    for (first, end), slot, begin in zip(itertools.pairwise(bounds), slots, begins, strict=True):
        state = state_at(slot) if begin else state_at(slot).zero_()
        for t in range(first, end):
            outputs.append(take(state, t))
            if snapshots[t]:
                state_at(snapshots[t]).copy_(state)
    return torch.stack(outputs)


class TorchKernels(DeviceKernels):
    name = "the GPU's kernels in torch"

    def matrix(self, view, address):
        placed = view.placed
        stored = decode(placed.matrix, placed.parts(bytes_at(address, placed.end)))
        own = stored if view.rows is None else stored[view.rows.start : view.rows.stop]
        return own.T if view.flip else own

    def _multiply(self, x, y, table, base, jobs, tokens):
        each, x = len(y) // len(table.units), x.repeat_interleave(len(y) // len(x), 0)
        equal = [(unit, 0, unit * each, each) for unit in range(len(table.units))]
        for unit, offset, first, count in equal if jobs is None else jobs.tolist():
            assert jobs is None or count <= tokens
            if count:
                views, own = table.units[unit], slice(first, first + count)
                w = torch.cat([self.matrix(view, base.data_ptr() + offset) for view in views])
                y[own] = F.linear(x[own].float(), w.to(x.dtype).float())

    def rotate(self, x, norm, rope, cos, sin):
        x = x if norm is None else F.rms_norm(x, x.shape[-1:], *norm)
        return TorchStep(None, {}).rotate(rope, x, (cos, sin))

    def store(self, keys, values, kv, seen):
        for token, (table, end) in enumerate(
            zip(seen.tables.tolist(), seen.ends.tolist(), strict=True)
        ):
            page, at = divmod(end - 1, PAGE_SIZE)
            for field, x in zip(
                _fields(int(seen.pages[table + page]), kv), (keys, values), strict=True
            ):
                field[:, at] = x[:, token]

    def attend(self, queries, kv, seen, scale, sinks=None, softcap=None, chosen=None):
        how, outputs = Scoring(scale, sinks, softcap), []
        queries = queries.to(kv.dtype).float() if is_narrowing() else queries
        for first, last in itertools.pairwise(seen.bounds.tolist()):
            starts, ends = seen.starts[first:last, None], seen.ends[first:last, None]
            begin, end = int(starts.min()), int(ends.max())
            pages = seen.pages[seen.tables[first] :][: -(-end // PAGE_SIZE)].tolist()
            both = zip(*(_fields(page, kv) for page in pages), strict=True)
            keys, values = (torch.cat(x, dim=1)[:, None, begin:end].float() for x in both)
            if kv.is_latent:
                keys, values = torch.cat([keys, values], dim=3), keys
            at = torch.arange(begin, end)
            allowed = ((starts <= at) & (at < ends)).expand(kv.heads, -1, -1)
            if chosen is not None:
                allowed = allowed & chosen[..., first:last, begin:end]
            own = queries[first:last].transpose(0, 1).chunk(kv.heads)
            shares = [None] * kv.heads if sinks is None else sinks.chunk(kv.heads)
            heads = (
                dataclasses.replace(how, sinks=share).attend(q[None], k[None], v[None], mask)[0]
                for q, k, v, mask, share in zip(own, keys, values, allowed, shares, strict=True)
            )
            outputs.append(torch.cat([*heads]).transpose(0, 1))
        return torch.cat(outputs)

    def convolve(self, x, weights, bias, field, states):
        return _in_turn(
            states,
            field,
            weights.T.shape,
            lambda state, t: convolve_token(state, x[t], weights, bias),
        )

    def scan(self, op, x, decays, gains, field, states):
        shape = op.heads, *(op.key_width, op.value_width)[:: -1 if op.rule is Rule.MAMBA_2 else 1]
        return _in_turn(
            states, field, shape, lambda state, t: scan_token(op, state, x[t], decays[t], gains[t])
        )

    def choose(self, rule, logits, correction):
        return router.choose(dataclasses.replace(rule, shared=False), logits, correction)

    def mix(self, results, weights, done, rest):
        results = results.where(done.view(*results.shape[:2], 1) > 0, 0)
        total = (
            results if weights is None else results * weights[:, : results.shape[1], None]
        ).sum(1)
        return total if rest is None else total + rest

    def move(self, source, target):
        target.copy_(source)
