"""How many pages and activations the working memory has room for. Integers only."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from moe_infinity.memory.footprint import LEAST_STEP_TOKENS, Footprint
from moe_infinity.state.layout import StateLayout

_USUAL_CONTEXT = 4096  # tokens, for which a GPU's memory is divided among the pools


@dataclass(frozen=True)
class KVCapacity:
    layout: StateLayout
    footprint: Footprint
    available: Callable[[], int]  # bytes for pages and activations together
    capacities: Sequence[int]  # of each pool, in pages
    preallocated: bool  # pages take their memory whether they are used or not

    @classmethod
    def on_host(
        cls, layout: StateLayout, footprint: Footprint, available: Callable[[], int]
    ) -> Self:
        """Any pool may have all of it."""
        capacities = [max(1, available() // pool.page_bytes) for pool in layout.pools]
        return cls(layout, footprint, available, capacities, preallocated=False)

    @classmethod
    def on_gpu(
        cls, layout: StateLayout, footprint: Footprint, size: int, share: int, least_context: int
    ) -> Self:
        """Pages get their `share` of the `size`, or what `least_context` tokens need."""
        least, usual = (
            layout.most_pages(tokens, LEAST_STEP_TOKENS)
            for tokens in (least_context, _USUAL_CONTEXT)
        )
        for_pages = min(share, size - footprint.least_step_bytes(least_context))
        times = max(0, for_pages - layout.bytes_of(least)) / layout.bytes_of(usual)
        capacities = [a + int(b * times) for a, b in zip(least, usual, strict=True)]
        return cls(layout, footprint, lambda: size, capacities, preallocated=True)

    def bytes_for(self, pages: Sequence[int]) -> int:
        return self.layout.bytes_of(self.capacities if self.preallocated else pages)

    def fits(self, pages: Sequence[int], activations: int) -> bool:
        within = all(count <= most for count, most in zip(pages, self.capacities, strict=True))
        return within and self.bytes_for(pages) + activations <= self.available()

    def longest(self, most: int) -> int:
        """The most tokens, up to `most`, that one sequence can have."""

        def too_long(tokens: int) -> bool:
            pages = self.layout.most_pages(tokens, LEAST_STEP_TOKENS)
            return not self.fits(pages, self.footprint.least_step_bytes(tokens))

        return bisect.bisect(range(1, most + 1), False, key=too_long)
