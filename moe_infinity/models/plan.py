"""Will it run, and what goes where? Decided before any weight is read."""

from dataclasses import dataclass
from typing import Self

import torch

from moe_infinity.config import Config
from moe_infinity.models.footprint import LEAST_CONTEXT, Footprint
from moe_infinity.models.inventory import Bank, Inventory, Linear, take_inventory
from moe_infinity.models.skeleton import Skeleton
from moe_infinity.offload.budget import LEAST_SLOTS, MARGIN, too_small
from moe_infinity.offload.memory import available_bytes, mib, resident_bytes
from moe_infinity.offload.source import Item, layout_in_place
from moe_infinity.offload.store import encoding_bytes

_MOST_DENSE_SHARE = 0.85  # of the memory left for weights; past it, KV memory would starve
_LOADING_GROWTH = 24 << 20  # what importing a family's code and building its modules adds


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
    def of(cls, skeleton: Skeleton, config: Config) -> Self:
        inventory = take_inventory(skeleton, config.quantize)
        footprint = Footprint.of(skeleton.model, inventory, _dtype(skeleton, config))
        in_use = resident_bytes()
        limit = config.memory_limit or in_use + int(config.host_memory_ratio * available_bytes())
        small = sum(
            4 * parameter.numel()
            for name, parameter in skeleton.model.named_parameters()
            if name not in inventory.hollow
        )
        stored = bool(config.offload_path or config.quantize)
        trace = 2 * 4 * sum(len(bank.items) for bank in inventory.banks)
        traces = config.max_batch_size + config.trace_capacity * (3 if config.trace_path else 1)
        context = (config.max_input_len or 0) + (config.max_output_len or 0)
        common = {
            "inventory": inventory,
            "footprint": footprint,
            "stored": stored,
            "limit": int(limit),
            "runtime": in_use + _LOADING_GROWTH + MARGIN + small,
            "reserved": traces * trace + (encoding_bytes(inventory.items) if stored else 0),
            "context": min(context or LEAST_CONTEXT, footprint.context or 1 << 62),
        }
        plan = cls(**common, paged=tuple(inventory.banks), resident=tuple(inventory.linears))  # type: ignore[arg-type]
        if plan.dense_bytes <= _MOST_DENSE_SHARE * (limit - plan.least_limit + plan.dense_bytes):
            return plan
        small_layers = [x for x in inventory.linears if 4 * x.items[0].size < inventory.piece_size]
        kept = {layer.path for layer in small_layers}
        paged = tuple(layer for layer in inventory.layers if layer.path not in kept)
        streaming = cls(**common, paged=paged, resident=tuple(small_layers))  # type: ignore[arg-type]
        return min(plan, streaming, key=lambda option: option.least_limit)

    def size_of(self, item: Item) -> int:
        return item.stored_size if self.stored else layout_in_place(item.matrices).size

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


def _dtype(skeleton: Skeleton, config: Config) -> torch.dtype:
    floats = torch.bfloat16, torch.float16, torch.float32
    declared = getattr(torch, config.dtype) if config.dtype else skeleton.model.config.dtype
    stored = (w.plain.dtype for o in skeleton.origins.values() if (w := o.only) and w.plain)
    return next((dtype for dtype in (declared, *stored) if dtype in floats), torch.float32)
