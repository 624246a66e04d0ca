"""Choose how a model's requests are batched, and hand each part what it needs."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from moe_infinity.engine.continuous import ContinuousBatching
from moe_infinity.engine.kv_capacity import KVCapacity
from moe_infinity.engine.padded import PaddedBatching
from moe_infinity.engine.prefill import PrefillWatch
from moe_infinity.engine.prefix_cost import PrefixCost
from moe_infinity.engine.request import Token
from moe_infinity.engine.request_memory import RequestMemory
from moe_infinity.engine.scheduler import Scheduler
from moe_infinity.engine.sequence import Sequence
from moe_infinity.loading.model import Flat, LoadedModel, NotFlat
from moe_infinity.memory.footprint import UNLIMITED
from moe_infinity.state.memory import StateMemory

log = logging.getLogger(__name__)

_REQUESTS_SHARE = 8  # KV never takes the last eighth, which experts use until requests need it
_LONGEST = 1 << 20  # tokens, for a model that states no limit


class Batching(Protocol):
    """A way to batch sequences. Only the engine's thread calls it."""

    waiting: deque[Sequence]
    running: list[Sequence]

    def step(self, report: Callable[[list[Token]], None], watch: PrefillWatch) -> None:
        """Make progress, and `report` the new tokens after each forward pass.

        A failure is put on the requests that it belongs to, and is not raised.
        """

    def follow(self, order: Any) -> None:
        """On a rank after the first: do what rank 0's `step` has announced."""

    def remove(self, sequence: Sequence) -> None: ...

    def rest(self) -> None:
        """There is nothing to do: give back what memory can be spared."""

    def stats(self) -> dict[str, int]: ...


@dataclass(frozen=True)
class Choice:
    batching: Batching
    context: int  # the most tokens that one sequence can have
    description: str
    request_memory: RequestMemory


def choose_batching(model: LoadedModel) -> Choice:
    shapes, flat = model.plan.shapes, model.flat
    longest, steady = shapes.context or _LONGEST, shapes.steady_length == UNLIMITED
    if isinstance(flat, Flat) and steady:
        return _continuous(model, flat, longest)
    if isinstance(flat, Flat):
        flat = NotFlat("its rotary embedding depends on the longest row", can_pad=False)
    if model.config.prefix_cache_path:
        log.warning("No prefixes are kept on disk, as this model is served in padded batches")
    rows_apart = all(moe.family.rows_apart for moe in model.plan.inventory.expert_layers)
    most_rows = model.config.max_batch_size if flat.can_pad and steady and rows_apart else 1
    padded = PaddedBatching(model.generator, most_rows, longest)
    description = f"padded batches of up to {most_rows}, because {flat.reason}"
    return Choice(padded, padded.context, description, RequestMemory(0, padded.context))


def _continuous(model: LoadedModel, flat: Flat, longest: int) -> Choice:
    generator, config = model.generator, model.config
    budget, agreed = generator.budget, generator.budget.available  # all ranks have so much
    if flat.gpu:
        for_pages, share = generator.ranks.least(model.plan.device_kv_bytes), 0
        capacity = KVCapacity.on_gpu(
            flat.layout, flat.footprint, agreed, for_pages, model.plan.context
        )
        budget.reserve(capacity.bytes_for([]))
    else:
        spare = agreed - flat.footprint.least_bytes(model.plan.context)
        share = max(0, min(agreed // _REQUESTS_SHARE, spare))
        capacity = KVCapacity.on_host(
            flat.layout, flat.footprint, lambda: min(agreed, budget.available) - share
        )
    context = capacity.longest(longest)
    request_memory = RequestMemory(share, context)
    batching = ContinuousBatching(
        Scheduler(capacity, config.max_batch_size, prefix_caching=config.enable_prefix_caching),
        flat.runner,
        capacity,
        StateMemory(flat.layout, capacity.capacities, flat.gpu),
        budget,
        PrefixCost(model.pager.cache, experts=0 if flat.gpu else len(model.pager.directory)),
        generator.history,
        generator.ranks,
        flat.prefix_files,
        request_memory,
    )
    return Choice(batching, context, "continuous batching", request_memory)
