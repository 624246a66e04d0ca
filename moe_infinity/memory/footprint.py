"""How much memory sequences and steps take beside the weights. Plain numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

LEAST_STEP_TOKENS = 32
LEAST_CONTEXT = 256  # a limit that cannot hold so many tokens is refused
UNLIMITED = 1 << 60


class Extent(NamedTuple):
    """One sequence's share of a step."""

    tokens: int
    end: int  # the sequence's length with them


class StateSize(Protocol):
    def sequence_bytes(self, tokens: int, step: int) -> int:
        """The most that one sequence holds on its way to so many tokens, `step` at a time."""


@dataclass(frozen=True)
class MixerBytes:
    """What one kind of mixer uses while it runs, beyond what grows with the step's tokens."""

    decode: int = 0  # for a sequence that adds one token
    decode_position: int = 0  # and for each position that it sees
    prefill: int = 0  # for one that adds more
    prefill_position: int = 0
    score: int = 0  # for each of those tokens and each position
    chunk: int = UNLIMITED  # the most tokens that it takes at once
    window: int = UNLIMITED
    stacks: bool = False  # it takes the sequences that add one token together
    adds_up: bool = False  # what it uses for one chunk is not freed for the next

    def scaled(self, factor: float) -> Self:
        sizes = "decode", "decode_position", "prefill", "prefill_position", "score"
        return replace(self, **{name: round(factor * getattr(self, name)) for name in sizes})

    def step_bytes(self, extents: Sequence[Extent]) -> int:
        singles, others = [0], [0]
        for tokens, end in extents:
            queries = min(tokens, self.chunk)
            seen = min(end, self.window + queries)
            if tokens == 1:
                singles.append(self.decode + seen * self.decode_position)
            else:
                each = self.prefill + seen * (self.prefill_position + queries * self.score)
                others.append(each * (-(-tokens // queries) if self.adds_up else 1))
        if self.adds_up:
            return sum(singles) + sum(others)
        return max(sum(singles) if self.stacks else max(singles), *others)


@dataclass(frozen=True)
class Footprint:
    """Of one way to run a model."""

    state: StateSize
    token_bytes: int  # activations of each token in a step
    logit_bytes: int  # of each token whose logits are wanted
    mixers: tuple[MixerBytes, ...]
    prefill_tokens: int  # the chunk that a long prompt is best cut into
    lone_prefill_tokens: int = 0  # a larger one, for when no stream would have to wait for it
    # A program's own account of a step, in place of what `token_bytes` and `mixers` measure.
    planned: Callable[[Sequence[Extent]], int] | None = None

    def step_bytes(self, extents: Sequence[Extent], logit_rows: int) -> int:
        if self.planned:
            return self.planned(extents) + logit_rows * self.logit_bytes
        tokens = sum(extent.tokens for extent in extents)
        mixing = max((mixer.step_bytes(extents) for mixer in self.mixers), default=0)
        return tokens * self.token_bytes + logit_rows * self.logit_bytes + mixing

    def least_step_bytes(self, context: int) -> int:
        """For the smallest steps that bring one sequence to `context` tokens."""
        return max(self.step_bytes([Extent(n, context)], 1) for n in (1, LEAST_STEP_TOKENS))

    def least_bytes(self, context: int) -> int:
        """The same, with its state."""
        state = self.state.sequence_bytes(context, LEAST_STEP_TOKENS)
        return state + self.least_step_bytes(context)

    def chunks(self, lone_tokens: int = 0) -> list[int]:
        """Sizes to try for a step's prompt tokens, the best first. `lone_tokens` are left to read,
        if nothing else is running: they go in as few equal parts as memory allows."""
        parts = (-(-lone_tokens // count) for count in range(1, 17))
        large = [x for x in parts if self.prefill_tokens < x <= self.lone_prefill_tokens]
        halves = (self.prefill_tokens >> n for n in range(self.prefill_tokens.bit_length()))
        return [*large, *(x for x in halves if x > LEAST_STEP_TOKENS), LEAST_STEP_TOKENS]
