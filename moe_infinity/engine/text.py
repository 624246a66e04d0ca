"""Turn tokens into text as they come, releasing only what can no longer change."""

import bisect
from collections.abc import Callable, Iterable, Sequence

Decode = Callable[[list[int]], str]
# Takes text as it comes, and whether that is the last. Gives it back in parts, each with whether
# stop strings apply to it.
Split = Callable[[str, bool], Iterable[tuple[str, bool]]]

_INCOMPLETE = "\ufffd"  # what a decoder makes of part of a character
_CONTEXT = 6  # prompt tokens that decide how the answer's first one is spelled
_MOST_UNSETTLED = 32  # tokens that are decoded again with each new one


class StopStrings:
    """A character costs two calls into C, however many and long the strings are."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._longest = tuple(sorted(stops)), max(map(len, stops), default=0)

    def find(self, text: str, seen: int) -> tuple[int, str] | None:
        """The first that ends past the `seen` characters, and where it begins."""
        if not any(text.endswith(self._stops, 0, end) for end in range(len(text), seen, -1)):
            return None
        starts = ((text.find(x, max(0, seen - len(x) + 1)), x) for x in self._stops)
        return min((at, stop) for at, stop in starts if at >= 0)

    def safe_length(self, text: str) -> int:
        """Of the start that cannot turn out to be part of one."""
        for at in range(max(0, len(text) - self._longest), len(text)):
            following = bisect.bisect_right(self._stops, rest := text[at:])
            if following < len(self._stops) and self._stops[following].startswith(rest):
                return at
        return len(text)


class TextStream:
    """`text` only grows, and never holds half a character or any part of a stop string.

    A token's text depends on its neighbours, so each is decoded after the ones before it and the
    difference is taken.
    """

    def __init__(
        self,
        decode: Decode,
        prompt: Sequence[int],
        stops: Sequence[str],
        shows_stop: bool = False,
        split: Split | None = None,
    ) -> None:
        self.text = ""
        self.stopped_by: str | None = None
        self._decode, self._shows_stop = decode, shows_stop
        self._stops, self._has_stops = StopStrings(stops), bool(stops)
        self._split = split or (lambda text, _: [(text, True)])
        self._held = ""  # decoded, but it may turn out to begin a stop string
        start = max(0, len(prompt) - _CONTEXT)
        for _ in range(3):  # begin on a whole character
            if start and decode(list(prompt[start:])).startswith(_INCOMPLETE):
                start -= 1
        self._context, self._fresh = list(prompt[start:]), list[int]()
        self._taken = 0  # characters of the fresh tokens' text

    def push(self, token: int, *, may_stop: bool = True) -> bool:
        """Returns whether a stop string has appeared. If so, `text` is complete."""
        self._fresh.append(token)
        piece, taken = self._fresh_text(), self._taken
        end = self._taken = max(taken, len(piece.rstrip(_INCOMPLETE)))
        if piece and end >= len(piece):
            self._context, self._fresh, self._taken = self._fresh, [], 0
        elif len(self._fresh) > _MOST_UNSETTLED and not piece:
            self._fresh.pop()
        elif len(self._fresh) > _MOST_UNSETTLED:  # only the last character can still be completed
            end, self._context, self._fresh = len(piece) - 1, [], self._fresh[-4:]
            self._taken = max(0, len(self._fresh_text()) - 1)
        self._add(piece[taken:end], may_stop, last=False)
        return self.stopped_by is not None

    def finish(self, *, may_stop: bool = True) -> None:
        if self.stopped_by is None:
            self._add(self._fresh_text()[self._taken :], may_stop, last=True)
        self.text, self._held, self._fresh = self.text + self._held, "", []

    def _fresh_text(self) -> str:
        return self._decode(self._context + self._fresh)[len(self._decode(self._context)) :]

    def _add(self, text: str, may_stop: bool, last: bool) -> None:
        if not self._has_stops:
            self.text += text
            return
        for part, is_watched in self._split(text, last):
            pending = self._held + part
            if is_watched and may_stop and (found := self._stops.find(pending, len(self._held))):
                at, self.stopped_by = found
                self.text += pending[:at] + self.stopped_by * self._shows_stop
                self._held = ""
                return
            safe = self._stops.safe_length(pending) if is_watched else len(pending)
            self.text, self._held = self.text + pending[:safe], pending[safe:]
