"""Give each part of a model its program, and say what runs how."""

import dataclasses
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from moe_infinity.hf.describe.model import describe_model
from moe_infinity.hf.describe.moe import MoE, describe_blocks
from moe_infinity.hf.describe.parts import Parts, is_norm
from moe_infinity.hf.fallback.flat import FlatModel
from moe_infinity.hf.fallback.programs import ProgramForBlock, ProgramForExperts, run_in_place_of
from moe_infinity.loading.inventory import ExpertLayer
from moe_infinity.loading.plan import Plan
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.executors import compile_spec
from moe_infinity.runtime.program import Program, Runtime

log = logging.getLogger(__name__)

Blocks = dict[str, dict[str, int]]  # by class: how many of its modules run on each backend


@dataclass(frozen=True)
class Programs:
    whole: Program | None  # for a flat batch; without one, transformers' forward pass leads
    blocks: Blocks


def install_programs(
    model: Any,
    plan: Plan,
    flat: FlatModel | None,
    runtime: Runtime,
    device: torch.device,
    on_host: Mapping[str, nn.Module],
) -> Programs:
    """Until now the experts give zeros. With a GPU, `on_host` has copies of their modules."""
    parts, ranks, whole = Parts(model, runtime, device), runtime.ranks, None
    sites = {at: x for at, x in enumerate(plan.paged) if isinstance(x, ExpertLayer)}
    moes = [_moe(model, at, site, runtime, on_host.get(site.path)) for at, site in sites.items()]
    describe_blocks(parts, moes, plan.shapes.top_k)
    executors: dict[nn.Module, str] = {}  # of every module that a program computes
    for description in describe_model(parts, flat, moes, plan.shapes) if flat else ():
        log.debug("Described as:\n%s", description.spec)
        program = compile_spec(description.spec, runtime)
        executors |= {x: program.executor for each in description.modules for x in each.modules()}
        if description.is_whole:
            whole = program
        elif flat:
            run_in_place_of(description.modules, program, flat)
    for site, moe in zip(sites.values(), moes, strict=True):
        block, experts = map(model.get_submodule, (moe.block, moe.path))
        program = compile_spec(ModelSpec(moe.inputs, moe.routed_by_caller(ranks.size)), runtime)
        site.attach(model, ProgramForExperts(program))
        executors[experts] = program.executor
        if moe.is_described and not moe.is_in_layer and block not in executors:
            program = compile_spec(
                ModelSpec(moe.hidden, moe.as_ops(ranks.size, ranks.index)), runtime
            )
            block.forward = ProgramForBlock(block, program, moe.returns_tuple)
            executors[block] = program.executor
    return Programs(whole, _count(model, flat, moes, executors))


def _moe(
    model: Any, at: int, site: ExpertLayer, runtime: Runtime, on_host: nn.Module | None
) -> MoE:
    parts, down = site.family.parts(model.get_submodule(site.path)), site.units[0].shapes[-1]
    runtime.weights[site.path] = dataclasses.replace(
        parts, on_host=None if on_host is None else site.family.parts(on_host)
    )
    hidden = model.get_parameter(site.router).shape[1] if site.router else down.outputs
    experts = ops.Experts(at, site.path, site.experts, down.inputs)
    return MoE(site.path, site.router, experts, hidden, down.outputs)


def _count(
    model: Any, flat: FlatModel | None, moes: list[MoE], executors: Mapping[nn.Module, str]
) -> Blocks:
    backends = {path: str(backend) for path, backend in flat.backends.items()} if flat else {}
    backends |= {path: "stock" for moe in moes for path in (moe.block, moe.path)}
    text_model = model if model.config.is_encoder_decoder else model.get_decoder()
    norms = {*filter(is_norm, text_model.modules())}  # and not a tower's or a projector's
    backends |= {path: "stock" for path, module in model.named_modules() if module in norms}
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for path, backend in backends.items():
        module = model.get_submodule(path)
        counts[type(module).__name__][executors.get(module, backend)] += 1
    return {name: dict(each) for name, each in counts.items()}


def describe(blocks: Blocks) -> str:
    lines = (
        f"  {name}: " + ", ".join(f"{count} {how}" for how, count in backends.items())
        for name, backends in blocks.items()
    )
    return "\n".join(lines)
