"""A layer's experts in torch, as they arrive. With a GPU, some run on the CPU at the same time.

The host waits for the device when it reads the routes, and never for an expert's result.
"""

from collections import defaultdict
from collections.abc import Mapping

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


def run_experts(
    op: Experts, runtime: Runtime, x: Tensor, routes: Tensor, on_host: Tensor
) -> Tensor:
    """[T, K, H], from [T, H] and the [T, K] `routes`, which are `on_host` too."""
    assert runtime.paged
    pager, parts, top_k = runtime.paged.pager, runtime.weights[op.parts], routes.shape[1]
    keys, first = pager.directory.keys[op.layer], pager.directory.offsets[op.layer]
    visits = defaultdict(list)  # key -> its places in [T * K]
    for at, expert in enumerate(on_host.flatten().tolist()):
        if first + expert in keys:
            visits[first + expert].append(at)
    outputs = x.new_zeros(routes.numel(), x.shape[1])

    def compute(
        batch: Mapping[int, WeightBuffer],
        kernels: Kernels = runtime.kernels,
        parts: ExpertParts = parts,
        inputs: Tensor = x,
    ) -> None:
        index = torch.tensor([at for key in batch for at in visits[key]])
        near, counts = index.to(inputs.device, non_blocking=True), [len(visits[k]) for k in batch]
        experts = (on_host if inputs.is_cpu else routes).flatten()[near]
        y = kernels.apply(parts, inputs[near // top_k], experts, list(batch.values()), counts)
        outputs[near.to(x.device, non_blocking=True)] = y.to(x.device, non_blocking=True)

    tiers = pager if isinstance(pager, TieredPager) else None
    for_host = tiers.for_host({key: len(each) for key, each in visits.items()}) if tiers else []
    with pager.fetch(rest := visits.keys() - for_host) as arriving:
        if tiers and for_host:
            # Copies need the host's slots too, so none is waited for while these are held.
            with tiers.host.fetch(for_host) as here:
                _prefetch(op, runtime, x)
                host_x = x.cpu()  # before the launch, or it would wait for that
                if any(map(tiers.cache.has, rest)):
                    compute(next(arriving))
                for batch in here:
                    compute(batch, best_kernels(), parts.on_host, host_x)
                tiers.promote(for_host)
        else:
            _prefetch(op, runtime, x)
        for batch in arriving:
            compute(batch)
    return outputs.view(*routes.shape, -1)


def _prefetch(op: Experts, runtime: Runtime, x: Tensor) -> None:
    """The residual stream changes slowly, so the next router can be asked already."""
    assert runtime.paged
    if (pager := runtime.paged.pager).cache.wants_prefetch:
        some = x[:: ceil_div(len(x), _MOST_PREDICTING)]
        routes = route(op.next_router, runtime.weights, some)[0].cpu() if op.next_router else None
        pager.prefetch(op.next_layer, routes)
