"""A model that is ready to run, with everything that it owns."""

import contextlib
import dataclasses
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from transformers import PreTrainedModel

from moe_infinity.checkpoint.locate import Checkpoint, locate
from moe_infinity.checkpoint.tensors import read_headers
from moe_infinity.config import Config, default_stores
from moe_infinity.errors import ConfigError, StoppedError
from moe_infinity.kernels import native
from moe_infinity.models.assemble import attach_dense, attach_experts, load_small
from moe_infinity.models.dense import DiskTable, Projection, Resident, Streamed, load_resident
from moe_infinity.models.fusion import fuse
from moe_infinity.models.inventory import Bank, Linear
from moe_infinity.models.plan import Plan
from moe_infinity.models.ranks import Ranks
from moe_infinity.models.sharding import Sharded, adapt_bloom
from moe_infinity.models.skeleton import build_skeleton
from moe_infinity.offload.budget import Budget
from moe_infinity.offload.memory import available_cores
from moe_infinity.offload.pager import Group, Pager
from moe_infinity.offload.source import CheckpointSource, Source
from moe_infinity.offload.store import Store, store_path
from moe_infinity.offload.trace import TraceBook

log = logging.getLogger(__name__)

_BUILDING = threading.Lock()  # transformers changes torch's default type while it builds a model
_MEMORY_BOUND_TOKENS = 8  # up to so many tokens in a step, reading weights outlasts multiplying


def _check_device(config: Config) -> None:
    if config.gpu_index is not None:
        why = (
            "this release computes only on the CPU"
            if torch.cuda.is_available()
            else "torch finds no CUDA device"
        )
        raise ConfigError(f"device is {config.device!r}, but {why}; use 'cpu' or 'auto'")


class LoadedModel:
    """One step runs at a time: hold `lock`."""

    def __init__(
        self, checkpoint: Checkpoint, config: Config, *, prefer_store: bool = False
    ) -> None:
        """With `prefer_store`, a config that does not mention `offload_path` gets a store in the
        user's cache folder, if that would shrink the weights and the disk has room."""
        self.checkpoint, self.config = checkpoint, config
        self.lock = threading.RLock()
        _check_device(config)
        self.ranks = ranks = Ranks(config.tensor_parallel_size)
        self.threads = config.num_threads or max(1, available_cores() // ranks.on_this_host)
        self.kernels = native.best_kernels()
        self._seconds = {"memory": 0.0, "compute": 0.0}
        with ExitStack() as resources:
            resources.callback(ranks.close)
            with _BUILDING:
                tensors = read_headers(checkpoint.files)
                skeleton = build_skeleton(
                    checkpoint.name, checkpoint.folder, tensors, config.trust_remote_code
                )
                default_store = self._store_path() if prefer_store else None
                self.plan = plan = Plan.of(skeleton, config, ranks, default_store)
                plan.check()
                self.module: PreTrainedModel = load_small(
                    skeleton, plan.inventory, checkpoint.folder
                )
            self.footprint = plan.footprint
            origin = resources.enter_context(contextlib.closing(CheckpointSource(checkpoint.files)))
            source = self._open_store(origin, resources) if plan.stored else origin
            self.pager = self._start_pager(source, resources)
            self._attach(origin, source)
            origin.reader.drop_cached_pages()
            self.budget = Budget(plan.limit, self.pager.cache, plan.reserved)
            # Ranks decide alike only if they see the same room.
            self.budget.lendable = ranks.least(self.budget.lendable)
            self.budget.require(self.footprint.least_bytes(plan.context), "this model")
            self.pager.warm()
            self._finalizer = weakref.finalize(self, resources.pop_all().close)
        log.info(
            "Loaded %s, for %d threads of the %s:\n%s", checkpoint.name, self.threads,
            self.kernels.name, plan.describe(self.budget.fixed),
        )  # fmt: skip

    @classmethod
    def load(cls, model: str | os.PathLike[str], config: Config) -> Self:
        return cls(locate(model, config.revision, with_code=config.trust_remote_code), config)

    def _store_path(self) -> Path:
        folder = self.config.offload_path or default_stores()
        share = f"-rank{self.ranks.index}of{self.ranks.size}" if self.ranks.size > 1 else ""
        return store_path(folder, self.checkpoint, (self.config.quantize or "lossless") + share)

    def _open_store(self, origin: CheckpointSource, resources: ExitStack) -> Source:
        store = Store(
            self._store_path(), self.checkpoint.identity(), self.plan.inventory.items, origin
        )
        return resources.enter_context(contextlib.closing(store))

    def _start_pager(self, source: Source, resources: ExitStack) -> Pager:
        config, banks = self.config, self.plan.inventory.banks
        experts = max((bank.experts for bank in banks), default=0)
        traces = TraceBook(
            len(banks),
            experts,
            config.trace_capacity,
            config.trace_path,
            saves=self.ranks.index == 0,
        )
        groups = [
            Group(x.items, True, x.first) if isinstance(x, Bank) else Group(x.items, False)
            for x in self.plan.paged
        ]
        pager = Pager(
            groups, source, self.plan.limit, traces, config.prefetch, self.footprint.top_k
        )
        resources.callback(traces.save)
        resources.callback(pager.cache.close)
        return pager

    def _attach(self, origin: CheckpointSource, source: Source) -> None:
        plan, kernels = self.plan, self.kernels
        backings: dict[str, Projection] = {}
        loaded = load_resident([layer.items for layer in plan.resident], source)
        for linear, weights in zip(plan.resident, loaded, strict=True):
            backings[linear.path] = Resident(kernels, weights)
        for at, layer in enumerate(plan.paged):
            if isinstance(layer, Linear):
                backings[layer.path] = Streamed(kernels, self.pager, at)
        for path, cut in plan.inventory.cuts.items():
            outputs = len(self.module.get_parameter(f"{path}.weight"))
            backings[path] = Sharded(backings[path], cut, self.ranks, outputs)
        adapt_bloom(self.module, plan.inventory.cuts, self.ranks)
        attach_dense(self.module, backings)
        attach_dense(
            self.module, {path: DiskTable(origin, t) for path, t in plan.inventory.tables.items()}
        )
        banks = {at: layer for at, layer in enumerate(plan.paged) if isinstance(layer, Bank)}
        attach_experts(self.module, banks, self.pager, kernels, self.ranks)
        if isinstance(kernels, native.NativeKernels):
            fuse(self.module)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Hold the model, for one step or many, on this thread."""
        with self.lock, torch.no_grad():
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
        cache = self.pager.cache
        cache.begin_step(tokens, sequences)
        start = time.perf_counter() - cache.stats.stall_seconds
        try:
            with self.ranks.in_step():
                yield
        except BaseException:
            self.pager.take_routes(1)  # half a step's routing belongs to no trace
            raise
        kind = "memory" if tokens <= _MEMORY_BOUND_TOKENS else "compute"
        self._seconds[kind] += time.perf_counter() - cache.stats.stall_seconds - start

    def stats(self) -> dict[str, Any]:
        cache, budget = self.pager.cache, self.budget
        counts = dataclasses.replace(cache.stats)
        seconds = self._seconds | {"disk": counts.stall_seconds}
        return dataclasses.asdict(counts) | {
            "hit_rate": counts.hits / max(1, counts.hits + counts.misses),
            "bottleneck": max(seconds, key=seconds.__getitem__) if any(seconds.values()) else None,
            "kernels": self.kernels.name,
            "collective_seconds": self.ranks.seconds,
            "traces": len(self.pager.traces),
            "budget": {
                "limit": budget.limit,
                "fixed": budget.fixed,
                "kv_and_activations": budget.lent,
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
