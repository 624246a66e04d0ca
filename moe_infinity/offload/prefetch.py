"""Decide which of a router's early guesses are worth a read. Plain numbers, like the policy."""

from collections.abc import Container, Sequence

LEAST_PRECISION = 0.55  # on a busy disk, a wrong guess costs about what a right one saves
_MEMORY = 0.02  # weight of the newest outcome in a running precision

# Guesses of one kind are about equally good: layers ahead, best rank, how many tokens agree.
Kind = tuple[int, int, int]


class Lookahead:
    """Every guess is scored when its layer comes, whether it was read or not. So the depth follows
    the precision that this model and this traffic really give, in both directions."""

    def __init__(self, cached: Container[int]) -> None:
        self._cached = cached
        self._precision: dict[Kind, float] = {}
        self._open: dict[int, list[tuple[int, Kind]]] = {}  # layer -> guesses not yet scored

    def choose(self, layer: int, ahead: int, ranked: Sequence[Sequence[int]]) -> list[int]:
        """From each token's guessed keys, best first, the keys to have ready, likeliest first."""
        kinds: dict[int, Kind] = {}
        for rank, keys in enumerate(zip(*ranked, strict=True)):
            for key in keys:
                _, best, votes = kinds.get(key, (ahead, rank, 0))
                kinds[key] = ahead, best, min(votes + 1, 3)
        # Only absent keys are scored: they are the rarer experts, and guessed less well.
        absent = [(key, kind) for key, kind in kinds.items() if key not in self._cached]
        self._open.setdefault(layer, []).extend(absent)
        return [
            key
            for key, kind in kinds.items()
            if key in self._cached or self._precision.get(kind, 0.7) >= LEAST_PRECISION
        ]

    def score(self, layer: int, used: Container[int]) -> None:
        for key, kind in self._open.pop(layer, ()):
            old = self._precision.get(kind, 0.7)
            self._precision[kind] = old + _MEMORY * ((key in used) - old)
