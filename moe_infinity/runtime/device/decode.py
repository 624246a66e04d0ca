"""Experts for a few tokens: a job for each visit, in launches that are the same at every step.

The host writes the jobs. Those of experts that are not on the device get no tokens, and the CPU
computes them while the device runs the others.
"""

import functools
from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moe_infinity.kernels.device.tables import Job
from moe_infinity.runtime.device.experts import DeviceExperts
from moe_infinity.runtime.device.host import Tokens
from moe_infinity.runtime.torch_experts import Routing
from moe_infinity.runtime.torch_step import TorchStep

FEW_TOKENS = 16
_COPIES_AHEAD = 3  # more would hold up the next layer's demands
_UNIT, _OFFSET, _FIRST_TOKEN, _TOKENS = range(len(Job._fields))


def run_few(layer: DeviceExperts, x: Tensor, routing: Routing, step: TorchStep) -> Tensor:
    packing, (count, top_k) = layer.pack(x, routing, step), routing.routes.shape
    kernels, mailbox = layer.gpu.kernels, layer.tiers.mailbox
    words = mailbox("tokens", packing.words.shape, torch.int32)
    jobs = mailbox("jobs", (count * top_k, len(Job._fields)), torch.int64)
    rest = mailbox("the CPU's sum", x.shape, torch.float32)
    tokens, table, total = packing.views(words.numpy()), jobs.numpy(), rest.numpy()
    table[:, _FIRST_TOKEN] = range(len(table))

    kernels.move(packing.words, words)
    step.on_host(functools.partial(_write_jobs, layer, tokens, table, total, routing.is_noted))
    own_jobs = torch.empty_like(jobs, device=x.device)
    kernels.move(jobs, own_jobs)
    experts, repeats = routing.routes.flatten(), top_k
    if layer.parts.weighs_input:
        x, repeats = (x[:, None] * routing.weights[:, :top_k, None]).flatten(0, 1), 1
    if layer.parts.differs_by_expert:
        experts = experts.clamp(0, layer.op.count - 1)
    results = layer.compute(x, experts, own_jobs, 1, repeats)
    step.on_host(functools.partial(layer.compute_on_host, tokens, total))
    return layer.mix(results, routing, own_jobs[:, _TOKENS], rest)


def _write_jobs(
    layer: DeviceExperts,
    tokens: Tokens,
    jobs: NDArray[np.int64],
    total: NDArray[np.float32],
    is_noted: bool,
) -> None:
    tiers, cache = layer.tiers, layer.tiers.cache
    with tiers.waiting():
        layer.gpu.synchronize()
    keys = tiers.keys_of(layer.op.layer, tokens.routes).ravel()
    rows = Counter(keys.tolist())
    total.fill(0)
    if absent := layer.sort_out(tokens, rows, is_noted, _COPIES_AHEAD)[1]:
        tiers.bring(absent, functools.partial(layer.compute_on_host, tokens, total))
    cache.need(rows)
    jobs[:, _TOKENS] = is_here = cache.is_cached[keys]
    jobs[:, _UNIT], jobs[:, _OFFSET] = (keys - layer.keys.start) * is_here, cache.distances[keys]
