"""A model that is ready to run: the parts that `MoE` and the engine are put together from."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from moe_infinity.cache.history import History
from moe_infinity.cache.pager import Pager
from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.config import Config
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.errors import StoppedError
from moe_infinity.gpu.device import Gpu
from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.hf.generate.generator import Generator
from moe_infinity.hf.runner import FlatRunner
from moe_infinity.kernels import native
from moe_infinity.loading.blocks import Blocks
from moe_infinity.loading.plan import Plan
from moe_infinity.memory.budget import Budget, WorkingMemory
from moe_infinity.memory.cores import on_best_cores
from moe_infinity.memory.footprint import Footprint
from moe_infinity.memory.process import Process
from moe_infinity.state.layout import StateLayout
from moe_infinity.state.prefix_files import PrefixFiles
from moe_infinity.storage.build import Build
from moe_infinity.storage.source import CheckpointSource


@dataclass(frozen=True)
class Flat:
    """What running flat batches takes."""

    runner: FlatRunner
    layout: StateLayout
    footprint: Footprint
    gpu: Gpu | None
    prefix_files: PrefixFiles | None


@dataclass(frozen=True)
class NotFlat:
    reason: str
    can_pad: bool  # a padded row gives the logits that it gives alone


@dataclass(frozen=True)
class Statistics:
    pager: Pager
    budget: WorkingMemory
    host_budget: Budget
    history: History
    ranks: Ranks
    seconds: Callable[[], dict[str, float]]  # the runner's
    kernels: str
    blocks: Blocks
    build: Build | None  # of the store
    cpu_fallback: str | None  # why a GPU that was found is not used

    def read(self) -> dict[str, Any]:
        cache, counts = self.pager.levels[-1], dataclasses.replace(self.pager.counts())
        seconds = self.seconds() | {"disk": counts.stall_seconds}
        return dataclasses.asdict(counts) | {
            "hit_rate": counts.hits / max(1, counts.hits + counts.misses),
            "bottleneck": max(seconds, key=seconds.__getitem__) if any(seconds.values()) else None,
            "seconds": seconds,
            "store_built": self.build.share_done if self.build else None,
            "kernels": self.kernels,
            "blocks": self.blocks,
            "collective_seconds": self.ranks.seconds,
            "device": self.pager.device_stats() if isinstance(self.pager, TieredPager) else None,
            "cpu_fallback": self.cpu_fallback,
            "traces": len(self.history.traces),
            "budget": {
                "limit": self.host_budget.limit,
                "fixed": self.host_budget.fixed,
                "kv_and_activations": self.budget.reserved,
                "slots": min(cache.capacity, cache.most_slots),
                "slot_size": cache.slot_size,
                "experts": len(self.pager.directory),
            },
        }


@dataclass(eq=False)
class LoadedModel:
    """No part is handed this whole. One step runs at a time, inside `running`."""

    checkpoint: Checkpoint
    origin: CheckpointSource
    config: Config
    plan: Plan
    generator: Generator
    flat: Flat | NotFlat
    pager: Pager
    statistics: Statistics
    gpu: Gpu | None
    resources: dataclasses.InitVar[ExitStack]
    lock: threading.RLock = field(default_factory=threading.RLock)
    process: Process = field(default_factory=Process)

    def __post_init__(self, resources: ExitStack) -> None:
        self.threads = self.config.num_threads or self.generator.ranks.cores
        self._finalizer = self.process.finalize(self, resources.close)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Hold the model, for one step or many, on this thread."""
        self.process.check()
        with self.lock, computing(self.threads, self.gpu):
            if not self._finalizer.alive:
                raise StoppedError("the model is closed")
            narrow = self.plan.allows_narrowing(self.config)
            with native.narrowing(narrow), on_best_cores(self.threads), native.own_threads(True):
                yield

    def close(self) -> None:
        """Wait for the running step, save the traces, and free threads, files and weights."""
        if not self.process.is_current:
            return
        with self.lock:
            self._finalizer()
            for module in self.generator.module.modules():
                for replaced in ("forward", "expand_kv"):
                    vars(module).pop(replaced, None)
                module._parameters.clear()


@contextlib.contextmanager
def computing(threads: int, gpu: Gpu | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if before != threads:
        torch.set_num_threads(threads)
    try:
        with torch.no_grad(), gpu.current() if gpu else nullcontext():
            yield
    finally:
        if before != threads:
            torch.set_num_threads(before)
