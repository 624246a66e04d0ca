"""Watch a step that computes prompts, which may take minutes: report on it, and give it up."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from moe_infinity.cache.pager import Pager
from moe_infinity.engine.output import Prefilled
from moe_infinity.engine.request import Prefill, Request
from moe_infinity.engine.sequence import Sequence
from moe_infinity.errors import StoppedError

_LOOK_SECONDS = 0.25
_WORTH_GIVING_UP = 5.0  # seconds that are left of a step. A shorter one is kept, for a retry


class Chunk(NamedTuple):
    """The tokens of a sequence that a step computes."""

    sequence: Sequence
    begin: int
    end: int


@dataclass
class _Meter:
    """One prompt's, from its first chunk on."""

    sequence: Sequence
    first: int
    started_at: float
    done: float  # tokens. A pass takes a chunk layer by layer, so this may be a fraction

    def read(self) -> Prefill:
        total, seconds = self.sequence.prompt_length, time.monotonic() - self.started_at
        computed = self.done - self.first
        left = seconds * (total - self.done) / computed if computed else None
        return Prefill(total, self.first, int(self.done), seconds, left)


class PrefillWatch:
    """Only `current` and `tokens` are for other threads than the engine's."""

    def __init__(
        self,
        pager: Pager,
        post: Callable[[list[Prefilled]], None],
        reason_to_drop: Callable[[Request], Exception | None] | None,
    ) -> None:
        """Without `reason_to_drop`, every step runs to its end."""
        self._pager, self._post, self._reason_to_drop = pager, post, reason_to_drop
        self._meters: dict[Sequence, _Meter] = {}
        self._looked_at = 0.0
        self.tokens = 0.0  # of prompts, computed

    def current(self) -> list[Prefill]:
        return [x.read() for x in list(self._meters.values()) if not x.sequence.answered]

    def forget(self, sequence: Sequence) -> None:
        self._meters.pop(sequence, None)

    @contextlib.contextmanager
    def over(self, chunks: list[Chunk]) -> Iterator[None]:
        """Inside runs a pass, which raises if none of its requests wants it any more."""
        start, reached = time.monotonic(), 0.0
        prompts = [x for x in chunks if x.end != x.begin + 1]
        for sequence, begin, _ in prompts:
            if sequence not in self._meters or self._meters[sequence].done > begin:
                self._meters[sequence] = _Meter(sequence, begin, start, begin)
                self._looked_at = 0

        def advance(share: float) -> None:
            nonlocal reached
            for sequence, begin, end in prompts:
                self.tokens += (share - reached) * (end - begin)
                if meter := self._meters.get(sequence):
                    meter.done = begin + share * (end - begin)
            reached = share

        def look(share: float) -> None:
            if (now := time.monotonic()) > self._looked_at + _LOOK_SECONDS:
                self._looked_at = now
                advance(max(share, reached))
                self._report(prompts)
                self._check(chunks, (now - start) * (1 / reached - 1) if reached else 0)

        self._pager.watcher = look
        try:
            look(0)
            yield
        finally:
            self._pager.watcher = None
        advance(1)
        self.tokens = round(self.tokens)

    def _report(self, prompts: list[Chunk]) -> None:
        asking = (
            s for s, *_ in prompts if s.request.reports_prefill and not (s.answered or s.over)
        )
        self._post([Prefilled(s.request, s.completion, self._meters[s].read()) for s in asking])

    def _check(self, chunks: list[Chunk], seconds_left: float) -> None:
        """An agent that has timed out sends the same prompt again, so its chunk is finished."""
        if self._reason_to_drop is None:
            return
        reasons = []
        for sequence, *_ in chunks:
            reason = self._reason_to_drop(sequence.request)
            is_kept = sequence.is_agents or seconds_left < _WORTH_GIVING_UP
            if reason is None or (is_kept and not isinstance(reason, StoppedError)):
                return
            reasons.append(reason)
        raise reasons[0]
