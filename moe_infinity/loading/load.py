"""From a checkpoint to a running model."""

import contextlib
import dataclasses
import functools
import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from moe_infinity.cache.directory import Directory, PagedLayer
from moe_infinity.cache.history import History
from moe_infinity.cache.pager import Pager, host_cache
from moe_infinity.cache.routes import RouteRecorder
from moe_infinity.cache.trace import TraceBook
from moe_infinity.checkpoint.headers import headers_of
from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.config import Config
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.errors import ConfigError
from moe_infinity.gpu.device import DeviceError, Gpu, release_memory, wants_gpu
from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.hf.flat import FlatModel, layout_in
from moe_infinity.hf.flat_forward import FlatForward
from moe_infinity.hf.generate import Generator
from moe_infinity.hf.kv_types import float16_where_safe
from moe_infinity.hf.last_layer import WantedRows, feeds_only_logits
from moe_infinity.hf.native_model import recognise_model
from moe_infinity.hf.native_stack import find_chains, stack_up
from moe_infinity.hf.padding import padding_is_harmless, trial_logits
from moe_infinity.hf.runner import FlatRunner, Runner
from moe_infinity.hf.trial import PROMPTS, NotFlatError, flatten
from moe_infinity.kernels import native
from moe_infinity.layers.experts import RowChoice, all_rows
from moe_infinity.loading import blocks
from moe_infinity.loading.attach import Attachment
from moe_infinity.loading.device_trial import on_every_rank, try_device
from moe_infinity.loading.inventory import ExpertLayer
from moe_infinity.loading.model import Flat, LoadedModel, NotFlat, Statistics, computing
from moe_infinity.loading.parameters import load_parameters
from moe_infinity.loading.plan import Plan
from moe_infinity.loading.preflight import obtain
from moe_infinity.loading.resident import load_resident
from moe_infinity.loading.sizing import size_up
from moe_infinity.loading.skeleton import BUILDING, Skeleton, build_skeleton
from moe_infinity.loading.stores import LateStore, prefix_files, store_build, store_paths
from moe_infinity.memory.budget import Budget, DeviceBudget, WorkingMemory
from moe_infinity.memory.host import available_bytes, drop_library_code, resident_bytes
from moe_infinity.memory.units import mib
from moe_infinity.state.layout import StateLayout
from moe_infinity.storage.build import Build, worker_bytes
from moe_infinity.storage.source import CheckpointSource, Source
from moe_infinity.storage.store import Store

log = logging.getLogger(__name__)

_BUILD_SHARE = 16  # of the limit, for the threads of a build that runs beside the model
_LONGEST_CHUNK = 16384  # tokens


def load(
    model: str | os.PathLike[str], config: Config, *, prefer_store: bool = False
) -> LoadedModel:
    """With `prefer_store`, a config that does not mention `offload_path` gets a store in the user's
    cache folder, if that would shrink the weights and the disk has room. GGUF gets none. A
    lossless store is then built while the model answers from the checkpoint."""
    return load_checkpoint(obtain(model, config), config, prefer_store=prefer_store)


def load_checkpoint(
    checkpoint: Checkpoint, config: Config, *, prefer_store: bool = False
) -> LoadedModel:
    attempt = functools.partial(_load, checkpoint, config, prefer_store)
    with contextlib.closing(Ranks(config.tensor_parallel_size, on_gpus=True)) as ranks:
        on_gpu = any(ranks.gather(wants_gpu(config)))
    if not on_gpu:
        return attempt(on_gpu=False)
    try:
        return attempt(on_gpu=True)
    except DeviceError as error:
        reason = str(error)
    release_memory()
    if config.device != "auto":
        raise ConfigError(f"device is {config.device!r}, but {reason}; use 'cpu' or 'auto'")
    log.warning("warning: running on the CPU, because %s", reason)
    return attempt(on_gpu=False, cpu_fallback=reason)


def _load(
    checkpoint: Checkpoint,
    config: Config,
    prefer_store: bool,
    on_gpu: bool,
    cpu_fallback: str | None = None,
) -> LoadedModel:
    with ExitStack() as resources:
        origin = resources.enter_context(contextlib.closing(CheckpointSource(checkpoint)))
        with BUILDING, origin.reading():
            skeleton = build_skeleton(checkpoint, headers_of(checkpoint), config.trust_remote_code)
        ranks, gpu = Ranks(config.tensor_parallel_size, on_gpus=on_gpu), None
        resources.callback(ranks.close)
        if on_gpu:
            with on_every_rank(ranks):
                gpu = Gpu((config.gpu_index or 0) + ranks.index % ranks.on_this_host)
        with computing(config.num_threads or ranks.cores, gpu), origin.reading():
            return _Loader(origin, config, ranks, gpu, cpu_fallback, resources).load(
                skeleton, prefer_store and not checkpoint.is_gguf, in_background=prefer_store
            )


