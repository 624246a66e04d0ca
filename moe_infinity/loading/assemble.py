"""The second half of loading: try the model, give it its programs, and put the parts together."""

import dataclasses
import logging
from typing import Any

import torch

from moe_infinity.cache.routes import RouteRecorder
from moe_infinity.hf.fallback.flat import FlatModel, layout_in
from moe_infinity.hf.fallback.kv_types import float16_where_safe
from moe_infinity.hf.fallback.padding import padding_is_harmless, trial_logits
from moe_infinity.hf.fallback.trial import PROMPTS, NotFlatError, flatten
from moe_infinity.hf.generate.flat_forward import FlatForward
from moe_infinity.hf.generate.generator import Generator
from moe_infinity.hf.load.skeleton import Skeleton
from moe_infinity.hf.runner import FlatRunner, Runner
from moe_infinity.kernels import native
from moe_infinity.loading import blocks
from moe_infinity.loading.attach import attach_weights, copy_expert_modules
from moe_infinity.loading.model import Flat, LoadedModel, NotFlat, Statistics
from moe_infinity.loading.plan import Plan
from moe_infinity.loading.sizing import Footprints, size_up
from moe_infinity.loading.stores import prefix_files
from moe_infinity.loading.weights import Context, Weights
from moe_infinity.memory.footprint import Footprint
from moe_infinity.memory.host import drop_library_code, trim_heap
from moe_infinity.memory.units import mib
from moe_infinity.runtime.device.program import DeviceProgram
from moe_infinity.runtime.native import NativeProgram
from moe_infinity.runtime.program import Paged, Program, Runtime
from moe_infinity.state.layout import StateLayout

log = logging.getLogger(__name__)

_LONGEST_CHUNK = 16384  # tokens


def assemble(
    context: Context,
    skeleton: Skeleton,
    weights: Weights,
    in_background: bool,
    cpu_fallback: str | None,
) -> LoadedModel:
    origin, config, ranks, gpu = context.origin, context.config, context.ranks, context.gpu
    plan, module, pager, budget = weights.plan, weights.module, weights.pager, weights.budget
    history, host_budget = weights.history, weights.host_budget
    recorder = RouteRecorder(pager.directory, history.traces.blank().shape[-1])
    kernels = gpu.kernels if gpu else native.best_kernels()
    runtime = Runtime(
        kernels, Paged(pager, recorder), ranks, gpu=gpu, enforce_eager=config.enforce_eager
    )
    with context.judging_gpu():
        on_host = copy_expert_modules(module, plan) if gpu else {}
        attach_weights(module, plan, weights.resident, origin, runtime, context.device)
    if gpu:
        with context.judging_gpu():
            ranks.connect_gpus()
    drop_library_code()  # the trials bring back what this model runs
    tried = _try_flat(context, module, plan)
    flat_model = tried if isinstance(tried, FlatModel) else None
    layout = _layout(context, module, plan, flat_model) if flat_model else StateLayout([])
    programs = blocks.install_programs(module, plan, flat_model, runtime, context.device, on_host)

    runner, footprints = Runner(pager, recorder, ranks), _footprints(skeleton, plan, flat_model)
    flat: Flat | NotFlat
    if isinstance(tried, FlatModel):
        is_busy = (lambda: runner.is_busy) if in_background else None
        files = prefix_files(origin, config, plan, layout, runtime.kernels.name, is_busy)
        usual = _flat_footprint(footprints.flat, programs.whole, weights)
        flat = Flat(FlatRunner(tried, programs.whole, runner), layout, usual, gpu, files)
        forward = FlatForward(module, flat.runner, layout, plan.shapes, usual, budget, gpu)
    else:
        flat, forward, usual = tried, None, footprints.reference

    trim_heap()
    budget.remeasure()
    budget.available = ranks.least(budget.available)  # or they would decide differently
    with context.judging_gpu():
        budget.require(usual.least_bytes(plan.context), "this model")
    history.fill(len(pager.directory))
    _warm_tables(context, plan, spare=host_budget.limit - host_budget.fixed)
    generator = Generator(
        module,
        context.device,
        plan.shapes,
        forward,
        runner,
        footprints.reference,
        budget,
        history,
        ranks,
    )
    statistics = Statistics(
        pager=pager,
        budget=budget,
        host_budget=host_budget,
        history=history,
        ranks=ranks,
        seconds=runner.seconds,
        kernels=runtime.kernels.name,
        blocks=programs.blocks,
        build=weights.build,
        cpu_fallback=cpu_fallback,
    )
    _announce(context, plan, statistics)
    origin.check()
    if weights.late_store:
        weights.late_store.start(pager.switch_to, lambda: runner.is_busy)
    parts = origin.checkpoint, origin, config, plan, generator, flat, pager, statistics, gpu
    return LoadedModel(*parts, context.resources.pop_all())


def _try_flat(context: Context, module: Any, plan: Plan) -> FlatModel | NotFlat:
    try:
        return flatten(module, plan.shapes, context.gpu)
    except NotFlatError as reason:
        if context.gpu:  # the trial would have taken the device's own errors for the model's
            with context.judging_gpu():
                trial_logits(module, PROMPTS[1])
        return NotFlat(str(reason), padding_is_harmless(module))


def _layout(context: Context, module: Any, plan: Plan, flat: FlatModel) -> StateLayout:
    """A `dtype` that the user has set holds for every layer."""
    if plan.kv_type is torch.float16 and not context.config.dtype:
        return float16_where_safe(module, flat, plan.shapes.hidden)
    return layout_in(plan.kv_type, flat.probe.states)


def _footprints(skeleton: Skeleton, plan: Plan, flat: FlatModel | None) -> Footprints:
    """The plan's assume that each mixer has passed its trial on the fastest backend."""
    if flat is None or flat.backends == plan.footprints.backends:
        return plan.footprints
    return size_up(skeleton.model, plan.inventory, plan.shapes, flat.gpu is not None, flat.backends)


def _flat_footprint(measured: Footprint, program: Program | None, weights: Weights) -> Footprint:
    changes: dict[str, Any] = {}
    if isinstance(program, NativeProgram | DeviceProgram):
        changes["planned"] = program.step_bytes
    if weights.pager.cache.capacity < len(weights.pager.directory):
        changes["lone_prefill_tokens"] = _LONGEST_CHUNK  # each chunk reads the experts again
    return dataclasses.replace(measured, **changes)


def _warm_tables(context: Context, plan: Plan, spare: int) -> None:
    """With memory to spare beside every expert, embedding rows need not wait for the disk."""
    spans = [shard.parts[0] for table in plan.inventory.tables.values() for shard in table]
    if sum(span.size for span in spans) + plan.unit_count * plan.mean_slot_size < spare // 2:
        for span in spans:
            context.origin.reader.announce(span.path, span.offset, span.size)


def _announce(context: Context, plan: Plan, statistics: Statistics) -> None:
    fixed = statistics.host_budget.fixed
    slots, units = plan.slots(fixed), plan.unit_count
    paged = "experts" if len(plan.paged) == len(plan.inventory.expert_layers) else "load units"
    log.info(
        "Loaded %s on %s, with %d threads and the %s: %s holds %s\n%s\nIts blocks run so:\n%s",
        context.origin.checkpoint.name,
        context.device,
        torch.get_num_threads(),
        statistics.kernels,
        mib(plan.limit),
        "every weight" if slots >= units else f"{slots} of {units} {paged}",
        plan.describe(fixed),
        blocks.describe(statistics.blocks),
    )
