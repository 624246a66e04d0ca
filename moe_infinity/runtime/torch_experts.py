"""A layer's experts in torch on the CPU, as they arrive."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from moe_infinity.kernels.matrix import WeightBuffer, ceil_div
from moe_infinity.kernels.router import route
from moe_infinity.model.ops import Experts
from moe_infinity.runtime.program import Runtime

_MOST_PREDICTING = 64  # tokens: so many already name nearly every expert that a prompt uses


class Routing(NamedTuple):
    routes: Tensor  # [T, K]
    weights: Tensor  # with one more column for a shared expert
    is_noted: bool = True  # the recorder has the routes


def run_experts(
    op: Experts, runtime: Runtime, x: Tensor, routing: Routing, *for_router: Tensor
) -> Tensor:
    """The routed experts' sum. `for_router` is what else the next router takes."""
    assert runtime.paged
    routes, top_k = routing.routes.flatten(), routing.routes.shape[1]
    pager, parts, linear = runtime.paged.pager, runtime.weights[op.parts], runtime.kernels.linear
    keys, first = pager.directory.keys[op.layer], pager.directory.offsets[op.layer]
    visits = defaultdict(list)  # key -> its places in [T * K]
    for at, expert in enumerate(routes.tolist()):
        if first + expert in keys:
            visits[first + expert].append(at)
    outputs, weights = x.new_zeros(len(routes), x.shape[1]), routing.weights[:, :top_k].to(x.dtype)

    def compute(own: Tensor, up: WeightBuffer, down: WeightBuffer) -> None:
        rows = x[own // top_k] * (weights.reshape(-1, 1)[own] if parts.weighs_input else 1)
        outputs[own] = parts.after_up(linear(rows, up), lambda y: linear(y, down), routes[own])

    with pager.fetch(visits) as batches:
        if pager.cache.wants_prefetch:
            some = [each[:: ceil_div(len(x), _MOST_PREDICTING)] for each in (x, *for_router)]
            predicted = predict(op, runtime, *some)
            pager.prefetch(op.next_layer, None if predicted is None else predicted.numpy())
        for batch in batches:
            for key, expert in batch.items():
                compute(torch.tensor(visits[key]), *expert.halves)
    outputs = outputs.view(len(x), top_k, -1)
    return outputs.sum(1) if parts.weighs_input else torch.bmm(weights[:, None], outputs)[:, 0]


def predict(op: Experts, runtime: Runtime, *inputs: Tensor) -> Tensor | None:
    """The residual stream changes slowly, so the next router can be asked already."""
    router, gpu = op.next_router, runtime.gpu
    if router is None or (router.table and len(inputs) < 3):
        return None
    return route(router, runtime.weights, *inputs, plainly=gpu.kernels.choose if gpu else None)[0]