def _warm_tables(plan: Plan, origin: CheckpointSource, spare: int) -> None:
    """With memory to spare beside every expert, embedding rows need not wait for the disk."""
    spans = [table.parts[0] for table in plan.inventory.tables.values()]
    if sum(span.size for span in spans) + plan.pieces * plan.mean_slot_size < spare // 2:
        for span in spans:
            origin.reader.announce(span.path, span.offset, span.size)


class _Loader:
    """Whatever it opens goes on `resources`, which the loaded model then takes over."""

    def __init__(
        self,
        origin: CheckpointSource,
        config: Config,
        ranks: Ranks,
        gpu: Gpu | None,
        cpu_fallback: str | None,
        resources: ExitStack,
    ) -> None:
        self._origin, self._checkpoint = origin, origin.checkpoint
        self._config, self._ranks = config, ranks
        self._gpu, self._cpu_fallback, self._resources = gpu, cpu_fallback, resources
        self._device = gpu.device if gpu else torch.device("cpu")
        self._kernels = gpu.kernels if gpu else native.best_kernels()

    def load(self, skeleton: Skeleton, prefer_store: bool, in_background: bool) -> LoadedModel:
        with self._judging_gpu():
            plan, module = self._build(skeleton, prefer_store)
            origin = self._origin
            build = store_build(self._store_paths(), plan, origin) if plan.stored else None
            late = None
            if build and in_background and (in_place := self._meanwhile(plan, build)):
                plan, late = in_place, self._own(LateStore(build))  # it must outlast the cache
            source = self._own(Store(build)) if build and plan.stored else origin
            resident = load_resident([x.units for x in plan.resident], source, self._device)
            origin.reader.drop_cached_pages()
            pager, host_budget, budget = self._start_caches(plan, source)
            if self._gpu and isinstance(pager, TieredPager):
                try_device(self._gpu, plan, resident, source, pager)
            attachment = Attachment(module, plan, pager, self._kernels, self._ranks, self._device)
            attachment.dense(resident, origin)
        if self._gpu:
            with self._judging_gpu():
                self._ranks.connect_gpus()
        history = History(self._open_traces(plan), pager.directory, pager.levels, plan.shapes.top_k)

        drop_library_code()  # the trial brings back what this model runs
        flattened = self._try_flat(module, plan)
        flat_model = flattened if isinstance(flattened, FlatModel) else None
        layout = self._layout(module, plan, flat_model) if flat_model else StateLayout([])
        routers = {}
        if native_kernels := isinstance(self._kernels, native.NativeKernels):
            routers = blocks.recognise(module, plan.inventory, flat_model, plan.shapes, self._ranks)
        counted = blocks.count_blocks(module, plan.inventory, flat_model, native_kernels)
        recorder = RouteRecorder(history.traces.blank().shape[-1])
        chains = find_chains(module, flat_model, plan.shapes) if flat_model else []
        if flat_model and [*map(len, chains)] == [len(flat_model.ways)]:
            recognise_model(module, flat_model, chains[0], plan.shapes)
        attachment.experts(recorder, routers, self._last_rows(module, plan, flat_model))
        stack_up(chains, pager)

        footprints, runner = plan.footprints, Runner(pager, recorder, self._ranks)
        flat: Flat | NotFlat
        if isinstance(flattened, FlatModel):
            if flattened.ways != footprints.ways:
                on_gpu, ways = self._gpu is not None, flattened.ways
                footprints = size_up(skeleton.model, plan.inventory, plan.shapes, on_gpu, ways)
            footprint = footprints.flat
            if pager.cache.capacity < len(pager.directory):  # each chunk reads the experts again
                footprint = dataclasses.replace(footprint, lone_prefill_tokens=_LONGEST_CHUNK)
            is_busy = (lambda: runner.is_busy) if in_background else None
            files = prefix_files(origin, self._config, plan, layout, self._kernels.name, is_busy)
            flat = Flat(FlatRunner(flattened, runner), layout, footprint, self._gpu, files)
            forward = FlatForward(
                module, flat.runner, layout, plan.shapes, flat.footprint, budget, self._gpu
            )
        else:
            flat, forward = flattened, None

        budget.remeasure()
        budget.available = self._ranks.least(budget.available)  # or they would decide differently
        usual = footprints.flat if flat_model else footprints.stock
        with self._judging_gpu():
            budget.require(usual.least_bytes(plan.context), "this model")
        history.warm()
        _warm_tables(plan, origin, spare=host_budget.limit - host_budget.fixed)
        generator = Generator(
            module=module,
            device=self._device,
            shapes=plan.shapes,
            flat=forward,
            runner=runner,
            footprint=footprints.stock,
            budget=budget,
            history=history,
            ranks=self._ranks,
        )
        name = self._kernels.name
        statistics = Statistics(
            pager,
            budget,
            host_budget,
            history,
            self._ranks,
            runner.seconds,
            name,
            counted,
            build,
            self._cpu_fallback,
        )
        log.info(
            "Loaded %s on %s, with %d threads and the %s:\n%s\nIts blocks run so:\n%s",
            self._checkpoint.name,
            self._device,
            torch.get_num_threads(),
            name,
            plan.describe(host_budget.fixed),
            blocks.describe(counted),
        )
        origin.check()
        if late:
            late.start(pager.switch_to, lambda: runner.is_busy)
        resources = self._resources.pop_all()
        return LoadedModel(
            self._checkpoint,
            origin,
            self._config,
            plan,
            generator,
            flat,
            pager,
            statistics,
            self._gpu,
            resources,
        )

    def _judging_gpu(self) -> contextlib.AbstractContextManager[None]:
        return on_every_rank(self._ranks) if self._gpu else contextlib.nullcontext()

    def _last_rows(self, module: Any, plan: Plan, flat: FlatModel | None) -> RowChoice:
        """Like the other trials, this one is made on the CPU alone."""
        if flat is None or self._gpu or not (layers := plan.inventory.expert_layers):
            return all_rows
        attach = functools.partial(layers[-1].attach, module)
        skips = feeds_only_logits(attach, flat, plan.shapes)
        return WantedRows(module, flat) if skips else all_rows

    def _layout(self, module: Any, plan: Plan, flat: FlatModel) -> StateLayout:
        """A `dtype` that the user has set holds for every layer."""
        if plan.kv_type is torch.float16 and not self._config.dtype:
            return float16_where_safe(module, flat, plan.shapes.hidden, self._gpu)
        return layout_in(plan.kv_type, flat.survey.states)

    def _own(self, closable: Any) -> Any:
        return self._resources.enter_context(contextlib.closing(closable))

    def _build(self, skeleton: Skeleton, prefer_store: bool) -> tuple[Plan, Any]:
        with BUILDING:
            default_store = self._store_paths()[0] if prefer_store else None
            plan = Plan.of(skeleton, self._config, self._ranks, default_store, self._gpu)
            plan.check()
            if (
                plan.limit > (free := resident_bytes() + available_bytes())
                and self._config.memory_limit
            ):
                log.warning(
                    "warning: memory_limit is %s, but this machine has only %s to give",
                    mib(plan.limit),
                    mib(free),
                )
            return plan, load_parameters(skeleton, plan.inventory)

    def _store_paths(self) -> list[Path]:
        return store_paths(self._checkpoint, self._config, self._ranks)

    def _meanwhile(self, plan: Plan, build: Build) -> Plan | None:
        """A plan that reads the checkpoint while the store is built, if the bits are the same."""
        if self._config.quantize or self._gpu or self._ranks.size > 1 or build.is_done():
            return None
        each = worker_bytes(build.units)
        workers = max(1, min(build.workers, plan.limit // _BUILD_SHARE // each))
        in_place = dataclasses.replace(plan, stored=False, pending=plan.pending + workers * each)
        if in_place.least_limit > plan.limit:
            return None
        build.check_room()
        build.workers = workers
        return in_place

    def _open_traces(self, plan: Plan) -> TraceBook:
        layers, config = plan.inventory.expert_layers, self._config
        traces = TraceBook(
            len(layers),
            max((moe.experts for moe in layers), default=0),
            config.trace_capacity,
            config.trace_path,
            saves=self._ranks.index == 0,
            readers=self._origin.readers,
        )
        self._resources.callback(traces.save)
        return traces

    def _start_caches(self, plan: Plan, source: Source) -> tuple[Pager, Budget, WorkingMemory]:
        """The pager, the host's budget, and the one for KV and activations."""
        layers = [
            PagedLayer(x.units, True, x.first)
            if isinstance(x, ExpertLayer)
            else PagedLayer(x.units, False)
            for x in plan.paged
        ]
        directory, prefetch = Directory(layers, source), self._config.prefetch
        cache = self._own(host_cache(directory, source, plan.limit))
        budget = Budget(plan.limit, cache, plan.pending)
        if self._gpu is None:
            return Pager(directory, cache, prefetch), budget, budget
        for_cache, for_work = plan.device_shares(cache.slot_size)
        pager = self._own(TieredPager(directory, cache, prefetch, self._gpu, for_cache))
        return pager, budget, DeviceBudget(for_work)

    def _try_flat(self, module: Any, plan: Plan) -> FlatModel | NotFlat:
        try:
            return flatten(module, plan.shapes, self._gpu)
        except NotFlatError as reason:
            if self._gpu:  # the trial would have taken the device's own errors for the model's
                with self._judging_gpu():
                    trial_logits(module, PROMPTS[1])
            return NotFlat(str(reason), padding_is_harmless(module))
