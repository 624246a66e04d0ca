"""Which expert to evict. Plain numbers, with no tensors, threads or I/O, so it can be replayed."""

import bisect
from collections.abc import Container, Mapping, Sequence

HALF_LIFE = 12  # steps after which an activation counts half
PROMPT_STEPS = 4  # a prompt counts as this many steps at most, however long it is
_GROWTH = 2 ** (1 / HALF_LIFE)


class ActivationPolicy:
    """Evicts the expert whose next use is expected latest.

    That is the distance to its layer, plus the whole steps expected to pass it by. In a large
    batch nearly every expert is used at each step, so the layer just left goes first, which is the
    best order for a loop. For one stream, how often it was used lately decides.

    Old activations are not decayed: new ones weigh more. So a step touches only the experts that
    it uses, however many there are.
    """

    def __init__(self, layer_of: Sequence[int]) -> None:
        self._layer_of, layers = layer_of, max(layer_of, default=0) + 1
        self._scores = [0.0] * len(layer_of)
        # Each layer's cached keys, as (score, key), least first. Scores only grow, so an entry is
        # brought up to date when it is about to be chosen, and not before.
        self._ranked: list[list[tuple[float, int]]] = [[] for _ in range(layers)]
        self._unit = self._step_weight = self._total = 1.0
        self._layer, self._sequences = 0, 1

    def begin_step(self, tokens: int, sequences: int) -> None:
        steps = min(tokens / sequences, PROMPT_STEPS)
        self._sequences = sequences
        self._unit *= _GROWTH**steps
        if self._unit > 1e100:
            self._rescore([score / self._unit for score in self._scores])
            self._total, self._unit = self._total / self._unit, 1.0
        self._step_weight = self._unit * steps
        self._total += self._step_weight

    def observe(self, layer: int, counts: Mapping[int, int], tokens: int) -> None:
        """`counts` says how many of the step's `tokens` chose each key."""
        self._layer = layer
        scores, each = self._scores, self._step_weight / tokens
        for key, count in counts.items():
            scores[key] += count * each

    def suggest(self, chances: Sequence[float], steps: float) -> None:
        """Count each key's chance per token as if it had been seen for so many steps."""
        weight = self._unit * steps
        self._total += weight
        self._rescore(
            [s + chance * weight for s, chance in zip(self._scores, chances, strict=True)]
        )

    def _rescore(self, scores: list[float]) -> None:
        self._scores = scores
        self._ranked = [sorted((scores[key], key) for _, key in ranked) for ranked in self._ranked]

    def add(self, key: int) -> None:
        bisect.insort(self._ranked[self._layer_of[key]], (self._scores[key], key))

    def evict(self, spared: Container[int]) -> int | None:
        """Forget and return one cached key, or None if all are spared."""
        layers, longest, choice = len(self._ranked), -1.0, None
        for layer, ranked in enumerate(self._ranked):
            at = 0
            while at < len(ranked):
                score, key = ranked[at]
                if score != self._scores[key]:
                    del ranked[at]
                    self.add(key)
                elif key in spared:
                    at += 1
                else:
                    unused = max(0.0, 1 - score / self._total) ** self._sequences
                    ahead = (layer - self._layer - 1) % layers + 1
                    wait = ahead / layers + unused / (1.001 - unused)
                    if wait > longest:
                        longest, choice = wait, (ranked, at)
                    break
        return None if choice is None else choice[0].pop(choice[1])[1]
