"""Describe a block of a router and its experts, by finding a rule that gives the same numbers."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_infinity.hf.native_blocks import NativeMoE
from moe_infinity.hf.rounding import alike
from moe_infinity.hf.survey import first_output
from moe_infinity.hf.trial import failure_is_an_answer, forward_as, noise
from moe_infinity.kernels.experts import Activation, ExpertSpec, Function, SharedExpert
from moe_infinity.kernels.native import NativeKernels
from moe_infinity.kernels.router import Router
from moe_infinity.layers.linear import resident_weights

_TOKENS = 64  # enough for groups of experts to change some token's choice
_SCORINGS = Function.SOFTMAX, Function.SIGMOID, Function.SQRT_SOFTPLUS
_SHARED_PARTS = [
    ("gate_proj", "up_proj", "down_proj"),
    ("up_proj", "down_proj"),
    ("input_linear", "output_linear"),
]


@dataclass
class _Recording:
    """Stands in for the experts, and gives their input back."""

    routing: tuple[Tensor, ...] = ()

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.routing = top_k_index, top_k_weights
        return hidden_states.clone()


def recognise_block(
    block: Any, experts: Any, owner: Any, weight: Tensor, spec: ExpertSpec, fuse_shared: bool
) -> Router | None:
    """Returns the router, if it could be described. The block then runs natively too, unless it
    does more than add a shared expert. `owner` is the module that has the router's `weight`."""
    router, recording = None, _Recording()
    with failure_is_an_answer(), forward_as(experts, recording):
        x = noise(_TOKENS, weight.shape[1]) * torch.logspace(-0.5, 0.5, _TOKENS)[:, None]
        x /= max(1, float(F.linear(x, weight).abs().max()) / 12)  # saturated scores would tie
        output = block(x[None])
        if router := _find_router(block, owner, weight, x, *recording.routing):
            rest = first_output(output).view(x.shape) - x
            for gated, shared in _shared_experts(block, experts, router, spec, fuse_shared):
                if _adds(gated, shared, spec, x, rest):
                    in_tuple = isinstance(output, tuple)
                    block.forward = NativeMoE(block, gated, experts, shared, in_tuple)
                    break
    return router


def _find_router(
    block: Any, owner: Any, weight: Tensor, x: Tensor, routes: Tensor, shares: Tensor
) -> Router | None:
    def spread(routes: Tensor, shares: Tensor) -> Tensor:
        return x.new_zeros(len(x), len(weight)).scatter_(1, routes, shares)

    plain = Router(weight, len(weight), routes.shape[1], getattr(owner, "bias", None))
    logits, expected = F.linear(x, weight, plain.bias), spread(routes, shares)
    for candidate in _rules(block, plain):
        found = spread(*candidate.choose(logits))
        scale = float(f"{float(expected.double().sum() / found.double().sum()):.6g}")
        if alike(found * scale, expected, 1e-5) and torch.equal(found != 0, expected != 0):
            return replace(candidate, scale=scale)
    return None


def _rules(block: Any, plain: Router) -> Iterator[Router]:
    """The more particular first, as the trial may not tell a rule from a simpler one."""

    def number(*names: str) -> int:
        found = (getattr(part, name, None) for part in block.modules() for name in names)
        return next((value for value in found if type(value) is int), 1)

    vectors = [
        x.detach().flatten()
        for x in (*block.parameters(), *block.buffers())
        if x.numel() == plain.experts == max(x.shape, default=0) and x.is_floating_point()
        if x is not plain.bias
    ]
    groups, kept = number("n_group", "num_group", "num_expert_group"), number("topk_group")
    groupings = [(groups, kept, 2), (groups, kept, 1)] if kept < groups < plain.experts else []
    for correction, (groups, kept, best), scoring, normalise in itertools.product(
        [*vectors, None], [*groupings, (1, 1, 1)], _SCORINGS, (True, False)
    ):
        grouping: dict[str, Any] = {"groups": groups, "top_groups": kept, "group_best": best}
        yield replace(
            plain, scoring=scoring, correction=correction, normalise=normalise, **grouping
        )


def _shared_experts(
    block: Any, experts: Any, router: Router, spec: ExpertSpec, fuse: bool
) -> Iterator[tuple[Router, SharedExpert | nn.Module | None]]:
    """What the block may add to its routed experts, each with the router that gives its share."""
    yield router, None
    parts = [part for part in block.children() if part is not experts]
    gates = [x.weight.clone() for x in parts if isinstance(x, nn.Linear) and x.out_features == 1]
    if gates and router.bias is not None:
        return
    router = replace(router, shared=True)
    router = replace(router, weight=torch.cat([router.weight, *gates])) if gates else router
    for part, names in itertools.product(parts, _SHARED_PARTS):
        if all(hasattr(part, name) for name in names):
            *ups, last = (getattr(part, name) for name in names)
            up, down = resident_weights(ups), resident_weights([last])
            if fuse and up and down and _fits(spec, up.outputs, down.inputs):
                yield router, SharedExpert(up, down)
            yield router, part


def _fits(spec: ExpertSpec, outputs: int, inputs: int) -> bool:
    """The trial could not be sure to reach a clamp through the shared expert's weights."""
    a = spec.activate
    return isinstance(a, Activation) and a.up_limit == torch.inf and outputs == inputs << a.gated


def _adds(
    router: Router,
    shared: SharedExpert | nn.Module | None,
    spec: ExpertSpec,
    x: Tensor,
    rest: Tensor,
) -> bool:
    if shared is None:
        return not rest.any()
    if isinstance(shared, SharedExpert):
        kernels = NativeKernels()
        y = kernels.linear(spec.activate(kernels.linear(x, shared.up)), shared.down)
    else:
        y = shared(x)
    return alike(x + router.route(x)[1][:, -1:] * y, x + rest, 1e-5) and bool(rest.any())
