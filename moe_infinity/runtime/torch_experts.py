"""A layer's experts in torch, as they arrive. With a GPU, some run on the CPU at the same time.

The host waits for the device when it reads the routes, and never for an expert's result.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.kernels.experts import ExpertParts
from moe_infinity.kernels.matrix import WeightBuffer, ceil_div
from moe_infinity.kernels.native import best_kernels
from moe_infinity.kernels.reference import Kernels
from moe_infinity.kernels.router import route
from moe_infinity.model.ops import Experts
from moe_infinity.runtime.program import Runtime

_MOST_PREDICTING = 64  # tokens: so many already name nearly every expert that a prompt uses


class Routing(NamedTuple):
    routes: Tensor  # [T, K]
    on_host: Tensor  # the same
    weights: Tensor  # with one more column for a shared expert


def run_experts(
    op: Experts, runtime: Runtime, x: Tensor, routing: Routing, *for_router: Tensor
) -> Tensor:
    """The routed experts' sum. `for_router` is what else the next router takes."""
    routes, on_host, weights = routing
    assert runtime.paged
    pager, parts, top_k = runtime.paged.pager, runtime.weights[op.parts], routes.shape[1]
    keys, first = pager.directory.keys[op.layer], pager.directory.offsets[op.layer]
    visits = defaultdict(list)  # key -> its places in [T * K]
    for at, expert in enumerate(on_host.flatten().tolist()):
        if first + expert in keys:
            visits[first + expert].append(at)
    outputs, weights = x.new_zeros(routes.numel(), x.shape[1]), weights[:, :top_k].to(x.dtype)

    def compute(
        batch: Mapping[int, WeightBuffer],
        kernels: Kernels = runtime.kernels,
        parts: ExpertParts = parts,
        inputs: Tensor = x,
    ) -> None:
        index = torch.tensor([at for key in batch for at in visits[key]])
        near, counts = index.to(inputs.device, non_blocking=True), [len(visits[k]) for k in batch]
        experts = (on_host if inputs.is_cpu else routes).flatten()[near]
        rows = inputs[near // top_k]
        if parts.weighs_input:
            rows *= weights.to(inputs.device).reshape(-1, 1)[near]
        y = kernels.apply(parts, rows, experts, list(batch.values()), counts)
        outputs[near.to(x.device, non_blocking=True)] = y.to(x.device, non_blocking=True)

    tiers = pager if isinstance(pager, TieredPager) else None
    for_host = tiers.for_host({key: len(each) for key, each in visits.items()}) if tiers else []
    with pager.fetch(rest := visits.keys() - for_host) as arriving:
        if tiers and for_host:
            # Copies need the host's slots too, so none is waited for while these are held.
            with tiers.host.fetch(for_host) as here:
                _prefetch(op, runtime, x, *for_router)
                host_x = x.cpu()  # before the launch, or it would wait for that
                if any(map(tiers.cache.has, rest)):
                    compute(next(arriving))
                for batch in here:
                    compute(batch, best_kernels(), parts.on_host, host_x)
                tiers.promote(for_host)
        else:
            _prefetch(op, runtime, x, *for_router)
        for batch in arriving:
            compute(batch)
    outputs = outputs.view(*routes.shape, -1)
    return outputs.sum(1) if parts.weighs_input else torch.bmm(weights[:, None], outputs)[:, 0]


def _prefetch(op: Experts, runtime: Runtime, *inputs: Tensor) -> None:
    """The residual stream changes slowly, so the next router can be asked already."""
    assert runtime.paged
    if (pager := runtime.paged.pager).cache.wants_prefetch:
        some = [each[:: ceil_div(len(each), _MOST_PREDICTING)] for each in inputs]
        router = op.next_router
        can_route = router and (len(inputs) > 2 or not router.table)
        routes = route(router, runtime.weights, *some)[0].cpu() if router and can_route else None
        pager.prefetch(op.next_layer, routes)
