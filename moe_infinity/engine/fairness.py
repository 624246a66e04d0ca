"""Who goes first, and who gives way, so that one request cannot hold up the rest. Plain numbers."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence, Sized
from typing import Protocol, TypeVar

QUICK_TOKENS = 256  # a prompt and its answer together
_LONGER = 4  # times as long as a quick sequence, for a lone one to give way to it


class Contender(Protocol):
    prompt_length: int
    max_tokens: int

    @property
    def tokens(self) -> Sized: ...

    @property
    def request(self) -> Hashable: ...


C = TypeVar("C", bound=Contender)


def _is_quick(sequence: Contender) -> bool:
    return sequence.prompt_length + sequence.max_tokens <= QUICK_TOKENS


def next_in_line(waiting: Iterable[C], running: Iterable[C]) -> C:
    """The first of a request that has the fewest running."""
    counts = Counter(sequence.request for sequence in running)
    return min(waiting, key=lambda sequence: counts[sequence.request])


def first_to_go(running: Sequence[C]) -> C:
    """When memory runs out: the youngest of the request that has the most, and not a quick one."""
    counts = Counter(sequence.request for sequence in running)
    return max(reversed(running), key=lambda s: (not _is_quick(s), counts[s.request]))


def newcomer(waiting: Iterable[C], running: Sequence[C]) -> C | None:
    """One that need not wait its turn: it is quick, or one request has most of the batch."""
    counts = Counter(sequence.request for sequence in running)
    is_hogged = _hog(running) is not None
    fresh = (s for s in waiting if len(s.tokens) == s.prompt_length and not counts[s.request])
    return next((s for s in fresh if is_hogged or _is_quick(s)), None)


def gives_way(arrival: C, running: Sequence[C]) -> C | None:
    if (hog := _hog(running)) is not None:
        return next(s for s in reversed(running) if s.request == hog)
    longest = max(running, key=lambda sequence: len(sequence.tokens), default=None)
    whole = arrival.prompt_length + arrival.max_tokens
    is_long = longest is not None and len(longest.tokens) > _LONGER * whole
    return longest if is_long and _is_quick(arrival) else None


def _hog(running: Sequence[Contender]) -> Hashable | None:
    for request, count in Counter(sequence.request for sequence in running).most_common(1):
        if count > max(1, len(running) // 2):
            return request
    return None
