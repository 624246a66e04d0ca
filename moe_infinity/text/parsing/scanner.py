"""Match patterns in a text that is still arriving.

Readers are generators, which yield while they wait for more. A match is given only once no later
text could change it, so a reading never depends on how the text was split.
"""

import functools
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import regex

END = "\udfff"  # follows a text that has ended. It is a lone surrogate, which no valid text has.

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


class MalformedError(ValueError):
    """The text has no reading, or several."""


@functools.lru_cache(512)
def _compiled(pattern: str) -> tuple[Any, Any]:
    """And one that matches only in part, wherever trying the first runs into the text's end."""
    return regex.compile(pattern, regex.S), regex.compile(f"(?:{pattern})(?!)", regex.S)


def has(found: Any, group: str) -> bool:
    """Whether a match went through the group, which may be empty."""
    return found.groupdict().get(group) is not None


class Scanner:
    """It moves past each match, or only as far as the match's first group `stop`."""

    def __init__(self) -> None:
        self.text, self.at, self._has_ended = "", 0, False
        self._undecided: dict[str, int] = {}  # where each pattern next needs more text

    def add(self, text: str) -> None:
        self.text += text
        self._has_ended = self.text.endswith(END)
        self._undecided.clear()

    def match(self, pattern: str) -> Reading[Any]:
        """Here. None if there is none."""
        whole, in_part = _compiled(pattern)
        while not self._has_ended and in_part.match(self.text, self.at, partial=True):
            yield
        return self._passed(whole.match(self.text, self.at))

    def expect(self, pattern: str) -> Reading[Any]:
        if not (found := (yield from self.match(pattern))):
            raise MalformedError()
        return found

    def until(self, pattern: str, sink: Sink) -> Reading[Any]:
        """The next match, of a pattern that takes END. The text before it goes to `sink`."""
        while True:
            found, safe = _compiled(pattern)[0].search(self.text, self.at), self._decided(pattern)
            end = min(safe, found.start()) if found else safe
            text, self.at = self.text[self.at : end], end
            if text:
                sink(text)
            if found and end < safe:
                return self._passed(found)
            yield

    def _decided(self, pattern: str) -> int:
        if self._has_ended:
            return len(self.text)
        if self._undecided.get(pattern, -1) < self.at:
            found = _compiled(pattern)[1].search(self.text, self.at, partial=True)
            self._undecided[pattern] = found.start() if found else len(self.text)
        return self._undecided[pattern]

    def _passed(self, found: Any) -> Any:
        if found:
            stops = found.starts("stop") if "stop" in found.re.groupindex else ()
            self.at = min(*stops, found.end(), len(self.text) - self._has_ended)
        return found
