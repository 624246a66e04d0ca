"""Decide which tokens of which sequences the next step computes. Integers only."""

from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from moe_infinity.state.pages import PAGE_SIZE, PageTable


class Schedulable(Protocol):
    tokens: "array[int]"
    pages: list[int]
    computed: int


S = TypeVar("S", bound=Schedulable)


@dataclass(frozen=True, slots=True)
class Work(Generic[S]):
    """Compute tokens[begin:end] of a sequence."""

    sequence: S
    begin: int
    end: int


class Scheduler(Generic[S]):
    """Every running stream gets its token at each step, and prompts share a chunk beside them.

    Sequences start in order of arrival, once their prompt's pages are there. If answers then
    outgrow the memory, the youngest sequence gives up its pages and is computed again later.
    """

    def __init__(self, pages: PageTable, max_batch_size: int, chunk: Callable[[], int]) -> None:
        """`chunk` says how many prompt tokens a step has memory for."""
        self.pages, self._max_batch_size, self._chunk = pages, max_batch_size, chunk
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first
        self.reused_tokens = 0

    def schedule(self) -> list[Work[S]]:
        """The step's work: first the sequences that add one token, then the others."""
        if not self._grow_running():
            self._admit()
        left = {id(s): len(s.tokens) - s.computed for s in self.running}
        work = [Work(s, s.computed, s.computed + 1) for s in self.running if left[id(s)] == 1]
        prompts = [s for s in self.running if left[id(s)] > 1]
        if prompts:
            room = max(1, self._chunk() // (2 if work else 1))  # streams should not stutter long
            # The oldest prompt is sure of half the chunk; after that the shortest go first.
            first = min(left[id(prompts[0])], -(-room // 2))
            room -= first
            for s in sorted(prompts, key=lambda s: left[id(s)]):
                sure = first if s is prompts[0] else 0
                more = min(left[id(s)] - sure, room)
                room -= more
                if sure + more:
                    work.append(Work(s, s.computed, s.computed + sure + more))
        return sorted(work, key=lambda item: item.end - item.begin > 1)

    def commit(self, work: Work[S]) -> None:
        sequence = work.sequence
        sequence.computed = work.end
        self.pages.publish(sequence.pages, sequence.tokens, work.begin, work.end)

    def remove(self, sequence: S) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        else:
            self.waiting.remove(sequence)
        self._release(sequence)

    def _release(self, sequence: S) -> None:
        self.pages.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def _grow_running(self) -> bool:
        """Returns whether any sequence had to step back."""
        before = len(self.running)
        for sequence in list(self.running):
            while sequence.pages and not self._cover(sequence):
                youngest = self.running.pop()
                self._release(youngest)
                self.waiting.appendleft(youngest)
        return len(self.running) < before

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_batch_size:
            sequence = self.waiting[0]
            sequence.pages = self.pages.share_prefix(sequence.tokens)
            sequence.computed = len(sequence.pages) * PAGE_SIZE
            if not self._cover(sequence, spare=len(self.running)):
                self._release(sequence)
                return
            self.reused_tokens += sequence.computed
            self.running.append(self.waiting.popleft())

    def _cover(self, sequence: S, spare: int = 0) -> bool:
        """Give the sequence a page for each of its tokens, if `spare` pages would be left."""
        needed = -(-len(sequence.tokens) // PAGE_SIZE) - len(sequence.pages)
        if needed + spare > self.pages.available:
            return False
        sequence.pages += [self.pages.allocate() for _ in range(needed)]
        return True
