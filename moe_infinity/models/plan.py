"""Will it run, and what goes where? Decided before any weight is read."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from moe_infinity.config import Config
from moe_infinity.models.footprint import LEAST_CONTEXT, Footprint
from moe_infinity.models.inventory import Bank, Inventory, Linear, take_inventory
from moe_infinity.models.ranks import Ranks
from moe_infinity.models.skeleton import Skeleton
from moe_infinity.offload.budget import LEAST_SLOTS, MARGIN, too_small
from moe_infinity.offload.memory import MIB, available_bytes, mib, resident_bytes
from moe_infinity.offload.source import Item, layout_in_place
from moe_infinity.offload.store import encoding_bytes, has_room

log = logging.getLogger(__name__)

_MOST_DENSE_SHARE = 0.85  # of the memory left for weights; past it, KV memory would starve
_LOADING_GROWTH = 24 * MIB  # what importing a family's code and building its modules adds


@dataclass(frozen=True)
class Plan:
    """All sizes are bytes."""

    inventory: Inventory
    footprint: Footprint
    stored: bool  # weights are read from a store
    limit: int
    runtime: int  # the process before loading, the margin, and the small parameters
    reserved: int  # not resident after loading, but may become so
    context: int  # tokens of one sequence that must fit
    paged: tuple[Bank | Linear, ...]  # go through the cache
    resident: tuple[Linear, ...]

    @classmethod
    def of(
        cls, skeleton: Skeleton, config: Config, ranks: Ranks, default_store: Path | None = None
    ) -> Self:
        """`default_store` is used if the config does not mention `offload_path`, and if it pays."""
        inventory = take_inventory(skeleton, config.quantize, ranks)
        footprint = Footprint.of(skeleton.model, inventory, _dtype(skeleton, config))
        stored = bool(config.offload_path or config.quantize)
        if default_store and not stored and "offload_path" not in config.given():
            stored = _store_pays(inventory, default_store)
        in_use = resident_bytes()
        small = sum(
            4 * parameter.numel()
            for name, parameter in skeleton.model.named_parameters()
            if name not in inventory.hollow
        )
        trace = 2 * 4 * sum(bank.experts for bank in inventory.banks)
        traces = config.max_batch_size + config.trace_capacity * (3 if config.trace_path else 1)
        context = (config.max_input_len or 0) + (config.max_output_len or 0) or LEAST_CONTEXT
        plan = cls(
            inventory,
            footprint,
            stored,
            limit=config.memory_limit
            or in_use + int(config.host_memory_ratio * available_bytes() / ranks.on_this_host),
            runtime=in_use + _LOADING_GROWTH + MARGIN + small,
            reserved=traces * trace + (encoding_bytes(inventory.items) if stored else 0),
            context=min(context, footprint.context or context),
            paged=tuple(inventory.banks),
            resident=tuple(inventory.linears),
        )
        room = plan.limit - plan.least_limit + plan.dense_bytes
        if plan.dense_bytes <= _MOST_DENSE_SHARE * room:
            return plan
        return min(plan, plan.streaming(), key=lambda option: option.least_limit)

    def streaming(self) -> Self:
        """With dense layers in the cache too, but for those that would hardly fill a slot."""
        inventory = self.inventory
        small = {x.path: x for x in inventory.linears if 4 * x.items[0].size < inventory.piece_size}
        paged = tuple(layer for layer in inventory.layers if layer.path not in small)
        return replace(self, paged=paged, resident=tuple(small.values()))

    def size_of(self, item: Item) -> int:
        return item.stored_size if self.stored else layout_in_place(item).size

    @property
    def dense_bytes(self) -> int:
        return sum(self.size_of(item) for layer in self.resident for item in layer.items)

    @property
    def slot_size(self) -> int:
        return max((self.size_of(item) for x in self.paged for item in x.items[:2]), default=0)

    @property
    def fixed(self) -> int:
        return self.runtime + self.reserved + self.dense_bytes

    @property
    def least_limit(self) -> int:
        return self.fixed + LEAST_SLOTS * self.slot_size + self.footprint.least_bytes(self.context)

    def slots(self, fixed: int) -> int:
        """With no KV memory in use."""
        pieces = sum(len(layer.items) for layer in self.paged)
        return min(pieces, (self.limit - fixed) // max(1, self.slot_size))

    def describe(self, fixed: int) -> str:
        """`fixed` is the plan's own estimate, or what was measured after loading."""
        pieces = sum(len(layer.items) for layer in self.paged)
        streams = any(isinstance(layer, Linear) for layer in self.paged)
        rows = {
            "memory limit": mib(self.limit),
            "runtime": mib(fixed - self.dense_bytes),
            "dense weights": mib(self.dense_bytes) + ", and the rest streamed" * streams,
            "KV and cache": f"{mib(self.limit - fixed)}, shared",
            "KV": f"{self.footprint.kv_bytes / 1024:.3g} KiB a token",
            "cache": f"up to {self.slots(fixed)} of {pieces} experts{' and dense pieces' * streams}"
            f" of {mib(self.slot_size)}, read {'from a store' if self.stored else 'in place'}",
        }
        return "\n".join(f"  {name:16}{value}" for name, value in rows.items())

    def check(self) -> None:
        if self.least_limit > self.limit:
            work = self.least_limit - self.fixed
            raise too_small(
                self.limit,
                self.least_limit,
                f"this model, which needs {mib(self.runtime + self.reserved)} for the runtime, "
                f"{mib(self.dense_bytes)} for dense weights and {mib(work)} to work on "
                f"{self.context} tokens",
            )


def _store_pays(inventory: Inventory, path: Path) -> bool:
    size = sum(item.stored_size for item in inventory.items)
    if size > 0.9 * sum(item.size for item in inventory.items):
        return False
    if not (room := has_room(path, size)):
        log.warning("No room for a store in %s: reading the checkpoint in place", path.parent)
    return room


def _dtype(skeleton: Skeleton, config: Config) -> torch.dtype:
    floats = torch.bfloat16, torch.float16, torch.float32
    declared = getattr(torch, config.dtype) if config.dtype else skeleton.model.config.dtype
    stored = (w.plain.dtype for o in skeleton.origins.values() if (w := o.only) and w.plain)
    return next((dtype for dtype in (declared, *stored) if dtype in floats), torch.float32)
