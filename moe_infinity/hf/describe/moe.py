"""Describe a block of a router and its experts, by finding a rule that gives the same numbers."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_infinity.hf.describe.parts import NoDescriptionError, Parts, mlp_parts, require
from moe_infinity.hf.fallback.probe import first_output
from moe_infinity.hf.fallback.trial import failure_is_an_answer, forward_as, noise
from moe_infinity.hf.rounding import alike
from moe_infinity.kernels.router import choose, route
from moe_infinity.model import ops
from moe_infinity.model.ops import Function, Router

_TOKENS = 64  # enough for groups of experts to change some token's choice
_SCORINGS = Function.SOFTMAX, Function.SIGMOID, Function.SQRT_SOFTPLUS


@dataclass(eq=False)
class MoE:
    """A layer of experts, and what is known of the block around it."""

    path: str  # of the module that holds the experts
    router_name: str | None  # of its router's [E, H] parameter, if it has a plain one
    op: ops.Experts  # without a shared expert
    hidden: int
    router: Router | None = None  # only a guess, unless the block `is_described`
    is_described: bool = False
    shared: tuple[ops.Mlp, bool] | None = None  # as `Parts.mlp` gives it
    returns_tuple: bool = False

    @property
    def block(self) -> str:
        return self.path.rpartition(".")[0]

    def routed_by_caller(self, ranks: int) -> tuple[ops.Op, ...]:
        return ops.Route(self.op.layer), self.op, *[ops.AllReduce()] * (ranks > 1)

    def as_ops(self, ranks: int, rank: int) -> tuple[ops.Op, ...]:
        """A shared expert that the ranks do not divide is the first one's."""
        assert self.router
        shared = self.shared[0] if self.shared and (self.shared[1] or not rank) else None
        routing = ops.Route(self.op.layer, replace(self.router, shared=shared is not None))
        return routing, replace(self.op, shared=shared), *[ops.AllReduce()] * (ranks > 1)


@dataclass
class _Recording:
    """Stands in for the experts, and gives their input back."""

    routing: tuple[Tensor, ...] = ()

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.routing = top_k_index, top_k_weights
        return hidden_states.clone()


def describe_blocks(parts: Parts, moes: Sequence[MoE], top_k: int) -> None:
    """Where a router cannot be described, prefetching ranks by its logits."""
    for moe in moes:
        if moe.router_name:
            parts.weights[moe.router_name] = parts.model.get_parameter(moe.router_name).contiguous()
            moe.router = Router(moe.router_name, moe.op.count, min(top_k, moe.op.count))
            with failure_is_an_answer():
                _describe(parts, moe, moe.router_name)
    for at, moe in enumerate(moes):
        for later in moes[at + 1 :]:
            if later.router and later.hidden == moe.hidden and _stack(later) == _stack(moe):
                moe.op = replace(moe.op, next_layer=later.op.layer, next_router=later.router)
                break


def _stack(moe: MoE) -> str:
    """An encoder's hidden states say nothing about a decoder's routing."""
    return next((part for part in moe.path.split(".") if part in ("encoder", "decoder")), "")


def _describe(parts: Parts, moe: MoE, name: str) -> None:
    block, experts = map(parts.model.get_submodule, (moe.block, moe.path))
    x = (noise(_TOKENS, moe.hidden) * torch.logspace(-0.5, 0.5, _TOKENS)[:, None]).to(parts.device)
    x /= max(1, float(F.linear(x, parts.weights[name]).abs().max()) / 12)  # saturated scores tie
    with forward_as(experts, recording := _Recording()):
        output = block(x[None])
    moe.router = router = _find_router(parts, block, name, x, *recording.routing)
    rest, shared = first_output(output).view(x.shape) - x, None
    if rest.any():
        (module,) = (part for part in block.children() if part is not experts and mlp_parts(part))
        router, shared = _with_gate(parts, block, router), parts.mlp(module, moe.hidden)
        y = route(router, parts.weights, x)[1][:, -1:] * module(x)
        require(alike(x + y, x + rest, 1e-5), "a shared expert and no more")
    require(parts.weights[moe.op.parts].is_described, "a known activation")
    moe.router, moe.shared, moe.is_described = router, shared, True
    moe.returns_tuple = isinstance(output, tuple)


def _with_gate(parts: Parts, block: nn.Module, router: Router) -> Router:
    """The router that also gives a shared expert's weight."""
    gates = [x for x in block.children() if isinstance(x, nn.Linear) and x.out_features == 1]
    if not gates:
        return replace(router, shared=True)
    require(router.bias is None, "a router without a bias beside a gate")
    weight = torch.cat([parts.weights[router.weight], *(gate.weight.clone() for gate in gates)])
    return replace(router, weight=parts.name(block, "router_and_gate", weight), shared=True)


def _find_router(
    parts: Parts, block: nn.Module, name: str, x: Tensor, routes: Tensor, weights: Tensor
) -> Router:
    weight, owner = parts.weights[name], parts.model.get_submodule(name.rpartition(".")[0])
    bias = getattr(owner, "bias", None)

    def spread(routes: Tensor, weights: Tensor) -> Tensor:
        return torch.zeros(len(x), len(weight)).scatter_(1, routes.cpu(), weights.cpu())

    corrections = {
        f"{parts.paths[block]}.{own}": vector.detach().flatten()
        for own, vector in (*block.named_parameters(), *block.named_buffers())
        if vector.numel() == len(weight) == max(vector.shape, default=0)
        if vector.is_floating_point() and vector is not bias
    }
    parts.weights |= corrections
    bias_id = None if bias is None else parts.name(owner, "bias", bias)
    logits, expected = F.linear(x, weight, bias).cpu(), spread(routes, weights)
    for rule in _rules(block, Router(name, len(weight), routes.shape[1], bias_id), [*corrections]):
        correction = corrections[rule.correction].cpu() if rule.correction else None
        found = spread(*choose(rule, logits, correction))
        scale = float(f"{float(expected.double().sum() / found.double().sum()):.6g}")
        if alike(found * scale, expected, 1e-5) and torch.equal(found != 0, expected != 0):
            return replace(rule, scale=scale)
    raise NoDescriptionError("a known rule of routing")


def _rules(block: nn.Module, plain: Router, corrections: list[str]) -> Iterator[Router]:
    """The more particular first, as the trial may not tell a rule from a simpler one."""

    def number(*names: str) -> int:
        found = (getattr(part, name, None) for part in block.modules() for name in names)
        return next((value for value in found if type(value) is int), 1)

    groups, kept = number("n_group", "num_group", "num_expert_group"), number("topk_group")
    groupings = [(groups, kept, 2), (groups, kept, 1)] if kept < groups < plain.experts else []
    for correction, (groups, kept, best), scoring, normalise in itertools.product(
        [*corrections, None], [*groupings, (1, 1, 1)], _SCORINGS, (True, False)
    ):
        grouping: dict[str, Any] = {"groups": groups, "top_groups": kept, "group_best": best}
        yield replace(
            plain, scoring=scoring, correction=correction, normalise=normalise, **grouping
        )
