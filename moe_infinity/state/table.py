"""Which pages belong to which sequences. Integers only."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from moe_infinity.state.layout import Pool
from moe_infinity.state.paging import Paging


@dataclass
class Span:
    """A sequence's pages of one pool, in order. The `first` before them have been freed."""

    first: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def stop(self) -> int:
        return self.first + len(self.pages)


@dataclass(eq=False)
class SequenceState:
    """What all layers remember of `length` tokens."""

    length: int
    spans: list[Span]  # one for each pool
    cached: bool  # kept for its content, and not by a running sequence


@dataclass
class Changes:
    """What the tensors must do before the next step: give pages back, and then copy pages."""

    freed: list[tuple[int, int]] = field(default_factory=list)  # pool, page
    copies: list[tuple[int, int, int]] = field(default_factory=list)  # pool, source, target


class _Allocator:
    """One pool's pages. A page is free or has users, and is held if a running sequence is one."""

    def __init__(self) -> None:
        self.users: Counter[int] = Counter()
        self.holders: Counter[int] = Counter()
        self.emptied: set[int] = set()  # free, and their memory not given back yet
        self.top = 0  # pages from here on have never been given out
        self._free: list[int] = []  # a heap

    def allocate(self, cached: bool) -> int:
        if self._free:
            page = heapq.heappop(self._free)
            self.emptied.discard(page)
        else:
            page, self.top = self.top, self.top + 1
        self.share([page], cached)
        return page

    def share(self, pages: list[int], cached: bool) -> None:
        self.users.update(pages)
        if not cached:
            self.holders.update(pages)

    def release(self, pages: list[int], cached: bool) -> None:
        for counts in (self.users,) if cached else (self.users, self.holders):
            counts.subtract(pages)
            for page in pages:
                if not counts[page]:
                    del counts[page]
        for page in pages:
            if page not in self.users:
                heapq.heappush(self._free, page)
                self.emptied.add(page)


class PageTable:
    """Forks share their pages, and a shared page is copied before it is written to.

    The table has no limit of its own: ask `lacking` what a step would add, and decide.
    """

    def __init__(self, pools: Sequence[Pool]) -> None:
        self.pools = pools
        self._allocators = [_Allocator() for _ in pools]
        self._copies: list[tuple[int, int, int]] = []

    @property
    def held(self) -> list[int]:
        """Each pool's pages that running sequences use."""
        return [len(allocator.holders) for allocator in self._allocators]

    @property
    def in_memory(self) -> list[int]:
        """The same, with those that are only cached."""
        return [len(allocator.users) for allocator in self._allocators]

    def only_cached(self, states: Sequence[SequenceState]) -> list[int]:
        """Each pool's pages that these have, and no running sequence."""
        return [
            len({page for state in states for page in state.spans[pool].pages} - set(each.holders))
            for pool, each in enumerate(self._allocators)
        ]

    @property
    def tops(self) -> list[int]:
        """One past the highest page that each pool has given out."""
        return [allocator.top for allocator in self._allocators]

    def new(self) -> SequenceState:
        return SequenceState(0, [Span() for _ in self.pools], cached=False)

    def blank(self, length: int) -> SequenceState:
        """A cached state, whose pages the caller must fill."""
        needed = [pool.paging.pages(length, length) for pool in self.pools]
        spans = [
            Span(pages.start, [allocator.allocate(cached=True) for _ in pages])
            for pages, allocator in zip(needed, self._allocators, strict=True)
        ]
        return SequenceState(length, spans, cached=True)

    def _each(self, state: SequenceState) -> Iterator[tuple[Paging, _Allocator, Span]]:
        pagings = (pool.paging for pool in self.pools)
        return zip(pagings, self._allocators, state.spans, strict=True)

    def _is_shared(self, state: SequenceState, pool: int) -> bool:
        """Whether the next token falls in a page that another state has too."""
        span = state.spans[pool]
        at = state.length // self.pools[pool].paging.page_tokens - span.first
        return at < len(span.pages) and self._allocators[pool].users[span.pages[at]] > 1

    def lacking(self, state: SequenceState, end: int) -> list[int]:
        """Each pool's pages that `extend` would allocate."""
        return [
            max(0, paging.pages(state.length, end).stop - span.stop) + self._is_shared(state, pool)
            for pool, (paging, _, span) in enumerate(self._each(state))
        ]

    def extend(self, state: SequenceState, end: int) -> None:
        """Give a state pages of its own for the tokens up to `end`."""
        for pool, (paging, allocator, span) in enumerate(self._each(state)):
            if self._is_shared(state, pool):
                at = state.length // paging.page_tokens - span.first
                shared, span.pages[at] = span.pages[at], allocator.allocate(state.cached)
                self._copies.append((pool, shared, span.pages[at]))
                allocator.release([shared], state.cached)
            more = paging.pages(state.length, end).stop - span.stop
            span.pages += [allocator.allocate(state.cached) for _ in range(more)]

    def advance(self, state: SequenceState, end: int) -> None:
        """The tokens up to `end` have been computed: free what has fallen out of the windows."""
        state.length = end
        for paging, allocator, span in self._each(state):
            if (passed := paging.pages(end, end).start - span.first) > 0:
                allocator.release(span.pages[:passed], state.cached)
                span.first, span.pages = span.first + passed, span.pages[passed:]

    def can_truncate(self, state: SequenceState, length: int) -> bool:
        """Whether the state still has all that its first `length` tokens left behind."""
        return length == state.length or all(
            not paging.in_place and span.first <= paging.pages(length, length).start
            for paging, _, span in self._each(state)
        )

    def fork(self, state: SequenceState, length: int, *, cached: bool = False) -> SequenceState:
        """A state of the first `length` tokens.

        They may be fewer than `state` has, if it `can_truncate`. They may be more, inside a step
        that it has been extended for: the fork is then a snapshot, with a slot of its own that the
        step must fill.
        """
        spans = []
        for paging, allocator, span in self._each(state):
            needed = paging.pages(length, length)
            if paging.in_place and length > state.length:
                pages = [allocator.allocate(cached)]
            else:
                pages = span.pages[needed.start - span.first : needed.stop - span.first]
                allocator.share(pages, cached)
            spans.append(Span(needed.start, pages))
        return SequenceState(length, spans, cached)

    def release(self, state: SequenceState) -> None:
        for _, allocator, span in self._each(state):
            allocator.release(span.pages, state.cached)
            span.pages = []

    def take_changes(self) -> Changes:
        """Since the last call."""
        freed = [(pool, page) for pool, x in enumerate(self._allocators) for page in x.emptied]
        changes, self._copies = Changes(freed, self._copies), []
        for allocator in self._allocators:
            allocator.emptied.clear()
        return changes
