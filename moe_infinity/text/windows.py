"""Tokenize long text a window at a time, as tokenizing takes hundreds of bytes a character.

Windows overlap, and are joined where they agree. Each pair of neighbours in the result is then one
that BPE leaves unmerged, so the tokens are those of the whole text.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from moe_infinity.errors import RequestError

WINDOW = 8192  # characters
MOST_WINDOW_BYTES = 128 << 10
_OVERLAP = 1024
_SPACES, _DIGITS = re.compile(r"\s+"), re.compile(r"\d+")


class _Piece(NamedTuple):
    begin: int
    token: int


def encode_in_windows(wrapped: Any, text: str) -> Iterator[list[int]]:
    """Each window's tokens, without BOS or EOS."""
    start, done, size = 0, 0, WINDOW  # the tokens that begin before `done` have been given
    window, end = _window(wrapped, text, start, size)
    while end < len(text):
        overlap = _OVERLAP * size // WINDOW
        seam, edge = end - overlap // 2, end - overlap // 4
        restart = next((x.begin for x in window if x.begin >= end - overlap), end)
        following, further = _window(wrapped, text, restart, max(WINDOW, 2 * overlap))
        ours, theirs = ([x for x in xs if seam <= x.begin < edge] for xs in (window, following))
        if ours and ours == theirs:
            yield [x.token for x in window if done <= x.begin < seam]
            start, done, size, window, end = restart, seam, WINDOW, following, further
        else:
            size *= 2
            window, end = _window(wrapped, text, start, size)
    yield [x.token for x in window if x.begin >= done]


def _window(wrapped: Any, text: str, start: int, size: int) -> tuple[list[_Piece], int]:
    end = _end(text, start + size)
    part = text[start : min(end, start + MOST_WINDOW_BYTES + 1)]
    if len(part.encode()) > MOST_WINDOW_BYTES:
        raise RequestError(
            f"the prompt cannot be tokenized: it has a run of whitespace, or a word, that does not "
            f"end within {MOST_WINDOW_BYTES} bytes, in {part[:20]!r}..."
        )
    lead = "\0" if start else ""  # which takes the space that SentencePiece puts before a text
    found = wrapped(
        lead + part, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    pairs = zip(found["offset_mapping"], found["input_ids"], strict=True)
    return [_Piece(start - len(lead) + begin, token) for (begin, _), token in pairs], end


def _end(text: str, at: int) -> int:
    """Pre-tokenizers look to the end of whitespace, and some group digits in threes from theirs."""
    spaces, digits = (len(x[0]) if (x := run.match(text, at)) else 0 for run in (_SPACES, _DIGITS))
    return min(len(text), at + spaces + digits % 3)
