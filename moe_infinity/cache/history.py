"""Tell the cache's policy what earlier requests used."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moe_infinity.cache.base import ExpertCache
from moe_infinity.cache.directory import Directory
from moe_infinity.cache.trace import Trace, TraceBook

PREDICTION_STEPS = 12  # the weight of similar requests' traces, in steps of this one's own


class History:
    def __init__(
        self,
        traces: TraceBook,
        directory: Directory,
        levels: Sequence[ExpertCache],
        top_k: int,
        prefetch: bool,
    ) -> None:
        """`levels` are the caches, the nearest to the arithmetic first."""
        self.traces, self.levels, self._directory, self._top_k = traces, levels, directory, top_k
        self._worth_filling: int | None = None  # keys
        self._prefetch = prefetch

    def fill(self, slots: int) -> None:
        """Have each cache fill so many slots while it is idle, first with what earlier requests
        used most. Without prefetching, it takes nothing else."""
        if self._worth_filling is None:
            traced = self._suggest_the_usual()
            self._worth_filling = len(self._directory) if self._prefetch else traced
        for cache in self.levels:
            cache.fill(min(slots, self._worth_filling))

    def _suggest_the_usual(self) -> int:
        """Returns the number of keys that earlier requests used."""
        if (usual := self.traces.usual()) is None:
            return 0
        count = np.count_nonzero(chances := self._chances(usual))
        for cache in self.levels:
            cache.suggest(chances.tolist(), PREDICTION_STEPS)
            chances[np.argsort(-chances)[: cache.capacity]] = 0
        return int(count)

    def predict(self, trace: Trace, sequences: int) -> None:
        """Favour what followed prompts that were routed like this one."""
        cache = self.levels[0]
        if cache.capacity < len(self._directory):
            shares = self.traces.predict(trace)
            if shares is not None:
                cache.suggest(self._chances(shares).tolist(), PREDICTION_STEPS / sequences)

    def _chances(self, shares: NDArray[np.float32]) -> NDArray[np.float64]:
        """For each key, the chance that a token needs it."""
        chances = np.ones(len(self._directory))
        for layer, row in self._directory.trace_rows.items():
            keys = self._directory.keys[layer]
            first = keys.start - self._directory.offsets[layer]
            chances[keys.start : keys.stop] = shares[row, first : first + len(keys)] * self._top_k
        return chances
