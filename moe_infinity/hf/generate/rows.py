"""The states of a padded batch's rows, in pages of their own."""

import copy
from collections.abc import Sequence
from typing import Self

from moe_infinity.gpu.device import Gpu
from moe_infinity.state.layout import StateLayout
from moe_infinity.state.memory import StateMemory
from moe_infinity.state.table import PageTable, SequenceState


class Rows:
    """Rows are padded on the left to `length`. Their states hold only the real tokens."""

    def __init__(self, layout: StateLayout, count: int, room: int, gpu: Gpu | None) -> None:
        """The host's pages take no memory until they are used, so it gets all that `room` bytes
        could hold. A GPU's grow."""
        self.layout, self.table, self.length = layout, PageTable(layout.pools), 0
        self.states = [self.table.new() for _ in range(count)]
        capacities = [1 if gpu else room // pool.page_bytes + 1 for pool in layout.pools]
        self.memory = StateMemory(layout, capacities, gpu)

    @property
    def bytes(self) -> int:
        return self.layout.bytes_of(self.table.in_memory)

    def most_bytes(self, added: int) -> int:
        """With so many bytes more. While a GPU's pages grow, it has both the old and the new."""
        return (self.bytes + added) * 9 // 4 if self.memory.gpu else self.bytes + added

    def prepare(self) -> None:
        """Before a step, once its rows are extended."""
        sizes = list(zip(self.table.tops, self.memory.capacities, strict=True))
        if any(top > capacity for top, capacity in sizes):
            grown = [capacity if top <= capacity else top + top // 4 for top, capacity in sizes]
            self.memory = self.memory.clone(grown, [range(min(pair)) for pair in sizes])
        self.memory.apply(self.table.take_changes())

    def select(self, rows: Sequence[int]) -> None:
        """For beam search: rows that go on from the same one share its pages."""
        self._replace([self.table.fork(self.states[r], self.states[r].length) for r in rows])

    def truncate(self, tokens: int) -> None:
        """Forget so many of every row's last tokens."""
        self._replace([self.table.fork(s, max(0, s.length - tokens)) for s in self.states])
        self.length -= tokens

    def _replace(self, states: list[SequenceState]) -> None:
        for state in self.states:
            self.table.release(state)
        self.states = states

    def __deepcopy__(self, _: object) -> Self:
        twin = copy.copy(self)
        twin.table, twin.states = copy.deepcopy((self.table, self.states))
        pools = zip(*(state.spans for state in self.states), strict=True)
        pages = [sorted({page for span in spans for page in span.pages}) for spans in pools]
        twin.memory = self.memory.clone(self.memory.capacities, pages)
        return twin
