"""Which pages of KV memory belong to whom, and which hold a prefix worth keeping. Integers only."""

import hashlib
import heapq
from array import array
from collections import Counter

PAGE_SIZE = 16  # tokens


class PageTable:
    """A page is free, held by sequences, or kept for its content; the three add up to `capacity`.

    A full page is known by a digest of every token up to its end, so sequences with the same start
    share it. Full pages are never written to again.
    """

    def __init__(self, capacity: int, most_kept: int) -> None:
        self.capacity, self._most_kept = capacity, most_kept
        self._unused_from = 0  # pages from here on have never been given out
        self._free: list[int] = []  # a heap
        self._holders: Counter[int] = Counter()
        self._kept: dict[int, None] = {}  # oldest first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._emptied: list[int] = []

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def in_memory(self) -> int:
        return len(self._holders) + len(self._kept)

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def allocate(self) -> int:
        """One page, of the `available` ones."""
        if self.in_memory == self.capacity:
            self.keep_at_most(len(self._kept) - 1)
        if self._free:
            page = heapq.heappop(self._free)
        else:
            page, self._unused_from = self._unused_from, self._unused_from + 1
        self._holders[page] = 1
        return page

    def share_prefix(self, tokens: "array[int]") -> list[int]:
        """Hold the pages that already have the start of `tokens`, short of the last token."""
        pages, digest = [], b""
        for start in range(0, len(tokens) - PAGE_SIZE, PAGE_SIZE):
            digest = _digest(digest, tokens, start)
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        self._holders.update(pages)
        for page in pages:
            self._kept.pop(page, None)
        return pages

    def publish(self, pages: list[int], tokens: "array[int]", before: int, after: int) -> None:
        """Offer the pages that were filled by computing tokens[before:after]."""
        for index in range(before // PAGE_SIZE, after // PAGE_SIZE):
            previous = self._digest_of[pages[index - 1]] if index else b""
            digest = self._digest_of[pages[index]] = _digest(previous, tokens, index * PAGE_SIZE)
            self._page_of.setdefault(digest, pages[index])

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so a prefix's end is dropped before its start
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._digest_of and (
                    self._page_of.setdefault(self._digest_of[page], page) == page
                ):
                    self._kept[page] = None
                else:
                    self._empty(page)
        self.keep_at_most(self._most_kept)

    def keep_at_most(self, count: int) -> None:
        while len(self._kept) > count:
            page = next(iter(self._kept))
            del self._kept[page], self._page_of[self._digest_of[page]]
            self._empty(page)

    def _empty(self, page: int) -> None:
        self._digest_of.pop(page, None)
        heapq.heappush(self._free, page)
        self._emptied.append(page)

    def take_emptied(self) -> list[int]:
        """Pages freed since the last call and still free: their memory can be given back."""
        emptied, self._emptied = self._emptied, []
        return [page for page in emptied if page not in self._holders and page not in self._kept]


def _digest(previous: bytes, tokens: "array[int]", start: int) -> bytes:
    data = previous + tokens[start : start + PAGE_SIZE].tobytes()
    return hashlib.blake2b(data, digest_size=16).digest()
