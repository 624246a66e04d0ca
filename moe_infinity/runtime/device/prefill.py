"""Experts for many tokens: visits are sorted by expert, and run in waves as the experts arrive."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moe_infinity.kernels.device.interface import tokens_at_once
from moe_infinity.kernels.device.tables import Job
from moe_infinity.kernels.matrix import ceil_div
from moe_infinity.runtime.device.experts import DeviceExperts
from moe_infinity.runtime.device.memory import MOST_VISITS
from moe_infinity.runtime.torch_experts import Routing
from moe_infinity.runtime.torch_step import TorchStep

Places = NDArray[np.intp]  # of visits, in [T * K]


def run_many(layer: DeviceExperts, x: Tensor, routing: Routing, step: TorchStep) -> Tensor:
    tiers, gpu, packing = layer.tiers, layer.gpu, layer.pack(x, routing, step)
    with tiers.waiting():
        tokens = packing.views(packing.words.cpu().numpy())
    visits = _by_expert(tiers.keys_of(layer.op.layer, tokens.routes).ravel(), layer.keys)
    rows = {key: len(places) for key, places in visits.items()}
    at_once = tokens_at_once(ceil_div(sum(rows.values()), max(1, len(rows))))
    present, absent = layer.sort_out(tokens, rows, routing.is_noted, None)

    done, total = np.zeros(tokens.routes.size, np.int64), np.zeros_like(tokens.x)
    results, is_helped = x.new_empty(len(done), x.shape[1]), bool(tiers.for_host)
    on_host = functools.partial(layer.compute_on_host, tokens, total)
    x = gpu.kernels.narrowed(x, at_once)
    with contextlib.closing(tiers.waves(present, absent, on_host)) as waves:
        for wave in waves:
            for jobs, places in _launches(layer, wave, visits, at_once):
                done[places] = 1
                results.index_copy_(0, *_compute(layer, x, routing, jobs, places, at_once))
    on_host()
    return layer.mix(results, routing, gpu.upload(done), gpu.upload(total) if is_helped else None)


def _by_expert(keys: NDArray[np.int64], own: range) -> dict[int, Places]:
    local = np.minimum(keys - own.start, len(own))
    order = local.astype(np.min_scalar_type(len(own))).argsort(kind="stable")  # a radix sort
    ends = np.bincount(local, minlength=len(own)).cumsum().tolist()
    return {key: order[a:b] for key, a, b in zip(own, [0, *ends], ends, strict=False) if a < b}


def _launches(
    layer: DeviceExperts, keys: Sequence[int], visits: Mapping[int, Places], at_once: int
) -> Iterator[tuple[list[Job], Places]]:
    jobs, places, total = list[Job](), list[Places](), 0
    for key in keys:
        unit, distance = key - layer.keys.start, int(layer.tiers.cache.distances[key])
        for first in range(0, len(visits[key]), at_once):
            if total + at_once > MOST_VISITS:
                yield jobs, np.concatenate(places)
                jobs, places, total = [], [], 0
            places.append(visits[key][first : first + at_once])
            jobs.append(Job(unit, distance, total, len(places[-1])))
            total += len(places[-1])
    yield jobs, np.concatenate(places)


def _compute(
    layer: DeviceExperts, x: Tensor, routing: Routing, jobs: list[Job], places: Places, at_once: int
) -> tuple[Tensor, Tensor]:
    """The places on the device, and their results."""
    both, top_k = layer.gpu.upload(np.append(jobs, places)), routing.routes.shape[1]
    table, own = both[: -len(places)].view(len(jobs), -1), both[-len(places) :]
    rows = x.index_select(0, own // top_k)
    if layer.parts.weighs_input:
        rows = rows * routing.weights[:, :top_k].reshape(-1, 1)[own]
    experts = routing.routes.flatten()[own] if layer.parts.differs_by_expert else own
    return own, layer.compute(rows, experts, table, at_once)
