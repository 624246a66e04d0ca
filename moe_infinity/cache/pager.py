"""What a model's layers talk to: it fetches what they need, and starts on what comes next."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from moe_infinity.cache.directory import Directory
from moe_infinity.cache.policy import ActivationPolicy
from moe_infinity.cache.prefetch import Lookahead
from moe_infinity.cache.slots import Batches, CacheStats, ExpertCache
from moe_infinity.memory.arena import Arena
from moe_infinity.storage.source import Source

_MEMORY = 0.25  # weight of the newest layer in their running time
_DENSE_AHEAD = 8  # pieces of streamed dense layers to have on their way


def _loader(directory: Directory, source: Source) -> Callable[[int, Tensor], None]:
    return lambda key, buffer: source.read(directory.units[key], buffer)


def host_cache(directory: Directory, source: Source, most_bytes: int) -> ExpertCache:
    """It has no slots until it is resized."""
    whole = len(directory) * max((layout.size for layout in directory.layouts), default=0)
    return ExpertCache(
        Arena(min(most_bytes, whole)),
        directory.layouts,
        _loader(directory, source),
        ActivationPolicy(directory.layer_of),
        uniform=len(directory.trace_rows) < len(directory.keys),  # dense pieces deserve any slot
    )


class Pager:
    def __init__(self, directory: Directory, cache: ExpertCache, prefetch: bool) -> None:
        self.directory, self.cache, self._prefetch = directory, cache, prefetch
        self.next_source: Source | None = None
        self._lookahead = Lookahead(cache.present)
        self.streams = 0  # that decode beside a prompt in this step
        self._guessed: list[int] = []
        layers = len(directory.keys)
        # Which layer ran after which, last time; at first, the order of the modules.
        self._successor = [(layer + 1) % layers for layer in range(layers)]
        self._clock = self._layer_seconds = 0.0  # without stalls
        # Guessing takes time, so it stops after a step of decoding that read nothing.
        self._is_reading, self._bytes_read = True, -1
        self._previous: int | None = None
        self._streams_dense = len(directory.trace_rows) < layers

    @property
    def levels(self) -> list[ExpertCache]:
        """The nearest to the arithmetic first."""
        return [self.cache]

    @property
    def wants_guesses(self) -> bool:
        return self._prefetch and self._is_reading

    def switch_to(self, source: Source) -> None:
        """From any thread. The next step reads from there."""
        self.next_source = source

    def begin_step(self, tokens: int, sequences: int, streams: int = 0) -> None:
        """The first `streams` tokens are those of sequences that are decoding."""
        self.streams = streams if streams < tokens else 0
        if (source := self.next_source) is not None:
            units, self.next_source = self.directory.units, None
            self.cache.switch(list(map(source.layout, units)), _loader(self.directory, source))
        before, self._bytes_read = self._bytes_read, self.cache.stats.bytes_read
        has_gaps = len(self.cache.present) < len(self.directory)
        self._is_reading = has_gaps and (tokens > sequences or before != self._bytes_read)
        for cache in self.levels:
            cache.begin_step(tokens, sequences, bool(self.streams) and cache is self.cache)

    def note(self, layer: int, counts: Mapping[int, int], tokens: int) -> None:
        """Before a fetch: how many of the step's `tokens` need each key."""
        self.cache.observe(layer, counts, tokens)
        if layer in self.directory.trace_rows:
            self._lookahead.score(layer, counts)
            self._guessed = []
            before, self._clock = self._clock, time.perf_counter() - self.counts().stall_seconds
            if self._previous is not None and layer > self._previous:
                self._layer_seconds += _MEMORY * (self._clock - before - self._layer_seconds)
        if self._previous is not None:
            self._successor[self._previous] = layer
        self._previous = layer

    def fetch(self, keys: Iterable[int]) -> AbstractContextManager[Batches]:
        return self.cache.fetch(keys)

    def guess(self, layer: int, ranked: Sequence[Sequence[int]]) -> None:
        """Each token's likely experts at a layer that is still to come, best first."""
        offset, keys = self.directory.offsets[layer], self.directory.keys[layer]
        self._guessed = self._lookahead.choose(layer, offset, keys, ranked, self._idle_reads())

    def _idle_reads(self) -> float:
        """How many reads fit in the time that a layer has lately computed for."""
        stats = self.levels[-1].stats
        if not stats.read_seconds:
            return 1
        bandwidth = stats.bytes_read / stats.read_seconds
        return self._layer_seconds * bandwidth / self.levels[-1].slot_size

    def look_ahead(self, layer: int) -> None:
        """Start on what comes after `layer`: the guessed experts, and streamed dense layers."""
        certain: list[int] = []
        for _ in range(_DENSE_AHEAD if self._streams_dense else 0):
            layer = self._successor[layer]
            if layer not in self.directory.trace_rows:
                certain += self.directory.keys[layer][: _DENSE_AHEAD - len(certain)]
        self._expect([*certain, *self._guessed])

    def _expect(self, keys: Sequence[int]) -> None:
        self.cache.expect(keys[: self.cache.capacity // 2])

    def counts(self) -> CacheStats:
        return self.cache.stats
