"""Turn tokens into text as they come, releasing only what can no longer change."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

_INCOMPLETE = "\ufffd"  # what a decoder makes of part of a character
_CONTEXT = 6  # prompt tokens that decide how the answer's first one is spelled


class TextStream:
    """`text` only grows, and never holds half a character or any part of a stop string.

    A token's text depends on its neighbours, so each is decoded after the ones before it and the
    difference is taken.
    """

    def __init__(
        self, decode: Decode, prompt: Sequence[int], stops: Sequence[str], shows_stop: bool = False
    ) -> None:
        self.text = ""
        self.stopped_by: str | None = None
        self._decode, self._stops, self._shows_stop = decode, stops, shows_stop
        self._held = ""  # decoded, but it may turn out to begin a stop string
        start = max(0, len(prompt) - _CONTEXT)
        for _ in range(3):  # begin on a whole character
            if start and decode(list(prompt[start:])).startswith(_INCOMPLETE):
                start -= 1
        self._context, self._fresh = list(prompt[start:]), list[int]()

    def push(self, token: int, *, may_stop: bool = True) -> bool:
        """Returns whether a stop string has appeared. If so, `text` is complete."""
        self._fresh.append(token)
        piece = self._fresh_text()
        whole = piece.rstrip(_INCOMPLETE)
        pending = self._held + whole
        found = [(at, stop) for stop in self._stops if (at := pending.find(stop)) >= 0]
        if found and may_stop:
            at, self.stopped_by = min(found)
            self.text += pending[:at] + self.stopped_by * self._shows_stop
            self._held, self._fresh = "", []
            return True
        if whole == piece and piece:
            self._context, self._fresh = self._fresh, []
            safe = len(pending) - max((_overlap(pending, stop) for stop in self._stops), default=0)
            self.text, self._held = self.text + pending[:safe], pending[safe:]
        return False

    def finish(self) -> None:
        self.text += self._held + self._fresh_text()
        self._held, self._fresh = "", []

    def _fresh_text(self) -> str:
        return self._decode(self._context + self._fresh)[len(self._decode(self._context)) :]


def _overlap(text: str, stop: str) -> int:
    """The length of the longest end of `text` that begins `stop`."""
    sizes = range(min(len(text), len(stop) - 1), 0, -1)
    return next((size for size in sizes if text.endswith(stop[:size])), 0)
