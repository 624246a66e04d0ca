"""A model that is ready to run, with everything that it owns."""

import contextlib
import dataclasses
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, Self

import torch
from transformers import PreTrainedModel

from moe_infinity.cache.pager import PagedLayer, Pager
from moe_infinity.cache.trace import TraceBook
from moe_infinity.checkpoint.locate import Checkpoint, locate
from moe_infinity.checkpoint.tensors import read_headers
from moe_infinity.config import Config, default_stores
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.errors import StoppedError
from moe_infinity.gpu.device import Gpu, wants_gpu
from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.kernels import native
from moe_infinity.kernels.reference import Kernels
from moe_infinity.loading.attach import attach
from moe_infinity.loading.inventory import ExpertLayer
from moe_infinity.loading.parameters import load_parameters
from moe_infinity.loading.plan import Plan
from moe_infinity.loading.skeleton import build_skeleton
from moe_infinity.memory.budget import Budget, DeviceBudget, WorkingMemory
from moe_infinity.storage.source import CheckpointSource, Source
from moe_infinity.storage.store import Store, store_path

log = logging.getLogger(__name__)

_BUILDING = threading.Lock()  # transformers changes torch's default type while it builds a model
_MEMORY_BOUND_TOKENS = 8  # up to so many tokens in a step, reading weights outlasts multiplying


