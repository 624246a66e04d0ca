"""Tell the cache's policy what earlier requests used."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moe_infinity.cache.directory import Directory
from moe_infinity.cache.slots import ExpertCache
from moe_infinity.cache.trace import Trace, TraceBook

PREDICTION_STEPS = 12  # the weight of similar requests' traces, in steps of this one's own


class History:
    def __init__(
        self, traces: TraceBook, directory: Directory, levels: Sequence[ExpertCache], top_k: int
    ) -> None:
        """`levels` are the caches, the nearest to the arithmetic first."""
        self.traces, self._directory, self._levels, self._top_k = traces, directory, levels, top_k

    def warm(self) -> None:
        """Fill the caches, in the background, with what earlier requests used most."""
        usual = self.traces.usual()
        if usual is not None:
            chances = self._chances(usual)
            best = np.argsort(-chances)[: np.count_nonzero(chances)]
            for cache in self._levels:
                cache.suggest(chances.tolist(), PREDICTION_STEPS)
                cache.warm(np.sort(best[: cache.capacity]).tolist())
                best = best[cache.capacity :]

    def predict(self, trace: Trace, sequences: int) -> None:
        """Favour what followed prompts that were routed like this one."""
        cache = self._levels[0]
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
