"""The first half of loading: plan the memory, open the weights' source, and start the caches."""

import contextlib
import dataclasses
import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moe_infinity.cache.directory import Directory, PagedLayer
from moe_infinity.cache.history import History
from moe_infinity.cache.pager import Pager, host_cache
from moe_infinity.cache.trace import TraceBook
from moe_infinity.config import Config
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.gpu.device import Gpu
from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.hf.load.skeleton import BUILDING, Skeleton
from moe_infinity.kernels import native
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.loading.device_trial import on_every_rank, try_device, try_recording
from moe_infinity.loading.inventory import ExpertLayer
from moe_infinity.loading.parameters import load_parameters
from moe_infinity.loading.plan import Plan
from moe_infinity.loading.resident import load_resident
from moe_infinity.loading.stores import LateStore, store_build, store_paths
from moe_infinity.memory.budget import Budget, DeviceBudget, WorkingMemory
from moe_infinity.memory.host import available_bytes, resident_bytes
from moe_infinity.memory.units import MIB, mib
from moe_infinity.storage.build import Build, worker_bytes
from moe_infinity.storage.source import CheckpointSource
from moe_infinity.storage.store import Store

log = logging.getLogger(__name__)

_BUILD_SHARE = 16  # of the limit, for the threads of a build that runs beside the model
_LOADING_BYTES = 256 * MIB  # of the cache's share, which stay empty until loading is over


@dataclass(frozen=True)
class Context:
    """Of one attempt to load. What it opens goes on `resources`, which the model takes over."""

    origin: CheckpointSource
    config: Config
    ranks: Ranks
    gpu: Gpu | None
    resources: ExitStack

    @property
    def device(self) -> torch.device:
        return self.gpu.device if self.gpu else torch.device("cpu")

    def own(self, closable: Any) -> Any:
        return self.resources.enter_context(contextlib.closing(closable))

    def judging_gpu(self) -> contextlib.AbstractContextManager[None]:
        return on_every_rank(self.ranks) if self.gpu else contextlib.nullcontext()

    def store_paths(self) -> list[Path]:
        return store_paths(self.origin.checkpoint, self.config, self.ranks)


@dataclass(frozen=True)
class Weights:
    plan: Plan
    module: Any  # with its small parameters
    resident: list[WeightBuffer]  # of the plan's resident layers
    pager: Pager
    history: History
    host_budget: Budget
    budget: WorkingMemory  # for KV and activations
    build: Build | None  # of the store
    late_store: LateStore | None  # if that is to be built beside the model


def open_weights(
    context: Context, skeleton: Skeleton, prefer_store: bool, in_background: bool
) -> Weights:
    origin, late = context.origin, None
    with BUILDING:
        plan = _plan(context, skeleton, prefer_store)
    build = store_build(context.store_paths(), plan, origin) if plan.stored else None
    if build and in_background and (in_place := _meanwhile(context, plan, build)):
        plan, late = in_place, context.own(LateStore(build))  # it must outlast the cache
    source = context.own(Store(build)) if build and plan.stored else origin
    directory, traces = directory_of(plan), _open_traces(context, plan)
    cache = context.own(host_cache(directory, source, plan.limit, context.config.prefetch))
    history = History(traces, directory, [cache], plan.shapes.top_k, context.config.prefetch)
    if context.gpu is None:
        cache.resize(slots := cache.slots_in(plan.limit - plan.fixed - _LOADING_BYTES))
        history.fill(slots)
    with BUILDING:
        module = load_parameters(skeleton, plan.inventory)
    resident = load_resident([x.units for x in plan.resident], source, context.device)
    if context.device.type == "cpu" and native.available():
        resident = [native.interleave(weights) for weights in resident]
    origin.reader.drop_cached_pages()
    budget = Budget(plan.limit, cache, plan.pending)
    if context.gpu:
        room, is_narrow = plan.device_room, plan.allows_narrowing(context.config)
        with native.narrowing(is_narrow), native.own_threads(True):
            tiers = TieredPager(directory, cache, context.config.prefetch, context.gpu, room)
            try_device(context.gpu, plan, resident, source, context.own(tiers))
        if not context.config.enforce_eager:
            try_recording(context.gpu)
        on_device = DeviceBudget(room, tiers.cache, plan.least_device_work)
        history.levels = tiers.levels
        return Weights(plan, module, resident, tiers, history, budget, on_device, build, late)
    return Weights(
        plan, module, resident, Pager(directory, cache), history, budget, budget, build, late
    )


def _plan(context: Context, skeleton: Skeleton, prefer_store: bool) -> Plan:
    default_store = context.store_paths()[0] if prefer_store else None
    plan = Plan.of(skeleton, context.config, context.ranks, default_store, context.gpu)
    plan.check()
    if plan.limit > (free := resident_bytes() + available_bytes()) and context.config.memory_limit:
        message = "warning: memory_limit is %s, but this machine has only %s to give"
        log.warning(message, mib(plan.limit), mib(free))
    return plan


def _meanwhile(context: Context, plan: Plan, build: Build) -> Plan | None:
    """A plan that reads the checkpoint while the store is built, if the bits are the same."""
    if context.config.quantize or context.gpu or context.ranks.size > 1 or build.is_done():
        return None
    each = worker_bytes(build.units)
    workers = max(1, min(build.workers, plan.limit // _BUILD_SHARE // each))
    in_place = dataclasses.replace(plan, stored=False, pending=plan.pending + workers * each)
    if in_place.least_limit > plan.limit:
        return None
    build.check_room()
    build.workers = workers
    return in_place


def directory_of(plan: Plan) -> Directory:
    return Directory(
        [
            PagedLayer(x.units, True, x.first)
            if isinstance(x, ExpertLayer)
            else PagedLayer(x.units, False)
            for x in plan.paged
        ]
    )


def _open_traces(context: Context, plan: Plan) -> TraceBook:
    layers, config = plan.inventory.expert_layers, context.config
    traces = TraceBook(
        len(layers),
        max((moe.experts for moe in layers), default=0),
        config.trace_capacity,
        config.trace_path,
        saves=context.ranks.index == 0,
        readers=context.origin.readers,
    )
    context.resources.callback(traces.save)
    return traces