class LoadedModel:
    """One step runs at a time: hold `lock`."""

    def __init__(
        self, checkpoint: Checkpoint, config: Config, *, prefer_store: bool = False
    ) -> None:
        """With `prefer_store`, a config that does not mention `offload_path` gets a store in the
        user's cache folder, if that would shrink the weights and the disk has room."""
        self.checkpoint, self.config = checkpoint, config
        self.lock = threading.RLock()
        on_gpu = wants_gpu(config)
        self.ranks = ranks = Ranks(config.tensor_parallel_size, on_gpus=on_gpu)
        self.threads = config.num_threads or ranks.cores
        self.gpu = (
            Gpu((config.gpu_index or 0) + ranks.index % ranks.on_this_host) if on_gpu else None
        )
        self.device = self.gpu.device if self.gpu else torch.device("cpu")
        self.kernels: Kernels = self.gpu.kernels if self.gpu else native.best_kernels()
        self._seconds = {"memory": 0.0, "compute": 0.0}
        with ExitStack() as resources:
            resources.callback(ranks.close)
            with _BUILDING:
                tensors = read_headers(checkpoint.files)
                skeleton = build_skeleton(
                    checkpoint.name, checkpoint.folder, tensors, config.trust_remote_code
                )
                default_store = self._store_path() if prefer_store else None
                self.plan = plan = Plan.of(skeleton, config, ranks, default_store, self.gpu)
                plan.check()
                self.module: PreTrainedModel = load_parameters(
                    skeleton, plan.inventory, checkpoint.folder
                )
            self.footprint = plan.footprint
            origin = resources.enter_context(contextlib.closing(CheckpointSource(checkpoint.files)))
            source = self._open_store(origin, resources) if plan.stored else origin
            self.pager = self._start_pager(source, resources)
            attach(self.module, plan, origin, source, self.pager, self.kernels, ranks, self.device)
            origin.reader.drop_cached_pages()
            self.host_budget = Budget(plan.limit, self.pager.levels[-1], plan.pending)
            self.budget: WorkingMemory = self.host_budget
            if isinstance(self.pager, TieredPager):
                self.pager.start(native.best_kernels())
                self.budget = DeviceBudget(plan.device_shares(self.pager.cache.slot_size)[1])
            # Ranks decide alike only if they see the same room.
            self.budget.available = ranks.least(self.budget.available)
            self.budget.require(self.footprint.least_bytes(plan.context), "this model")
            self.pager.warm()
            self._finalizer = weakref.finalize(self, resources.pop_all().close)
        log.info(
            "Loaded %s on %s, with %d threads and the %s:\n%s",
            checkpoint.name,
            self.device,
            self.threads,
            self.kernels.name,
            plan.describe(self.host_budget.fixed),
        )

    @classmethod
    def load(cls, model: str | os.PathLike[str], config: Config) -> Self:
        return cls(locate(model, config.revision, with_code=config.trust_remote_code), config)

    def _store_path(self) -> Path:
        folder = self.config.offload_path or default_stores()
        share = f"-rank{self.ranks.index}of{self.ranks.size}" if self.ranks.size > 1 else ""
        return store_path(folder, self.checkpoint, (self.config.quantize or "lossless") + share)

    def _open_store(self, origin: CheckpointSource, resources: ExitStack) -> Source:
        store = Store(
            self._store_path(), self.checkpoint.identity(), self.plan.inventory.units, origin
        )
        return resources.enter_context(contextlib.closing(store))

    def _start_pager(self, source: Source, resources: ExitStack) -> Pager:
        config, expert_layers = self.config, self.plan.inventory.expert_layers
        experts = max((moe.experts for moe in expert_layers), default=0)
        traces = TraceBook(
            len(expert_layers),
            experts,
            config.trace_capacity,
            config.trace_path,
            saves=self.ranks.index == 0,
        )
        groups = [
            PagedLayer(x.units, True, x.first)
            if isinstance(x, ExpertLayer)
            else PagedLayer(x.units, False)
            for x in self.plan.paged
        ]
        arguments = groups, source, self.plan.limit, traces, config.prefetch, self.footprint.top_k
        if self.gpu:
            pager: Pager = TieredPager(
                self.gpu, lambda slot: self.plan.device_shares(slot)[0], *arguments
            )
        else:
            pager = Pager(*arguments)
        resources.callback(traces.save)
        resources.callback(pager.close)
        return pager

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Hold the model, for one step or many, on this thread."""
        with self.lock, torch.no_grad(), self.gpu.current() if self.gpu else nullcontext():
            if not self._finalizer.alive:
                raise StoppedError("the model is closed")
            before = torch.get_num_threads()
            if before != self.threads:
                torch.set_num_threads(self.threads)
            try:
                yield
            finally:
                if before != self.threads:
                    torch.set_num_threads(before)

    @contextlib.contextmanager
    def step(self, tokens: int, sequences: int) -> Iterator[None]:
        """Around one forward pass."""
        self.pager.begin_step(tokens, sequences)
        start = time.perf_counter() - self.pager.counts().stall_seconds
        try:
            with self.ranks.in_step():
                yield
        except BaseException:
            self.pager.take_routes(1)  # half a step's routing belongs to no trace
            raise
        kind = "memory" if tokens <= _MEMORY_BOUND_TOKENS else "compute"
        self._seconds[kind] += time.perf_counter() - self.pager.counts().stall_seconds - start

    def stats(self) -> dict[str, Any]:
        cache, budget = self.pager.levels[-1], self.host_budget
        counts = dataclasses.replace(self.pager.counts())
        seconds = self._seconds | {"disk": counts.stall_seconds}
        return dataclasses.asdict(counts) | {
            "hit_rate": counts.hits / max(1, counts.hits + counts.misses),
            "bottleneck": max(seconds, key=seconds.__getitem__) if any(seconds.values()) else None,
            "kernels": self.kernels.name,
            "collective_seconds": self.ranks.seconds,
            "device": self.pager.device_stats() if isinstance(self.pager, TieredPager) else None,
            "traces": len(self.pager.traces),
            "budget": {
                "limit": budget.limit,
                "fixed": budget.fixed,
                "kv_and_activations": self.budget.reserved,
                "slots": min(cache.capacity, cache.most_slots),
                "slot_size": cache.slot_size,
                "experts": len(self.pager.layouts),
            },
        }

    def close(self) -> None:
        """Wait for the running step, save the traces, and free threads, files and weights."""
        with self.lock:
            self._finalizer()
            for module in self.module.modules():
                module.__dict__.pop("forward", None)
                module._parameters.clear()
