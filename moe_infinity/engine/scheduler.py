"""Decide which tokens of which sequences the next step computes. Integers only."""

import itertools
import math
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from moe_infinity.engine import fairness
from moe_infinity.engine.kv_capacity import KVCapacity
from moe_infinity.engine.pacing import Pacing
from moe_infinity.memory.footprint import LEAST_STEP_TOKENS, Extent
from moe_infinity.state.prefixes import Match, PrefixCache, shared_start
from moe_infinity.state.table import PageTable, SequenceState

_MOST_CACHED_SHARE = 0.5  # of the room, for prefixes that no running sequence holds
_MOST_PASSING = 64  # or an endless run of quick requests would keep a long one waiting for ever
_LEAST_SHARED = 32  # tokens that waiting for another prompt must save
_LONGEST_LEADER = 4  # times a prompt's own length, or it could wait longer than it would compute
_SCORED_SHARE = 8  # a chunk is so many times smaller if each of its tokens needs a row of logits


class Schedulable(fairness.Contender, Protocol):
    tokens: "array[int]"
    cache_salt: str | None  # it shares state only with sequences that have the same
    cached_tokens: int  # of its prompt; the scheduler sets it
    snapshots: Sequence[int] | None  # more lengths at which it wants one
    branch_points: Sequence[int]  # as a `Prompt` has these
    is_agents: bool

    @property
    def logits_from(self) -> int:
        """The first position whose logits it needs: the last, unless it scores its prompt."""


S = TypeVar("S", bound=Schedulable)


@dataclass(frozen=True, slots=True)
class Work(Generic[S]):
    """Compute tokens[begin:end] of a sequence, and fill the snapshots on the way."""

    sequence: S
    state: SequenceState
    begin: int
    end: int
    snapshots: list[SequenceState] = field(default_factory=list)

    @property
    def logit_rows(self) -> int:
        """So many of its last tokens need their logits."""
        return max(0, self.end - max(self.begin, self.sequence.logits_from))

    @property
    def reaches_end(self) -> bool:
        return self.end == len(self.sequence.tokens)


@dataclass
class _Progress:
    state: SequenceState
    wanted: dict[int, float]  # snapshots, as `PrefixCache.wanted` has them
    alone_until: int = 0  # it was in a step that failed, which went as far as this


def _total(pages: Iterable[Sequence[int]]) -> list[int]:
    return [sum(counts) for counts in zip(*pages, strict=True)]


