"""Continuous batching: sequences join and leave a flat, unpadded batch at every step."""

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from moe_infinity.cache import trace
from moe_infinity.cache.history import History
from moe_infinity.cache.routes import Routes
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.engine.kv_capacity import KVCapacity
from moe_infinity.engine.prefill import Chunk, PrefillWatch
from moe_infinity.engine.prefix_cost import PrefixCost
from moe_infinity.engine.request import Token
from moe_infinity.engine.request_memory import RequestMemory
from moe_infinity.engine.scheduler import Scheduler, Work
from moe_infinity.engine.sequence import Sequence
from moe_infinity.hf.runner import FlatRunner, Step
from moe_infinity.memory.budget import WorkingMemory
from moe_infinity.state.batch import Segment
from moe_infinity.state.memory import StateMemory
from moe_infinity.state.paging import PAGE_SIZE
from moe_infinity.state.prefix_files import BLOCK, PrefixFiles
from moe_infinity.state.table import Changes


@dataclass(frozen=True)
class Order:
    """What rank 0 tells the others, before it does the same."""

    reserved: int
    changes: Changes
    step: Step | None


class ContinuousBatching:
    def __init__(
        self,
        scheduler: Scheduler[Sequence],
        runner: FlatRunner,
        capacity: KVCapacity,
        memory: StateMemory,
        budget: WorkingMemory,
        prefix_cost: PrefixCost,
        history: History,
        ranks: Ranks,
        files: PrefixFiles | None,
        request_memory: RequestMemory,
    ) -> None:
        self._files, self._request_memory = files, request_memory
        self._scheduler, self._runner, self._capacity, self._memory = (
            scheduler,
            runner,
            capacity,
            memory,
        )
        self._budget, self._prefix_cost, self._history, self._ranks = (
            budget,
            prefix_cost,
            history,
            ranks,
        )
        self.waiting, self.running = scheduler.waiting, scheduler.running

    def step(self, report: Callable[[list[Token]], None], watch: PrefillWatch) -> None:
        if self._files is not None:
            for sequence in self._scheduler.next_to_start():
                if sequence.snapshots is None:
                    self._restore(self._files, sequence)
        work = self._scheduler.schedule()
        chunks = (Chunk(item.sequence, item.begin, item.end) for item in work)
        has_prompts = any(item.end > item.begin + 1 for item in work)
        try:
            with watch.over(list(chunks)) if has_prompts else contextlib.nullcontext():
                logits, routes = self._run(work)
        except Exception as error:
            if self._ranks.size > 1:
                raise  # the ranks are no longer in step
            self._scheduler.abort(work)
            if len(work) == 1:
                work[0].sequence.request.failure = error
            report([])
        else:
            report(self._commit(work, logits, routes))

    def _restore(self, files: PrefixFiles, sequence: Sequence) -> None:
        """Bring what the disk has of a prompt into the prefix cache, and say what to add to it."""
        tokens, salt, scheduler = sequence.tokens, sequence.cache_salt, self._scheduler
        found = files.find(tokens, salt, sequence.logits_from)
        ends = *sequence.branch_points, sequence.prompt_length - PAGE_SIZE
        sequence.snapshots = found.common, *(end // BLOCK * BLOCK for end in ends)
        if found.usable and (state := scheduler.blank(sequence, found.usable)):
            self._prepare(0, None)
            if files.read(tokens, salt, state, self._memory):
                scheduler.prefixes.add(tokens, salt, state, chance=1)
            else:
                scheduler.table.release(state)

    def _run(self, work: list[Work[Sequence]]) -> tuple[Tensor, Routes]:
        step, start = self._step_for(work), time.perf_counter()
        self._prepare(activations := self._scheduler.activations(work), step)
        stalled = self._prefix_cost.stall_seconds
        logits, routes = self._runner.run(step, self._memory)
        self._budget.notice_growth(in_use=self._budget.reserved - activations + logits.nbytes)
        if (tokens := sum(item.end - item.begin for item in work)) > len(work):
            seconds = time.perf_counter() - start
            stalled = self._prefix_cost.stall_seconds - stalled
            self._prefix_cost.note_prefill(tokens, seconds)
            self._scheduler.pacing.note_stalls(tokens, stalled / seconds)
        return logits.cpu(), routes

    def _step_for(self, work: list[Work[Sequence]]) -> Step:
        segments, wanted, at = [], list[int](), 0
        in_place = [
            at for at, pool in enumerate(self._capacity.layout.pools) if pool.paging.in_place
        ]
        for item in work:
            tokens = item.sequence.tokens[item.begin : item.end].tolist()
            slots = {s.length: s.spans[pool].pages[0] for s in item.snapshots for pool in in_place}
            segments.append(Segment(tokens, item.begin, item.state.spans, slots))
            at += len(tokens)
            wanted += range(at - item.logit_rows, at)
        return Step(segments, wanted)

    def _prepare(self, activations: int, step: Step | None) -> None:
        table = self._scheduler.table
        reserved = (
            self._capacity.bytes_for(table.in_memory)
            + activations
            + self._request_memory.to_reserve
        )
        self._budget.reserve(reserved)
        self._memory.apply(
            self._ranks.from_first(Order(reserved, table.take_changes(), step)).changes
        )

    def follow(self, order: Order) -> None:
        self._budget.reserve(order.reserved)
        self._memory.apply(order.changes)
        if order.step is not None:
            self._runner.run(order.step, self._memory)

    def _commit(self, work: list[Work[Sequence]], logits: Tensor, routes: Routes) -> list[Token]:
        places, tokens = routes.places(sum(item.end - item.begin for item in work)), []
        bounds = [0, *itertools.accumulate(item.logit_rows for item in work)]
        for item, (first, end) in zip(work, itertools.pairwise(bounds), strict=True):
            sequence, count = item.sequence, item.end - item.begin
            if sequence.trace is None:
                sequence.trace = self._history.traces.blank()
            phase = trace.ANSWER if item.begin >= sequence.prompt_length else trace.PROMPT
            trace.count(sequence.trace, phase, places[:count])
            places = places[count:]
            if item.end == sequence.prompt_length:
                self._history.predict(sequence.trace, len(self.running))
            for snapshot in item.snapshots:
                if self._files is not None and snapshot.length % BLOCK == 0:
                    self._files.write(sequence.tokens, sequence.cache_salt, snapshot, self._memory)
            if first < end - item.reaches_end:
                sequence.score(logits[first : end - item.reaches_end])
            for answering in self._scheduler.commit(item):
                tokens += answering.advance(logits[end - 1])
        if cost := self._prefix_cost.due(self._scheduler.cached_bytes):
            self._scheduler.prefixes.charge(cost, spared=[s.tokens for s in self.running])
        return tokens

    def remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        if sequence.trace is not None:
            self._history.traces.add(sequence.trace)

    def rest(self) -> None:
        self._scheduler.make_room([0] * len(self._capacity.capacities), 0)
        self._prepare(0, None)
        self._budget.remeasure(in_use=self._budget.reserved)

    def stats(self) -> dict[str, int]:
        capacity = self._capacity
        return {
            "kv_bytes": capacity.layout.bytes_of(self._scheduler.table.held),
            "kv_capacity_bytes": min(
                capacity.available(), capacity.layout.bytes_of(capacity.capacities)
            ),
            "prefix_cache_bytes": self._scheduler.cached_bytes,
            "prefix_cache_tokens": self._scheduler.reused_tokens,
        }
