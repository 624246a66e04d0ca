"""Seeded, stateful tests of the KV allocator and the scheduler."""

from array import array
from collections import Counter
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from moe_infinity.engine.scheduler import Scheduler
from moe_infinity.state.pages import PAGE_SIZE, PageTable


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


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=60, stateful_step_count=20)
