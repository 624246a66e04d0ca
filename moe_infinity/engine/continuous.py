"""Continuous batching: sequences join and leave a flat, unpadded batch at every step."""

from collections.abc import Callable

from torch import Tensor

from moe_infinity.cache import trace
from moe_infinity.engine.request import Token
from moe_infinity.engine.scheduler import Scheduler, Work
from moe_infinity.engine.sequence import Sequence
from moe_infinity.hf.probe import FlatForm
from moe_infinity.layers.attention import Segment
from moe_infinity.loading.model import LoadedModel
from moe_infinity.memory.footprint import LEAST_STEP_TOKENS
from moe_infinity.state.memory import KVMemory, page_bytes
from moe_infinity.state.pages import PAGE_SIZE, PageTable

_KEPT_SHARE = 0.25  # of the shared memory, for prefixes that no running sequence holds


class ContinuousRunner:
    def __init__(self, model: LoadedModel, form: FlatForm) -> None:
        self._model, self._form = model, form
        footprint, room = model.footprint, model.budget.available
        size = page_bytes(form.shapes, footprint.kv_dtype)
        longest = footprint.context or 1 << 20
        # However many pages are held, there must be room for the smallest step over all of them.
        least = footprint.step_bytes(LEAST_STEP_TOKENS, 1, 0)
        scratch = footprint.step_bytes(LEAST_STEP_TOKENS, 1, PAGE_SIZE) - least
        capacity = max(1, (room - least) // (size + scratch))
        if model.gpu:  # there, pages that are not held are of no use to a larger step
            capacity = min(capacity, max(capacity * 3 // 4, -(-model.plan.context // PAGE_SIZE)))
        capacity = min(capacity, model.config.max_batch_size * -(-longest // PAGE_SIZE))
        self.context = min(longest, capacity * PAGE_SIZE)
        self._memory = KVMemory(form.shapes, footprint.kv_dtype, capacity, model.gpu)
        self._pages = PageTable(
            capacity, capacity if model.gpu else int(_KEPT_SHARE * room) // size
        )
        self._scheduler = Scheduler[Sequence](self._pages, model.config.max_batch_size, self._chunk)
        self._emptied: set[int] = set()  # pages that the other ranks have yet to give back
        self.waiting, self.running = self._scheduler.waiting, self._scheduler.running

    def step(self, report: Callable[[list[Token]], None]) -> None:
        work = self._scheduler.schedule()
        self._tokens: list[Token] = []
        self._run(work)
        report(self._tokens)

    def _run(self, work: list[Work[Sequence]]) -> None:
        if len(work) > 1 and self._needs(work) > self._room():
            for half in (work[: len(work) // 2], work[len(work) // 2 :]):
                self._run(half)
            return
        try:
            logits = self._forward(work)
        except Exception as error:
            if self._model.ranks.size > 1:
                raise  # the ranks are no longer in step
            if len(work) == 1:
                work[0].sequence.request.failure = error
                return
        else:
            self._commit(work, logits)
            return
        for item in work:  # find out whose step it is that fails
            self._run([item])

    def _forward(self, work: list[Work[Sequence]]) -> Tensor:
        self._borrow(self._needs(work))
        segments = [
            Segment(
                item.sequence.tokens[item.begin : item.end].tolist(),
                item.begin,
                item.sequence.pages,
            )
            for item in work
        ]
        sampled = [at for at, item in enumerate(work) if item.end == len(item.sequence.tokens)]
        order = segments, sampled, self._model.budget.reserved, self._emptied
        self._model.ranks.from_first(order)
        self._emptied = set()
        return self._compute(segments, sampled)

    def follow(self, order: tuple[list[Segment], list[int], int, set[int]]) -> None:
        segments, sampled, loan, emptied = order
        for page in emptied:
            self._memory.release(page)
        self._model.budget.reserve(loan)
        self._compute(segments, sampled)
        self._model.pager.take_routes(1)

    def _compute(self, segments: list[Segment], sampled: list[int]) -> Tensor:
        with self._model.step(sum(len(s.tokens) for s in segments), len(segments)):
            return self._form.run(self._model.module, segments, self._memory, sampled)

    def _commit(self, work: list[Work[Sequence]], logits: Tensor) -> None:
        pager, rows = self._model.pager, iter(logits)
        routes = pager.take_routes(sum(item.end - item.begin for item in work))
        for item in work:
            sequence, count = item.sequence, item.end - item.begin
            self._scheduler.commit(item)
            if sequence.trace is None:
                sequence.trace = pager.traces.blank()
            phase = trace.ANSWER if item.begin >= sequence.prompt_length else trace.PROMPT
            trace.count(sequence.trace, phase, routes[:count])
            routes = routes[count:]
            if item.end == sequence.prompt_length:
                pager.predict(sequence.trace, len(self.running))
            if item.end == len(sequence.tokens):
                self._tokens += sequence.advance(next(rows))

    def _needs(self, work: list[Work[Sequence]]) -> int:
        """Bytes for the step's activations."""
        ends = [item.end for item in work]
        tokens = sum(item.end - item.begin for item in work)
        return self._model.footprint.step_bytes(
            tokens, len(work), sum(ends) if self._form.latent else max(ends)
        )

    def _room(self) -> int:
        """Bytes that activations could have."""
        pages = self._pages.capacity if self._model.gpu else self._pages.held
        return self._model.budget.available - pages * self._memory.page_bytes

    def _chunk(self) -> int:
        longest = max(len(sequence.tokens) for sequence in self.running)
        return self._model.footprint.chunk_within(self._room() * 3 // 4, longest)

    def _borrow(self, activations: int) -> None:
        if not self._model.gpu:
            self._pages.keep_at_most(max(0, self._room() - activations) // self._memory.page_bytes)
        for page in self._pages.take_emptied():
            self._memory.release(page)
            self._emptied.add(page)
        self._model.budget.reserve(self._pages.in_memory * self._memory.page_bytes + activations)

    def remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        if sequence.trace is not None:
            self._model.pager.traces.add(sequence.trace)

    def rest(self) -> None:
        self._borrow(0)
        self._model.budget.remeasure(in_use=self._model.budget.reserved)

    def stats(self) -> dict[str, int]:
        size = self._memory.page_bytes
        return {
            "kv_bytes": self._pages.held * size,
            "kv_capacity_bytes": self._pages.capacity * size,
            "prefix_cache_bytes": (self._pages.in_memory - self._pages.held) * size,
            "prefix_cache_tokens": self._scheduler.reused_tokens,
        }
