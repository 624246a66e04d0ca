"""Seeded, stateful tests of the page table, the prefix cache and the scheduler."""

from array import array
from collections import Counter
from dataclasses import dataclass

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from moe_infinity.engine.kv_capacity import KVCapacity
from moe_infinity.engine.scheduler import Scheduler
from moe_infinity.memory.footprint import Footprint
from moe_infinity.state.kinds import FullAttention, IndexerKeys, Recurrent, Window
from moe_infinity.state.layout import StateLayout
from moe_infinity.state.paging import Chunked, Sliding

HEAD = (1, 4), (1, 4), torch.float32
KINDS = [
    FullAttention(0, *HEAD),
    Window(1, *HEAD, Sliding(size=20)),
    Window(2, *HEAD, Chunked(size=24)),
    IndexerKeys(3, "entries", 4, 2, torch.float32),
    Recurrent(4, "scan", (4,), torch.float32),
]


@dataclass(eq=False)
class Counting:
    tokens: array
    prompt_length: int
    length: int  # at which it is finished
    request: object
    cache_salt: str | None
    cached_tokens: int = 0
    snapshots: tuple = ()
    branch_points: tuple = ()
    is_agents: bool = False

    @property
    def max_tokens(self):
        return self.length - self.prompt_length

    def history(self, length):
        return self.cache_salt, self.tokens[:length]

    @property
    def logits_from(self):
        return len(self.tokens) - 1


class Scheduling(RuleBasedStateMachine):
    """Each place in a page holds the tokens that led to it, as keys and values do, and a salt."""

    BATCH, CHUNK = 3, 40

    @initialize(kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=3, unique=True))
    def build(self, kinds):
        layout = StateLayout(kinds)
        footprint = Footprint(layout, 16, 16, (), self.CHUNK)
        size = footprint.least_bytes(130) + layout.sequence_bytes(32, 32)
        self.capacity = KVCapacity.on_host(layout, footprint, lambda: size)
        self.scheduler = Scheduler(self.capacity, self.BATCH)
        self.table, self.memory = self.scheduler.table, {}

    @property
    def sequences(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    @rule(
        length=st.integers(1, 70),
        fork=st.integers(0, 70),
        new=st.integers(1, 60),
        copies=st.integers(1, 3),
        salt=st.sampled_from([None, None, "a", "b"]),
        is_agents=st.booleans(),
    )
    def arrive(self, length, fork, new, copies, salt, is_agents):
        tokens = [int(at == fork) for at in range(length)]
        request = object()
        for _ in range(copies):
            sequence = Counting(array("i", tokens), length, length + new, request, salt)
            sequence.branch_points, sequence.is_agents = (fork,) * is_agents, is_agents
            self.scheduler.waiting.append(sequence)

    @precondition(lambda self: self.sequences)
    @rule(steps=st.integers(1, 30))
    def run(self, steps):
        for _ in range(steps):
            if self.sequences:
                for item in self.compute():
                    self.commit(item)

    @precondition(lambda self: self.sequences)
    @rule()
    def fail(self):
        self.scheduler.abort(self.compute())

    def compute(self):
        work = self.scheduler.schedule()
        assert self.capacity.fits(self.table.in_memory, self.scheduler.activations(work))
        changes = self.table.take_changes()
        for page in changes.freed:
            self.memory.pop(page, None)
        for pool, source, target in changes.copies:
            self.memory[pool, target] = dict(self.memory[pool, source])
        sizes = [item.end - item.begin for item in work]
        assert 0 < len(work) <= self.BATCH
        assert sum(size for size in sizes if size > 1) <= self.CHUNK
        assert sorted(sizes, key=lambda size: size > 1) == sizes
        for item in work:
            for pool, each in enumerate(self.table.pools):
                (self.scan if each.paging.in_place else self.attend)(item, pool, each.paging)
        return work

    def attend(self, item, pool, paging):
        span, history = item.state.spans[pool], item.sequence.history
        for at in range(paging.first_seen(item.begin), item.end):
            index = at // paging.page_tokens - span.first
            assert index >= 0
            page = self.memory.setdefault((pool, span.pages[index]), {})
            if at >= item.begin:
                page[at % paging.page_tokens] = history(at + 1)
            assert page[at % paging.page_tokens] == history(at + 1)

    def scan(self, item, pool, _):
        history = item.sequence.history
        slot = self.memory.setdefault((pool, item.state.spans[pool].pages[0]), {})
        assert not item.begin or slot[0] == history(item.begin)
        slot[0] = history(item.end)
        for snapshot in item.snapshots:
            self.memory[pool, snapshot.spans[pool].pages[0]] = {0: history(snapshot.length)}

    def commit(self, item):
        for choice, sequence in enumerate(self.scheduler.commit(item)):
            sequence.tokens.append(choice)
            if len(sequence.tokens) == sequence.length:
                self.scheduler.remove(sequence)

    @precondition(lambda self: self.sequences)
    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        self.scheduler.remove(self.sequences[index % len(self.sequences)])

    @rule(cost=st.sampled_from([1e-4, 1e-3]))
    def charge(self, cost):
        self.scheduler.prefixes.charge(cost)

    @invariant()
    def pages_add_up(self):
        owners = [*self.scheduler._progress.values(), *self.scheduler.prefixes._entries]
        for pool, allocator in enumerate(self.table._allocators):
            users = Counter(page for each in owners for page in each.state.spans[pool].pages)
            assert users == allocator.users
            assert (
                len(users) + len(allocator._free) == allocator.top <= self.capacity.capacities[pool]
            )

    def teardown(self):
        if hasattr(self, "scheduler"):
            self.run(5000)
            assert not self.sequences
            assert not any(self.table.held)


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=80, stateful_step_count=20)
