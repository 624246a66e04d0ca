"""States that are kept in case a later prompt starts with their tokens. Plain numbers."""

from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xxhash

from moe_infinity.state.paging import PAGE_SIZE
from moe_infinity.state.table import PageTable, SequenceState

_MOST_ENTRIES = 1024
_FIRST_INTERVAL = 256  # tokens; each later one is twice as far in
_LEAST_BRANCH = 64  # tokens that were shared but could not be reused, for a snapshot to pay
_INTERVAL_WEIGHT = 0.25  # the middle of a prompt is less often where the next one branches off
_LEAST_CHANCE, _CHANCE_MEMORY, _PROMPTS_REMEMBERED = 0.02, 0.1, 128
_MOST_SIDE_REQUESTS = 16  # in a row, after which the main conversation is taken to be over


@dataclass(eq=False)
class _Entry:
    tokens: "array[int]"  # may go on past the state's
    salt: str | None
    state: SequenceState
    expires: float  # on the clock of `charge`


@dataclass(frozen=True)
class Match:
    state: SequenceState  # the caller's own fork
    common: int  # tokens that some entry has in common with the prompt; the state may have fewer


class PrefixCache:
    """Prefixes compete with experts for memory, as cost against worth.

    An entry's worth is the tokens that it would save computing, times the chance of its use, for
    each of its bytes. Its cost is what a byte would have saved if experts had had it. An entry goes
    once the cost since its last use has passed its worth: never, while no expert has to be read.

    When memory runs short, the main conversation's entries go last. That is the latest one, not
    counting side requests: prompts of less than half its length, which do not go on from another.

    A prompt finds only the entries that have its own `cache_salt`.
    """

    def __init__(self, table: PageTable, *, enabled: bool = True) -> None:
        self._table, self.enabled = table, enabled
        self._entries: list[_Entry] = []
        self._clock = 0.0
        self._chance = 0.5  # that a prompt goes on from an earlier one, lately
        self._prompts: deque[tuple[int, int]] = deque(maxlen=_PROMPTS_REMEMBERED)  # length, digest
        self._main, self._side_requests = array("i"), 0

    def __len__(self) -> int:
        return len(self._entries)

    def is_main(self, tokens: "array[int]") -> bool:
        return tokens is self._main

    @property
    def main_states(self) -> list[SequenceState]:
        return [entry.state for entry in self._entries if entry.tokens is self._main]

    @property
    def has_others(self) -> bool:
        return any(entry.tokens is not self._main for entry in self._entries)

    def find(self, tokens: "array[int]", salt: str | None) -> Match:
        """The longest kept start of `tokens`, short of the last token, which gives the logits."""
        best, usable, longest = None, 0, 0
        start = tokens[:PAGE_SIZE]
        for entry in self._entries:
            if entry.salt == salt and entry.tokens[:PAGE_SIZE] == start:
                length = entry.state.length
                common = _common(entry.tokens, tokens, min(length, len(tokens) - 1))
                cut = length if common == length else _whole_pages(common)
                longest = max(longest, common)
                if cut > usable and self._table.can_truncate(entry.state, cut):
                    best, usable = entry, cut
        return Match(self._table.fork(best.state, usable) if best else self._table.new(), longest)

    def note_start(
        self,
        tokens: "array[int]",
        salt: str | None,
        state: SequenceState,
        branch_points: Iterable[int] = (),
    ) -> None:
        """A new prompt starts from `state`: what it reused has proved its use, and so have the
        snapshots at its branch points."""
        # Digests outlive entries, or a cache that has dropped everything would never learn better.
        goes_on = any(_digest(tokens, salt, length) == digest for length, digest in self._prompts)
        self._chance += _CHANCE_MEMORY * (goes_on - self._chance)
        is_side = 2 * len(tokens) < len(self._main) and not goes_on
        self._side_requests = self._side_requests + 1 if is_side else 0
        if not 0 < self._side_requests <= _MOST_SIDE_REQUESTS:
            self._main, self._side_requests = tokens, 0
        self.add(tokens, salt, self._table.fork(state, state.length, cached=True), chance=1)
        for length in map(_whole_pages, branch_points):
            if entry := self._entry(tokens, salt, length):
                self.add(tokens, salt, self._table.fork(entry.state, length, cached=True), chance=1)
        if length := _near_end(len(tokens)):
            self._prompts.append((length, _digest(tokens, salt, length)))

    def wanted(
        self, length: int, match: Match, branch_points: Iterable[int] = ()
    ) -> dict[int, float]:
        """Where in a prompt snapshots are worth taking, each with the chance of its use."""
        if not self.enabled:
            return {}
        chance = max(self._chance, _LEAST_CHANCE)
        intervals = (_FIRST_INTERVAL << doublings for doublings in range(length.bit_length()))
        wanted = {
            at: chance * _INTERVAL_WEIGHT for at in intervals if at + _FIRST_INTERVAL < length
        }
        wanted[_near_end(length)] = chance
        if match.common > match.state.length + _LEAST_BRANCH:  # such as a system prompt's end
            wanted[_whole_pages(match.common)] = 1
        return wanted | dict.fromkeys(map(_whole_pages, branch_points), 1)

    def add(
        self,
        tokens: "array[int]",
        salt: str | None,
        state: SequenceState,
        chance: float | None = None,
    ) -> None:
        """Take over a cached fork. `tokens` may grow later, but not change."""
        length = state.length
        if length < PAGE_SIZE or not self.enabled:
            self._table.release(state)
            return
        pools = zip(self._table.pools, state.spans, strict=True)
        size = sum(pool.page_bytes * len(span.pages) for pool, span in pools)
        expires = self._clock + (chance or max(self._chance, _LEAST_CHANCE)) * length / max(1, size)
        if entry := self._entry(tokens, salt, length):
            entry.expires = max(entry.expires, expires)
            entry.tokens = tokens if tokens is self._main else entry.tokens
            self._table.release(state)
            return
        self._entries.append(_Entry(tokens, salt, state, expires))
        if len(self._entries) > _MOST_ENTRIES:
            self.shrink()

    def _entry(self, tokens: "array[int]", salt: str | None, length: int) -> _Entry | None:
        alike = (x for x in self._entries if x.salt == salt and x.state.length == length)
        return next((x for x in alike if x.tokens[:length] == tokens[:length]), None)

    def charge(self, cost: float, spared: Iterable["array[int]"] = ()) -> None:
        """`cost` is in tokens of prefill for each byte. The snapshots of `spared` sequences do not
        pay: their next turn cannot come before they end."""
        self._clock += cost
        running = set(map(id, spared))
        for entry in self._entries:
            entry.expires += cost * (id(entry.tokens) in running)
        for entry in [entry for entry in self._entries if entry.expires < self._clock]:
            self._drop(entry)

    def shrink(self) -> None:
        """Give up what has the least worth left. The last entry goes a quarter at a time."""
        entry = min(self._entries, key=lambda x: (x.tokens is self._main, x.expires))
        self._clock = max(self._clock, min(each.expires for each in self._entries))
        shorter = _whole_pages(entry.state.length * 3 // 4)
        if len(self) == 1 and self._table.can_truncate(entry.state, shorter):
            self.add(entry.tokens, entry.salt, self._table.fork(entry.state, shorter, cached=True))
        self._drop(entry)

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self._table.release(entry.state)


def shared_start(first: "array[int]", second: "array[int]") -> int:
    """The tokens that the second could take from the first, in whole pages."""
    if first[:PAGE_SIZE] != second[:PAGE_SIZE]:
        return 0
    return _whole_pages(_common(first, second, min(len(first), len(second) - 1)))


def _whole_pages(length: int) -> int:
    return length - length % PAGE_SIZE


def _near_end(length: int) -> int:
    """A chat's next turn repeats its prompt, but often not the last few tokens: those that open the
    answer's reasoning, which the template then drops."""
    return max(0, length // PAGE_SIZE - 1) * PAGE_SIZE


def _common(first: "array[int]", second: "array[int]", most: int) -> int:
    differ = np.flatnonzero(np.asarray(first[:most]) != np.asarray(second[:most]))
    return int(differ[0]) if len(differ) else most


def _digest(tokens: "array[int]", salt: str | None, length: int) -> int:
    return xxhash.xxh3_64_intdigest((salt or "").encode() + tokens[:length].tobytes())
