"""Seeded, stateful tests of the cache, the KV allocator and the scheduler."""

from array import array
from collections import Counter
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from moe_infinity.cache.policy import ActivationPolicy
from moe_infinity.cache.slots import ExpertCache
from moe_infinity.engine.scheduler import Scheduler
from moe_infinity.memory.host import Arena
from moe_infinity.state.pages import PAGE_SIZE, PageTable
from moe_infinity.storage.source import Layout

KEYS = st.lists(st.integers(0, 11), unique=True, max_size=8)


class Cache(RuleBasedStateMachine):
    """Each key's bytes are its own number, so a slot that is reused too early shows."""

    def __init__(self):
        super().__init__()
        self.broken = set()
        policy = ActivationPolicy([key // 4 for key in range(12)])
        self.cache = ExpertCache(Arena(12 * 4096), [Layout(4096, ())] * 12, self.load, policy)
        self.cache.resize(3)

    def load(self, key, buffer):
        buffer.fill_(255)
        if key in self.broken:
            raise OSError(key)
        buffer.fill_(key)

    @rule(keys=KEYS, guesses=KEYS, abandon=st.booleans())
    def fetch(self, keys, guesses, abandon):
        self.cache.begin_step(1, 1)
        self.cache.observe(0, dict.fromkeys(keys, 1), 1)
        seen = []
        try:
            with self.cache.fetch(keys) as batches:
                for batch in batches:
                    self.cache.expect(guesses)
                    assert all((weights.buffer == key).all() for key, weights in batch.items())
                    seen += batch
                    if abandon:
                        return
        except OSError as error:
            seen, keys = [error.args[0] in self.broken.intersection(keys)], [True]
        assert sorted(seen) == sorted(keys)

    @rule(slots=st.integers(1, 12))
    def resize(self, slots):
        self.cache.resize(slots)
        assert self.cache.resident_bytes <= slots * 4096

    @rule(keys=KEYS)
    def warm(self, keys):
        self.cache.warm(keys)

    @rule(key=st.integers(0, 3))
    def break_key(self, key):
        self.broken.add(key)

    @invariant()
    def slots_add_up(self):
        census = self.cache.census()
        assert census.pop("pinned") == 0
        assert sum(census.values()) == self.cache.capacity

    def teardown(self):
        self.cache.close()


@dataclass(eq=False)
class Counting:
    tokens: array
    length: int  # at which it is finished
    pages: list = field(default_factory=list)
    computed: int = 0


class Scheduling(RuleBasedStateMachine):
    """Each place in a page holds the tokens that led to it, as keys and values do."""

    CAPACITY, BATCH, CHUNK = 9, 3, 24

    def __init__(self):
        super().__init__()
        self.table = PageTable(self.CAPACITY, most_kept=4)
        self.scheduler = Scheduler(self.table, self.BATCH, lambda: self.CHUNK)
        self.memory = {}

    @property
    def sequences(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    @rule(length=st.integers(1, 70), fork=st.integers(0, 70), new=st.integers(1, 60))
    def arrive(self, length, fork, new):
        tokens = array("i", [int(at == fork) for at in range(length)])
        self.scheduler.waiting.append(Counting(tokens, length + new))

    @precondition(lambda self: self.sequences)
    @rule(steps=st.integers(1, 30))
    def run(self, steps):
        for _ in range(steps):
            if self.sequences:
                self.step()

    def step(self):
        work = self.scheduler.schedule()
        for page in self.table.take_emptied():
            self.memory.pop(page, None)
        sizes = [item.end - item.begin for item in work]
        assert 0 < len(work) <= self.BATCH
        assert sum(size for size in sizes if size > 1) <= self.CHUNK
        assert sorted(sizes, key=lambda size: size > 1) == sizes
        for item in work:
            sequence = item.sequence
            for at in range(item.end):
                page = self.memory.setdefault(sequence.pages[at // PAGE_SIZE], {})
                if at >= item.begin:
                    page[at % PAGE_SIZE] = sequence.tokens[: at + 1]
                assert page[at % PAGE_SIZE] == sequence.tokens[: at + 1]
            self.scheduler.commit(item)
            if item.end == len(sequence.tokens):
                sequence.tokens.append(0)
            if len(sequence.tokens) == sequence.length:
                self.scheduler.remove(sequence)

    @precondition(lambda self: self.sequences)
    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        self.scheduler.remove(self.sequences[index % len(self.sequences)])

    @rule(count=st.integers(0, 3))
    def squeeze(self, count):
        self.table.keep_at_most(count)

    @invariant()
    def pages_add_up(self):
        held = Counter(page for sequence in self.sequences for page in sequence.pages)
        assert held == self.table._holders
        assert all(0 <= page < self.CAPACITY for page in held)
        assert self.table.in_memory + len(self.table._free) == self.table._unused_from

    def teardown(self):
        self.run(5000)
        assert not self.sequences
        assert self.table.held == 0


TestCache, TestScheduling = Cache.TestCase, Scheduling.TestCase
TestCache.settings = settings(max_examples=60, stateful_step_count=30)
TestScheduling.settings = settings(max_examples=60, stateful_step_count=20)
