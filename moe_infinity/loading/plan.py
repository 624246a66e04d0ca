"""Will it run, and what goes where? Decided before any weight is read."""

import bisect
import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from moe_infinity.config import Config
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.errors import MemoryLimitError
from moe_infinity.gpu.device import Gpu
from moe_infinity.gpu.split import MOST_FOR_HOST
from moe_infinity.hf.load.skeleton import Skeleton
from moe_infinity.hf.shapes import Shapes
from moe_infinity.kernels.encodings import Encoding
from moe_infinity.loading.inventory import DenseLayer, ExpertLayer, Inventory, take_inventory
from moe_infinity.loading.sizing import Footprints, size_up
from moe_infinity.memory.budget import LEAST_SLOTS, MARGIN, too_small
from moe_infinity.memory.footprint import (
    LEAST_CONTEXT,
    LEAST_STEP_TOKENS,
    UNLIMITED,
    Extent,
    Footprint,
)
from moe_infinity.memory.host import available_bytes, resident_bytes, trim_heap
from moe_infinity.memory.units import MIB, mib
from moe_infinity.storage.records import encoding_bytes
from moe_infinity.storage.source import LoadUnit, layout_in_place
from moe_infinity.storage.store_folder import has_room

log = logging.getLogger(__name__)

_MOST_DENSE_SHARE = 0.85  # of the memory left for weights; past it, KV memory would starve
_DEVICE_SLACK = 2
_MEASURED_CONTEXT = 8192
_FAR = 1 << 20  # tokens, past any window
_LOADING_GROWTH = 24 * MIB  # what importing a family's code and building its modules adds


