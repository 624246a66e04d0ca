"""Describe a block of a router and its experts, by finding a rule that gives the same numbers."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_infinity.hf.describe.parts import (
    NoDescriptionError,
    Parts,
    in_sequence,
    mlp_parts,
    parts_of,
    require,
)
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
    inputs: int  # of an expert
    router: Router | None = None  # only a guess, unless the block `is_described`
    is_described: bool = False
    shared: tuple[ops.Mlp, bool] | None = None  # as `Parts.mlp` gives it
    latent: tuple[list[ops.Op], list[ops.Op]] | None = None  # to the experts' width, and back
    returns_tuple: bool = False

    @property
    def block(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def is_in_layer(self) -> bool:
        """Its router and experts are parts of a whole layer, as Gemma's are."""
        return self.block.rpartition(".")[2].isdecimal()

    def routed_by_caller(self, ranks: int) -> tuple[ops.Op, ...]:
        return ops.Route(self.op.layer), self.op, *[ops.AllReduce()] * (ranks > 1)

    def as_ops(self, ranks: int, rank: int) -> tuple[ops.Op, ...]:
        """A shared expert that the ranks do not divide is the first one's."""
        assert self.router
        total = [ops.AllReduce()] * (ranks > 1)
        if self.latent and self.shared:
            (down, up), route = self.latent, ops.Route(self.op.layer, self.router)
            routed = route, *down, self.op, *total, *up
            return ops.Fork(), *routed, ops.Swap(), *in_sequence(*self.shared), ops.Join()
        shared = self.shared[0] if self.shared and (self.shared[1] or not rank) else None
        routing = ops.Route(self.op.layer, replace(self.router, shared=shared is not None))
        return routing, replace(self.op, shared=shared), *total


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
                (_describe_in_layer if moe.is_in_layer else _describe)(parts, moe, moe.router_name)
    for at, moe in enumerate(moes):
        for later in moes[at + 1 :]:
            if later.router and later.hidden == moe.inputs and _stack(later) == _stack(moe):
                moe.op = replace(moe.op, next_layer=later.op.layer, next_router=later.router)
                break


def _stack(moe: MoE) -> str:
    """An encoder's hidden states say nothing about a decoder's routing."""
    return next((part for part in moe.path.split(".") if part in ("encoder", "decoder")), "")


def _trial_input(parts: Parts, moe: MoE, router: str) -> Tensor:
    x = (noise(_TOKENS, moe.hidden) * torch.logspace(-0.5, 0.5, _TOKENS)[:, None]).to(parts.device)
    return x / max(1, float(F.linear(x, parts.weights[router]).abs().max()) / 12)  # or scores tie


def _describe(parts: Parts, moe: MoE, name: str) -> None:
    block, experts = map(parts.model.get_submodule, (moe.block, moe.path))
    x = routed = _trial_input(parts, moe, name)
    table = getattr(parts.model.get_submodule(name.rpartition(".")[0]), "tid2eid", None)
    tokens = None if table is None else torch.arange(_TOKENS, device=parts.device) % len(table)
    with forward_as(experts, recording := _Recording()):
        output = block(x[None], **({} if tokens is None else {"input_ids": tokens[None]}))
    moe.router = router = _find_router(parts, block, name, x, tokens, *recording.routing)
    if moe.inputs != moe.hidden:
        down, up = (block.get_submodule(f"fc{at}_latent_proj") for at in (1, 2))
        routed, moe.latent = up(down(x)), (parts.linear(down), parts.linear(up))
    shared, beside = None, torch.zeros_like(x)
    for module in (part for part in block.children() if part is not experts and mlp_parts(part)):
        gated, shared = _with_gate(parts, block, router), parts.mlp(module, moe.hidden)
        router, beside = router if moe.latent else gated, module(x)
        beside *= route(gated, parts.weights, x, tokens=tokens)[1][:, -1:]
    require(shared or not moe.latent, "a shared expert beside latent ones")
    whole, factors = (
        first_output(output).view(x.shape),
        (1, getattr(block, "routed_scaling_factor", 1)),
    )
    factor = next(each for each in factors if alike(each * routed + beside, whole, 1e-5))
    require(parts.weights[moe.op.parts].is_described, "a known activation")
    moe.router, moe.shared = replace(router, scale=factor * router.scale), shared
    moe.is_described, moe.returns_tuple = True, isinstance(output, tuple)


def _describe_in_layer(parts: Parts, moe: MoE, name: str) -> None:
    """Gemma's router has a norm before it, and a scale for each expert."""
    module: Any = parts.model.get_submodule(f"{moe.block}.router")
    require(parts_of(module) == {"proj", "scale", "per_expert_scale"}, "Gemma's router")
    x, gain = _trial_input(parts, moe, name), module.scale * moe.hidden**-0.5
    _, weights, routes = module(x)
    router = Router(
        name,
        moe.op.count,
        top_k=routes.shape[1],
        expert_scales=parts.name(module, "per_expert_scale", module.per_expert_scale),
        norm=ops.Norm(parts.name(module, "scale", gain), module.eps),
    )
    ours = _spread(moe.op.count, *route(router, parts.weights, x, residual=x))
    require(alike(ours, _spread(moe.op.count, routes, weights), 1e-5), "its rule of routing")
    require(parts.weights[moe.op.parts].is_described, "a known activation")
    moe.router, moe.is_described = router, True


def _spread(experts: int, routes: Tensor, weights: Tensor) -> Tensor:
    """[T, E]"""
    return torch.zeros(len(routes), experts).scatter_add_(1, routes.cpu(), weights.cpu())


def _with_gate(parts: Parts, block: nn.Module, router: Router) -> Router:
    """The router that also gives a shared expert's weight."""
    gates = [x for x in block.children() if isinstance(x, nn.Linear) and x.out_features == 1]
    if not gates:
        return replace(router, shared=True)
    require(router.bias is None, "a router without a bias beside a gate")
    weight = torch.cat([parts.weights[router.weight], *(gate.weight.clone() for gate in gates)])
    return replace(router, weight=parts.name(block, "router_and_gate", weight), shared=True)


def _find_router(
    parts: Parts,
    block: nn.Module,
    name: str,
    x: Tensor,
    tokens: Tensor | None,
    routes: Tensor,
    weights: Tensor,
) -> Router:
    weight, owner = parts.weights[name], parts.model.get_submodule(name.rpartition(".")[0])
    bias = getattr(owner, "bias", None)
    spread = functools.partial(_spread, len(weight))
    corrections = {
        f"{parts.paths[block]}.{own}": vector.detach().flatten()
        for own, vector in (*block.named_parameters(), *block.named_buffers())
        if vector.numel() == len(weight) == max(vector.shape, default=0)
        if vector.is_floating_point() and vector is not bias
    }
    parts.weights |= corrections
    bias_id = None if bias is None else parts.name(owner, "bias", bias)
    logits, expected = F.linear(x, weight, bias).cpu(), spread(routes, weights)
    plain, given = Router(name, len(weight), routes.shape[1], bias_id), None
    if tokens is not None:  # DeepSeek-V4's first layers route by a hash of the token
        table = owner.get_buffer("tid2eid").long()
        plain, given = (
            replace(plain, table=parts.name(owner, "tid2eid", table)),
            table[tokens].cpu(),
        )
    for rule in _rules(block, plain, [*corrections]):
        correction = corrections[rule.correction].cpu() if rule.correction else None
        found = spread(*choose(rule, logits, correction, given))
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
