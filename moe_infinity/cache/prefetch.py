"""Decide which of a router's early guesses are worth a read. Plain numbers, like the policy."""

import itertools
from collections.abc import Container, Sequence

_UNTRIED = 0.8
_MEMORY = 0.02  # weight of the newest outcome in a running precision
# Of a wrong read, beside the delay: the cores and the memory bus that it takes, and the expert that
# it evicts. It is in reads hidden, and hiding one saves only about half of its time.
_SIDE_COST = 2

# Guesses of one kind are about equally good: their best rank, and how many tokens agree.
Kind = tuple[int, int]


def is_worth_reading(precision: float, idle: float) -> bool:
    """`idle` is how many reads the disk has time for before the layer comes. A right guess saves
    the part of its read that fits in there, and a wrong one delays the layer by the rest."""
    hidden = min(1.0, max(0.1, idle))
    return precision * hidden > (1 - precision) * (1 - hidden + _SIDE_COST)


class Lookahead:
    """Every guess is scored when its layer comes, whether it was read or not. So the depth follows
    the precision that this model and this traffic really give, in both directions."""

    def __init__(self, cached: Container[int]) -> None:
        self._cached = cached
        self._precision: dict[Kind, float] = {}
        self._open: dict[int, list[tuple[int, Kind]]] = {}  # layer -> guesses not yet scored

    def choose(
        self, layer: int, offset: int, keys: range, ranked: Sequence[Sequence[int]], idle: float
    ) -> list[int]:
        """From each token's guessed experts, best first, the keys to keep or load."""
        by_rank = list(itertools.chain.from_iterable(zip(*ranked, strict=True)))
        chosen, guesses = [], self._open.setdefault(layer, [])
        for expert in dict.fromkeys(by_rank):
            if (key := offset + expert) not in keys:
                continue  # another rank's
            # Only absent keys are scored: they are the rarer experts, and guessed less well.
            if key not in self._cached:
                kind = by_rank.index(expert) // len(ranked), min(by_rank.count(expert), 3)
                guesses.append((key, kind))
                if not is_worth_reading(self._precision.get(kind, _UNTRIED), idle):
                    continue
                idle -= 1
            chosen.append(key)
        return chosen

    def score(self, layer: int, used: Container[int]) -> None:
        for key, kind in self._open.pop(layer, ()):
            old = self._precision.get(kind, _UNTRIED)
            self._precision[kind] = old + _MEMORY * ((key in used) - old)
