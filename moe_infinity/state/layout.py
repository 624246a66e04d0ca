"""A model's layer states, gathered into pools of equal pages."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass

from moe_infinity.kernels.device.interface import LINE
from moe_infinity.memory.units import round_up
from moe_infinity.state.kinds import Field, LayerState
from moe_infinity.state.paging import Paging


@dataclass(frozen=True)
class Pool:
    """All states that are paged alike. A page holds its tokens' fields for all of their layers in
    one piece, so a freed page's memory can go back to the system, and from there to experts."""

    paging: Paging
    page_bytes: int


@dataclass(frozen=True)
class Location:
    pool: int
    offset: int  # bytes into each page
    field: Field


class StateLayout:
    def __init__(self, states: Sequence[LayerState]) -> None:
        self.states = tuple(states)
        pagings = list(dict.fromkeys(state.paging for state in states))
        sizes = [0] * len(pagings)
        self.locations: dict[tuple[int, str], Location] = {}  # by layer and field
        for state in states:
            pool = pagings.index(state.paging)
            for name, field in state.fields.items():
                self.locations[state.layer, name] = Location(pool, sizes[pool], field)
                sizes[pool] += round_up(field.size, LINE)
        self.pools = tuple(
            Pool(paging, round_up(size, mmap.PAGESIZE))
            for paging, size in zip(pagings, sizes, strict=True)
        )

    def most_pages(self, tokens: int, step: int) -> list[int]:
        """Of each pool, for one sequence on its way to so many tokens, `step` at a time."""
        return [pool.paging.most_pages(tokens, step) for pool in self.pools]

    def bytes_of(self, pages: Sequence[int]) -> int:
        return sum(count * pool.page_bytes for count, pool in zip(pages, self.pools, strict=True))

    def sequence_bytes(self, tokens: int, step: int) -> int:
        return self.bytes_of(self.most_pages(tokens, step))
