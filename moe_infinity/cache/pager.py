"""What a model's layers talk to: it ties the cache to its policy, the lookahead and the traces."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moe_infinity.cache.policy import ActivationPolicy
from moe_infinity.cache.prefetch import Lookahead
from moe_infinity.cache.slots import Batches, CacheStats, ExpertCache
from moe_infinity.cache.trace import Trace, TraceBook
from moe_infinity.memory.arena import Arena
from moe_infinity.storage.source import LoadUnit, Source

PREDICTION_STEPS = 12  # the weight of similar requests' traces, in steps of this one's own
_DENSE_AHEAD = 8  # pieces of streamed dense layers to have on their way


@dataclass(frozen=True)
class PagedLayer:
    """The units that one module pages in: its experts, or the pieces of its one matrix."""

    units: tuple[LoadUnit, ...]
    routed: bool  # only some are needed at each step
    first: int = 0  # the number of its first expert; other ranks have those before


class Pager:
    """A layer is an index into `groups`, and its units have consecutive keys."""

    def __init__(
        self,
        groups: Sequence[PagedLayer],
        source: Source,
        most_bytes: int,
        traces: TraceBook,
        prefetch: bool,
        top_k: int,
    ) -> None:
        self.traces, self._prefetch = traces, prefetch
        self.skips_experts = False  # for trials of the rest of the model: they all give zeros
        units = [unit for group in groups for unit in group.units]
        ends = itertools.accumulate((len(group.units) for group in groups), initial=0)
        self.keys = [range(*pair) for pair in itertools.pairwise(ends)]
        # Added to an expert's number, this gives its key.
        self.offsets = [keys.start - g.first for keys, g in zip(self.keys, groups, strict=True)]
        self.layer_of = [layer for layer, keys in enumerate(self.keys) for _ in keys]
        self.layouts = [source.layout(unit) for unit in units]
        whole = len(units) * max((layout.size for layout in self.layouts), default=0)
        self.cache = ExpertCache(
            Arena(min(most_bytes, whole)),
            self.layouts,
            lambda key, buffer: source.read(units[key], buffer),
            ActivationPolicy(self.layer_of),
        )
        self.levels = [self.cache]  # the nearest to the arithmetic first
        routed = [layer for layer, group in enumerate(groups) if group.routed]
        self._trace_row = {layer: row for row, layer in enumerate(routed)}
        self._trace_width = traces.blank().shape[-1]
        self._top_k = top_k
        self._routes: list[tuple[int, list[list[int]]]] = []
        self._lookahead = Lookahead(self.cache.present)
        self._guessed: list[int] = []
        # Which layer ran after which, last time; at first, the order of the modules.
        self._successor = [(layer + 1) % len(groups) for layer in range(len(groups))]
        self._previous: int | None = None
        self._streams_dense = len(routed) < len(groups)

    @property
    def wants_guesses(self) -> bool:
        return self._prefetch and len(self.cache.present) < len(self.layouts)

    def begin_step(self, tokens: int, sequences: int) -> None:
        for cache in self.levels:
            cache.begin_step(tokens, sequences)

    def note(self, layer: int, counts: Mapping[int, int], tokens: int) -> None:
        """Before a fetch: how many of the step's `tokens` need each key."""
        self.cache.observe(layer, counts, tokens)
        if layer in self._trace_row:
            self._lookahead.score(layer, counts)
            self._guessed = []
        if self._previous is not None:
            self._successor[self._previous] = layer
        self._previous = layer

    def fetch(self, keys: Iterable[int]) -> AbstractContextManager[Batches]:
        return self.cache.fetch(keys)

    def guess(self, layer: int, ranked: Sequence[Sequence[int]]) -> None:
        """Each token's likely experts at a layer that is still to come, best first."""
        self._guessed = self._lookahead.choose(layer, self.offsets[layer], self.keys[layer], ranked)

    def look_ahead(self, layer: int) -> None:
        """Start on what comes after `layer`: the guessed experts, and streamed dense layers."""
        certain: list[int] = []
        for _ in range(_DENSE_AHEAD if self._streams_dense else 0):
            layer = self._successor[layer]
            if layer not in self._trace_row:
                certain += self.keys[layer][: _DENSE_AHEAD - len(certain)]
        self._expect([*certain, *self._guessed])

    def _expect(self, keys: Sequence[int]) -> None:
        self.cache.expect(keys[: self.cache.capacity // 2])

    def note_routes(self, layer: int, routes: list[list[int]]) -> None:
        """Each token's experts, for `take_routes`."""
        self._routes.append((layer, routes))

    def take_routes(self, rows: int) -> NDArray[np.int64]:
        """All that was routed since the last call, as [rows, any] places in a trace's [L, E]. A
        route that led nowhere is -1."""
        noted, self._routes = self._routes, []
        parts = [(layer, np.array(routes)) for layer, routes in noted if len(routes) % rows == 0]
        if not parts or not parts[0][1].size:
            return np.empty((rows, 0), dtype=np.int64)
        experts = np.concatenate([routes.reshape(rows, -1) for _, routes in parts], axis=1)
        starts = [self._trace_row[layer] * self._trace_width for layer, _ in parts]
        places = experts + np.repeat(starts, [routes.size // rows for _, routes in parts])
        return np.where((experts >= 0) & (experts < self._trace_width), places, -1)

    def warm(self) -> None:
        """Fill the cache, in the background, with what earlier requests used most."""
        usual = self.traces.usual()
        if usual is not None:
            chances = self._chances(usual)
            best = np.argsort(-chances)[: np.count_nonzero(chances)]
            for cache in self.levels:
                cache.suggest(chances.tolist(), PREDICTION_STEPS)
                cache.warm(np.sort(best[: cache.capacity]).tolist())
                best = best[cache.capacity :]

    def predict(self, trace: Trace, sequences: int) -> None:
        """Tell the policy what followed prompts that were routed like this one."""
        if self.cache.capacity < len(self.layouts):
            shares = self.traces.predict(trace)
            if shares is not None:
                self.cache.suggest(self._chances(shares).tolist(), PREDICTION_STEPS / sequences)

    def _chances(self, shares: NDArray[np.float32]) -> NDArray[np.float64]:
        """For each key, the chance that a token needs it."""
        chances = np.ones(len(self.layouts))
        for layer, row in self._trace_row.items():
            keys = self.keys[layer]
            chances[keys.start : keys.stop] = (
                shares[row, keys.start - self.offsets[layer] :][: len(keys)] * self._top_k
            )
        return chances

    def counts(self) -> CacheStats:
        return self.cache.stats

    def close(self) -> None:
        self.cache.close()