@dataclass(frozen=True)
class Plan:
    """All sizes are bytes."""

    inventory: Inventory
    shapes: Shapes
    kv_type: torch.dtype
    footprints: Footprints
    stored: bool  # weights are read from a store
    limit: int
    runtime: int  # the process before loading, the margin, and the small parameters
    pending: int  # not resident after loading, but may become so
    context: int  # tokens of one sequence that must fit
    paged: tuple[ExpertLayer | DenseLayer, ...]  # go through the cache
    resident: tuple[DenseLayer, ...]
    device_limit: int | None  # of a GPU's memory, less the small parameters; None without a GPU

    @classmethod
    def of(
        cls,
        skeleton: Skeleton,
        config: Config,
        ranks: Ranks,
        default_store: Path | None = None,
        gpu: Gpu | None = None,
    ) -> Self:
        """`default_store` is used if the config does not mention `offload_path`, and if it pays."""
        inventory = take_inventory(skeleton, config.quantize, ranks)
        shapes = Shapes.of(skeleton.model.config, _dtype(skeleton, config))
        if config.max_model_len and config.max_model_len < (shapes.context or UNLIMITED):
            shapes = replace(shapes, context=config.max_model_len)
        footprints = size_up(skeleton.model, inventory, shapes, on_gpu=gpu is not None)
        stored = bool(config.offload_path or config.quantize)
        if default_store and not stored and "offload_path" not in config.given():
            stored = _store_pays(inventory, default_store)
        trim_heap()
        in_use = resident_bytes()
        small = sum(
            4 * parameter.numel()
            for name, parameter in skeleton.model.named_parameters()
            if name not in inventory.hollow
        )
        trace = 2 * 4 * sum(moe.experts for moe in inventory.expert_layers)
        traces = config.max_batch_size + config.trace_capacity * (3 if config.trace_path else 1)
        context = (config.max_input_len or 0) + (config.max_output_len or 0)
        context = config.max_model_len or context or LEAST_CONTEXT
        pending = traces * trace + (encoding_bytes(inventory.units) if stored else 0)
        if gpu:  # the host's cache cannot shrink, as it is pinned
            step = [Extent(MOST_FOR_HOST, 0)]
            pending += gpu.runtime_bytes + footprints.flat.step_bytes(step, config.max_batch_size)
        plan = cls(
            inventory,
            shapes,
            _kv_type(config, inventory, shapes.dtype),
            footprints,
            stored,
            limit=config.memory_limit
            or in_use + int(config.host_memory_ratio * available_bytes() / ranks.on_this_host),
            runtime=in_use + _LOADING_GROWTH + MARGIN + small,
            pending=pending,
            context=min(context, shapes.context or context),
            paged=tuple(inventory.expert_layers),
            resident=tuple(inventory.dense_layers),
            device_limit=_device_share(gpu, config) - small if gpu else None,
        )
        if plan.dense_bytes <= _MOST_DENSE_SHARE * (plan._spare + plan.dense_bytes):
            return plan
        return max(plan, plan.streaming(), key=lambda option: option._spare)

    def streaming(self) -> Self:
        """With dense layers in the cache too, but for those that would hardly fill a slot."""
        inventory = self.inventory
        small = {
            x.path: x for x in inventory.dense_layers if 4 * x.units[0].size < inventory.piece_size
        }
        paged = tuple(layer for layer in inventory.layers if layer.path not in small)
        return replace(self, paged=paged, resident=tuple(small.values()))

    def allows_narrowing(self, config: Config) -> bool:
        """Whoever asks for float16 wants finer activations than bfloat16 or int8."""
        return self.shapes.dtype is not torch.float32 and config.dtype != "float16"

    def size_of(self, unit: LoadUnit) -> int:
        return unit.stored_size if self.stored else layout_in_place(unit).size

    @functools.cached_property
    def dense_bytes(self) -> int:
        return sum(self.size_of(unit) for layer in self.resident for unit in layer.units)

    @property
    def slot_size(self) -> int:
        """Of the largest."""
        return max((self.size_of(unit) for x in self.paged for unit in x.units[:2]), default=0)

    @property
    def mean_slot_size(self) -> int:
        if any(isinstance(layer, DenseLayer) for layer in self.paged):
            return self.slot_size
        return sum(self.size_of(x.units[0]) * len(x.units) for x in self.paged) // max(
            1, self.unit_count
        )

    @property
    def fixed(self) -> int:
        """Of the host's memory."""
        return self.runtime + self.pending + self.dense_on_host

    @property
    def dense_on_host(self) -> int:
        return self.dense_bytes if self.device_limit is None else 0

    @property
    def _least_work(self) -> int:
        return self._work(self.context)

    def _work(self, context: int) -> int:
        """A native program needs far less for a long context than transformers' code, which the
        footprint is of. So past some length, a step's memory is checked only after loading."""
        steps = self.footprints.flat.least_step_bytes(min(context, _MEASURED_CONTEXT))
        return self._state_bytes(context) + steps

    def _state_bytes(self, tokens: int) -> int:
        return self.footprints.flat.state.sequence_bytes(tokens, LEAST_STEP_TOKENS)

    @property
    def _token_bytes(self) -> int:
        """Of the states that grow without end."""
        return (self._state_bytes(2 * _FAR) - self._state_bytes(_FAR)) // _FAR

    @property
    def least_limit(self) -> int:
        return self.fixed + LEAST_SLOTS * self.slot_size + self._least_work

    def longest_context(self, footprint: Footprint) -> int:
        """Of one sequence, with the cache at its smallest."""
        room = self.limit - self.least_limit + self._least_work
        lengths = range(1, (self.shapes.context or _FAR) + 1)
        return bisect.bisect(
            lengths, room, key=lambda n: max(self._work(n), footprint.least_bytes(n))
        )

    @property
    def _spare(self) -> int:
        """Beyond the least, in the memory that holds the dense weights."""
        if self.device_limit is None:
            return self.limit - self.least_limit
        return self.device_room - LEAST_SLOTS * self.slot_size - self.least_device_work

    @property
    def least_device_work(self) -> int:
        """With room for the gaps that the allocator leaves."""
        return _DEVICE_SLACK * self._least_work

    @property
    def device_room(self) -> int:
        """A GPU's bytes for its cache, KV memory and activations."""
        return (self.device_limit or 0) - self.dense_bytes

    @property
    def device_kv_bytes(self) -> int:
        """That an engine sets aside of them: a quarter, or most of what every expert leaves."""
        spare = self.device_room - self.unit_count * self.slot_size
        return max(self.device_room // 4, spare * 3 // 4)

    @property
    def unit_count(self) -> int:
        return sum(len(layer.units) for layer in self.paged)

    def slots(self, fixed: int) -> int:
        """With no KV memory in use."""
        return min(self.unit_count, (self.limit - fixed) // max(1, self.mean_slot_size))

    def describe(self, fixed: int) -> str:
        """`fixed` is the plan's own estimate, or what was measured after loading."""
        streams = any(isinstance(layer, DenseLayer) for layer in self.paged)
        rows = {
            "memory limit": mib(self.limit),
            "runtime": mib(fixed - self.dense_on_host),
            "dense weights": mib(self.dense_bytes) + ", and the rest streamed" * streams,
            "KV and cache": f"{mib(self.limit - fixed)}, shared",
            "KV": f"{self._token_bytes / 1024:.3g} KiB a token, "
            f"{mib(self._state_bytes(1))} a sequence at least",
            "cache": f"up to {self.slots(fixed)} of {self.unit_count} "
            f"experts{' and dense pieces' * streams}"
            f" of {mib(self.mean_slot_size)}, read {'from a store' if self.stored else 'in place'}",
        }
        if not self.unit_count:
            del rows["cache"]
            rows["KV and cache"] = f"{mib(self.limit - fixed)} for KV; every weight is in memory"
        if self.device_limit is not None:
            del rows["KV and cache"]
            rows["on the GPU"] = f"the dense weights, and {mib(self.device_room)} for KV and cache"
        return "\n".join(f"  {name:16}{value}" for name, value in rows.items())

    def check(self) -> None:
        if self.device_limit is not None and self._spare < 0:
            raise MemoryLimitError(
                f"this model needs {mib(-self._spare)} more of the GPU's memory; raise "
                "device_memory_ratio, or set device to 'cpu'"
            )
        if self.least_limit > self.limit:
            work = self.least_limit - self.fixed
            raise too_small(
                self.limit,
                self.least_limit,
                f"this model, which needs {mib(self.runtime + self.pending)} for the runtime, "
                f"{mib(self.dense_on_host)} for dense weights and {mib(work)} to work on "
                f"{self.context} tokens",
            )


def _device_share(gpu: Gpu, config: Config) -> int:
    return int(config.device_memory_ratio * gpu.free_bytes()) - gpu.workspace_bytes


def _store_pays(inventory: Inventory, path: Path) -> bool:
    size = sum(unit.stored_size for unit in inventory.units)
    if size > 0.9 * sum(unit.size for unit in inventory.units):
        return False
    if not (room := has_room(path, size)):
        log.warning("No room for a store in %s: reading the checkpoint in place", path.parent)
    return room


def _kv_type(config: Config, inventory: Inventory, dtype: torch.dtype) -> torch.dtype:
    """Beside int8 activations, bfloat16's rounding would take the error past transformers'."""
    integers = config.quantize or inventory.quantised_encodings - {Encoding.FP8}
    return torch.float16 if integers and dtype is torch.bfloat16 and not config.dtype else dtype


def _dtype(skeleton: Skeleton, config: Config) -> torch.dtype:
    floats = torch.bfloat16, torch.float16, torch.float32
    declared = getattr(torch, config.dtype) if config.dtype else skeleton.model.config.dtype
    stored = (w.plain.dtype for o in skeleton.origins.values() if (w := o.only) and w.plain)
    return next((dtype for dtype in (declared, *stored) if dtype in floats), torch.float32)