class Scheduler(Generic[S]):
    """Every running stream gets its token at each step, and prompts share a chunk beside them.

    Sequences start in order of arrival, once there is room for their prompt. If answers then
    outgrow the memory, one gives up its state and is computed again later. `fairness` has the
    exceptions. A prompt that equals one being computed waits for it, and then forks its state.
    One that starts alike waits for that part, and then finds it in the prefix cache.
    """

    def __init__(
        self, capacity: KVCapacity, max_batch_size: int, *, prefix_caching: bool = True
    ) -> None:
        self._capacity, self._max_batch_size = capacity, max_batch_size
        self.table = PageTable(capacity.layout.pools)
        self.prefixes = PrefixCache(self.table, enabled=prefix_caching)
        self.pacing = Pacing(capacity.footprint.prefill_tokens)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first
        self.reused_tokens = 0
        self._progress: dict[S, _Progress] = {}  # of the running ones that have a state
        self._leaders: dict[S, S] = {}  # and whom the others wait for
        self._shared: dict[S, int] = {}  # the tokens that each waits for, unless it waits for all
        self._have_waited: set[S] = set()  # so that a start that cannot be kept holds up none twice
        self._blocked: S | None = None  # had no room, and nothing has been freed since
        self._passed = 0  # newcomers, since a sequence last started in its turn

    @property
    def cached_bytes(self) -> int:
        bytes_of = self._capacity.layout.bytes_of
        return bytes_of(self.table.in_memory) - bytes_of(self.table.held)

    def activations(self, work: Sequence[Work[S]]) -> int:
        extents = [Extent(item.end - item.begin, item.end) for item in work]
        return self._capacity.footprint.step_bytes(extents, sum(item.logit_rows for item in work))

    def schedule(self) -> list[Work[S]]:
        """The step's work, with its pages: first the sequences that add one token."""
        self._admit()
        while (work := self._side_step() or self._largest_step()) is None and len(self.running) > 1:
            self._preempt(fairness.first_to_go(self.running))
        work = work or self._share(LEAST_STEP_TOKENS)  # its reservation will say what it lacks
        pages, activations = self._lacking(work), self.activations(work)
        slot = [int(pool.paging.in_place) for pool in self.table.pools]
        due = []
        for item in work:
            for at in self._progress[item.sequence].wanted if item.end > item.begin + 1 else ():
                more = _total([pages, slot])
                if item.begin < at <= item.end and self._fits_with_ease(more, activations):
                    due.append((item, at))
                    pages = more
        self.make_room(pages, activations)
        for item in work:
            self.table.extend(item.state, item.end)
            if item.sequence.is_agents and item.end > item.begin + 1:
                self.pacing.note_chunk(item.end - item.begin)
        for item, at in due:
            item.snapshots.append(self.table.fork(item.state, at, cached=True))
        return work

    def commit(self, work: Work[S]) -> list[S]:
        """The work is done. Returns the sequences that its logits are for."""
        leader = work.sequence
        self.table.advance(work.state, work.end)
        for snapshot in work.snapshots:
            chance = self._progress[leader].wanted[snapshot.length]
            self.prefixes.add(leader.tokens, leader.cache_salt, snapshot, chance)
        self._requeue(self._take_followers(leader, shared_within=work.end))
        if not work.reaches_end:
            return []
        followers = self._take_followers(leader)
        for follower in followers:
            self._progress[follower] = _Progress(self.table.fork(work.state, work.end), {})
            self._note_reuse(follower, work.end)
        return [leader, *followers]

    def abort(self, work: Sequence[Work[S]]) -> None:
        """The step failed midway, so its states are not to be trusted. Each of its sequences starts
        again, and goes alone as far as it had come: that shows whose step it is that fails."""
        for item in work:
            for state in (item.state, *item.snapshots):
                self.table.release(state)
        for item in work:
            state = self._find(item.sequence).state
            self._progress[item.sequence] = _Progress(state, {}, alone_until=item.end)

    def remove(self, sequence: S) -> None:
        self._have_waited.discard(sequence)
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        self._requeue(self._take_followers(sequence))
        self.running.remove(sequence)
        self._leaders.pop(sequence, None)
        self._shared.pop(sequence, None)
        self._blocked = None
        if progress := self._progress.pop(sequence, None):
            state = progress.state
            kept = self.table.fork(state, state.length, cached=True)
            is_cut = state.length < sequence.prompt_length  # its client is likely to try again
            self.prefixes.add(sequence.tokens, sequence.cache_salt, kept, 1 if is_cut else None)
            self.table.release(state)

    def make_room(self, pages: Sequence[int], activations: int) -> None:
        """Drop cached prefixes until so much more would fit."""
        capacity = self._capacity
        most = capacity.available() * (1 if capacity.preallocated else _MOST_CACHED_SHARE)
        while self.prefixes and (
            (self.cached_bytes > most and self.prefixes.has_others)
            or not capacity.fits(_total([self.table.in_memory, pages]), activations)
        ):
            self.prefixes.shrink()

    def next_to_start(self) -> list[S]:
        return list(itertools.islice(self.waiting, self._max_batch_size - len(self.running)))

    def blank(self, sequence: S, length: int) -> SequenceState | None:
        """Pages for so many tokens, unless as many are cached already or there is no room."""
        cached = self.prefixes.find(sequence.tokens, sequence.cache_salt).state
        self.table.release(cached)
        pages = [len(pool.paging.pages(length, length)) for pool in self.table.pools]
        if cached.length >= length or not self._fits(pages, 0):
            return None
        self.make_room(pages, 0)
        return self.table.blank(length)

    def _fits(self, pages: Sequence[int], activations: int) -> bool:
        """Beside what running sequences hold."""
        return self._capacity.fits(_total([self.table.held, pages]), activations)

    def _fits_with_ease(self, pages: Sequence[int], activations: int) -> bool:
        """Beside the main conversation too, while that waits for its next turn."""
        if self._capacity.fits(_total([self.table.in_memory, pages]), activations):
            return True
        if not any(self.prefixes.is_main(sequence.tokens) for sequence in self.running):
            pages = _total([pages, self.table.only_cached(self.prefixes.main_states)])
        return self._fits(pages, activations)

    def _lacking(self, work: Sequence[Work[S]]) -> list[int]:
        return _total(self.table.lacking(item.state, item.end) for item in work)

    def _preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def _take_followers(self, leader: S, shared_within: float = math.inf) -> list[S]:
        its_own = (s for s, its_leader in self._leaders.items() if its_leader is leader)
        followers = [s for s in its_own if self._shared.get(s, math.inf) <= shared_within]
        for follower in followers:
            del self._leaders[follower]
            self._shared.pop(follower, None)
        return followers

    def _requeue(self, followers: list[S]) -> None:
        for follower in reversed(followers):
            self.running.remove(follower)
            self.waiting.appendleft(follower)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_batch_size:
            sequence = fairness.next_in_line(self.waiting, self.running)
            if sequence is self._blocked or not self._run_if_room(sequence):
                self._blocked = sequence
                break
            self._passed = 0
        while self.waiting and self._passed < _MOST_PASSING:
            newcomer = fairness.newcomer(self.waiting, self.running)
            if newcomer is None or not self._let_in(newcomer):
                break
            self._passed += 1

    def _let_in(self, newcomer: S) -> bool:
        while not self._run_if_room(newcomer):
            if (other := fairness.gives_way(newcomer, self.running)) is None:
                return False
            self._preempt(other)
        return True

    def _run_if_room(self, sequence: S) -> bool:
        if started := len(self.running) < self._max_batch_size and self._start(sequence):
            self.waiting.remove(sequence)
            self.running.append(sequence)
        return started

    def _start(self, sequence: S) -> bool:
        tokens, salt = sequence.tokens, sequence.cache_salt
        twins = (s for s in self._progress if s.cache_salt == salt and s.tokens == tokens)
        may_follow = self.prefixes.enabled and sequence.logits_from == len(tokens) - 1
        if may_follow and (leader := next(twins, None)):
            if has_room := self._has_room_for(sequence):
                self._leaders[sequence] = leader
            return has_room
        match = self._find(sequence)
        if may_follow and self._waits_for_its_start(sequence, match.state.length):
            self.table.release(match.state)
            return True
        wanted = self.prefixes.wanted(sequence.prompt_length, match, sequence.branch_points)
        wanted = dict.fromkeys(sequence.snapshots or (), 0.0) | wanted
        self._progress[sequence] = _Progress(match.state, wanted)
        if self.running and not self._has_room_for(sequence):
            self.table.release(self._progress.pop(sequence).state)
            return False
        self._note_reuse(sequence, match.state.length)
        if len(tokens) == sequence.prompt_length:
            self.prefixes.note_start(tokens, salt, match.state, sequence.branch_points)
        return True

    def _waits_for_its_start(self, sequence: S, cached: int) -> bool:
        """Have it follow the prompt that is about to compute most of its start, if that pays."""
        tokens = sequence.tokens
        starts = {
            s: length
            for s, progress in self._progress.items()
            if progress.state.length < s.prompt_length <= _LONGEST_LEADER * len(tokens)
            and s.cache_salt == sequence.cache_salt
            and (length := shared_start(s.tokens, tokens)) > progress.state.length + 1
        }
        leader = max(starts, key=starts.__getitem__, default=None)
        if leader is None or starts[leader] < cached + _LEAST_SHARED:
            return False
        if sequence in self._have_waited or not self._has_room_for(sequence):
            return False
        self._leaders[sequence], self._shared[sequence] = leader, starts[leader]
        self._progress[leader].wanted[starts[leader]] = 1
        self._have_waited.add(sequence)
        return True

    def _find(self, sequence: S) -> Match:
        return self.prefixes.find(sequence.tokens[: sequence.logits_from + 1], sequence.cache_salt)

    def _note_reuse(self, sequence: S, tokens: int) -> None:
        self.reused_tokens += tokens
        if len(sequence.tokens) == sequence.prompt_length:
            sequence.cached_tokens = tokens

    def _has_room_for(self, newcomer: S) -> bool:
        """For all that it and the running ones have to compute, and a page each beyond that."""
        sequences = [*self.running, newcomer]
        pages = [[1] * len(self.table.pools) for _ in sequences]
        for sequence, counts in zip(sequences, pages, strict=True):
            if progress := self._progress.get(sequence):
                most = self._capacity.layout.most_pages(len(sequence.tokens), LEAST_STEP_TOKENS)
                for at, (pool, span) in enumerate(
                    zip(self.table.pools, progress.state.spans, strict=True)
                ):
                    counts[at] = max(0, most[at] - len(span.pages)) + (not pool.paging.in_place)
        extents = [Extent(1, len(s.tokens)) for s in sequences]
        extents.append(Extent(LEAST_STEP_TOKENS, max(extent.end for extent in extents)))
        return self._fits(
            _total(pages), self._capacity.footprint.step_bytes(extents, len(sequences))
        )

    def _side_step(self) -> list[Work[S]] | None:
        """For the streams alone, between the chunks of agents' far longer prompts."""
        left = {s: len(s.tokens) - p.state.length for s, p in self._progress.items()}
        streams, prompts = ([s for s in left if (left[s] == 1) is x] for x in (True, False))
        shortest = min((len(s.tokens) for s in streams), default=math.inf)
        is_side = prompts and all(s.is_agents and len(s.tokens) > 2 * shortest for s in prompts)
        if is_side and self.pacing.takes_side_step() and (work := self._share(0)):
            return work if self._fits(self._lacking(work), self.activations(work)) else None
        return None

    def _largest_step(self) -> list[Work[S]] | None:
        """None if not even the smallest fits. A usual one leaves a quarter of its room unused."""
        left = [len(s.tokens) - p.state.length for s, p in self._progress.items()]
        chunks = [LEAST_STEP_TOKENS]
        if max(left, default=1) > 1:
            chunks = self._capacity.footprint.chunks(sum(left) if min(left) > 1 else 0)
        if any(s.is_agents for s in self._progress):
            chunks = [chunk for chunk in chunks if chunk <= max(self.pacing.chunk, chunks[-1])]
        for fits, chunk in itertools.product((self._fits_with_ease, self._fits), chunks):
            work = self._share(chunk)
            thirds = (
                4 if LEAST_STEP_TOKENS < chunk <= self._capacity.footprint.prefill_tokens else 3
            )
            if fits(self._lacking(work), self.activations(work) * thirds // 3):
                return work
        return None

    def _share(self, chunk: int) -> list[Work[S]]:
        """A token for each stream, and `chunk` tokens among the prompts."""
        progress = {s: self._progress[s] for s in self.running if s in self._progress}
        suspects = [s for s, p in progress.items() if p.state.length < p.alone_until]
        left = {s: len(s.tokens) - progress[s].state.length for s in suspects[:1] or progress}
        counts = {s: 1 for s in left if left[s] == 1}
        if prompts := [s for s in left if left[s] > 1 and chunk]:
            if any(s.logits_from < len(s.tokens) - 1 for s in left):
                chunk //= _SCORED_SHARE
            room = max(1, chunk // (2 if counts else 1))  # streams should not stutter for long
            # The oldest prompt is sure of half the chunk; after that the shortest go first.
            counts[prompts[0]] = min(left[prompts[0]], -(-room // 2))
            room -= counts[prompts[0]]
            for s in sorted(prompts, key=left.__getitem__):
                if more := min(left[s] - counts.get(s, 0), room):
                    counts[s], room = counts.get(s, 0) + more, room - more
        states = ((s, progress[s].state, count) for s, count in counts.items())
        work = [Work(s, state, state.length, state.length + count) for s, state, count in states]
        return sorted(work, key=lambda item: item.end - item.begin > 1)
