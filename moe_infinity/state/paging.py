"""How a kind of state is cut into pages, and which of them a sequence still needs."""

from dataclasses import dataclass
from typing import ClassVar

from moe_infinity.kernels.matrix import ceil_div
from moe_infinity.kernels.paged import PAGE_SIZE as PAGE_SIZE  # tokens, or an indexer's groups


@dataclass(frozen=True)
class Paging:
    """Every page is kept."""

    page_tokens: int = PAGE_SIZE
    in_place: ClassVar[bool] = False

    @property
    def group(self) -> int:
        """Tokens that share a place in a page."""
        return self.page_tokens // PAGE_SIZE

    def first_seen(self, position: int) -> int:
        """The earliest position that the token at `position` looks at."""
        return 0

    def pages(self, begin: int, end: int) -> range:
        """Those that computing tokens [begin, end) reads or writes, counted from position 0."""
        return range(self.first_seen(begin) // self.page_tokens, ceil_div(end, self.page_tokens))

    def most_pages(self, tokens: int, step: int) -> int:
        """The most that a sequence holds on its way to so many tokens, `step` at a time."""
        return ceil_div(tokens, self.page_tokens)


@dataclass(frozen=True)
class Sliding(Paging):
    """A token sees the last `size` positions, its own among them."""

    size: int = 0

    def first_seen(self, position: int) -> int:
        return max(0, position - self.size + 1)

    def most_pages(self, tokens: int, step: int) -> int:
        return super().most_pages(min(tokens, self.size + step + self.page_tokens), step)


@dataclass(frozen=True)
class Chunked(Sliding):
    """A token sees back to the start of its own run of `size` positions."""

    def first_seen(self, position: int) -> int:
        return position - position % self.size


@dataclass(frozen=True)
class InPlace(Paging):
    """One page, a slot, that every token overwrites. There is no way back to an earlier token."""

    page_tokens: int = 1 << 62
    in_place: ClassVar[bool] = True
