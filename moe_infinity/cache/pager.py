"""A model's paged weights: which they are, the cache that holds them, and where they come from."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from moe_infinity.cache.base import Batches, CacheStats, Choices, ExpertCache, supply_from
from moe_infinity.cache.directory import Directory
from moe_infinity.cache.native import NativeCache
from moe_infinity.cache.read_through import ReadThroughCache
from moe_infinity.kernels import native
from moe_infinity.memory.arena import Arena
from moe_infinity.storage.source import Source


def host_cache(
    directory: Directory, source: Source, most_bytes: int, prefetch: bool
) -> ExpertCache:
    supply = supply_from(source, directory)
    whole = len(directory) * max((layout.size for layout in supply.layouts), default=0)
    arena = Arena(min(most_bytes, whole))
    if not native.available():
        return ReadThroughCache(arena, supply)
    streams_dense = len(directory.trace_rows) < len(directory.keys)  # which deserves any slot
    return NativeCache(arena, directory, supply, streams_dense, prefetch)


class Pager:
    """The C core's programs talk to its cache themselves; torch comes through here."""

    def __init__(self, directory: Directory, cache: ExpertCache) -> None:
        self.directory, self.cache = directory, cache
        self.next_source: Source | None = None
        # Told between layers what share of them the pass has done. It may raise to give that up.
        self.watcher: Callable[[float], None] | None = None

    @property
    def levels(self) -> list[ExpertCache]:
        """The nearest to the arithmetic first."""
        return [self.cache]

    def switch_to(self, source: Source) -> None:
        """From any thread. The next step reads from there."""
        self.next_source = source

    @contextlib.contextmanager
    def step(self, tokens: int, sequences: int, streams: int = 0) -> Iterator[None]:
        """The first `streams` tokens are those of sequences that are decoding."""
        if (source := self.next_source) is not None:
            self.next_source = None
            self.cache.switch(supply_from(source, self.directory))
        for cache in (levels := self.levels):
            cache.begin_step(tokens, sequences, streams if cache is self.cache else 0)
        try:
            yield
        finally:
            for cache in levels:
                cache.end_step()

    def reach(self, layer: int) -> None:
        if self.watcher:
            self.watcher(layer / max(1, len(self.directory.keys)))

    def observe(self, layer: int, routes: Choices | None = None) -> None:
        """Before a fetch. A dense layer has no routes."""
        self.reach(layer)
        for cache in self.levels:
            cache.observe(layer, routes)

    def fetch(self, keys: Iterable[int]) -> AbstractContextManager[Batches]:
        return self.cache.fetch(keys)

    def prefetch(self, layer: int = 0, routes: Choices | None = None) -> None:
        """Start on the dense layers that come next, and on the routes predicted for `layer`."""
        self.cache.prefetch(layer, routes)

    def counts(self) -> CacheStats:
        return self.cache.stats
