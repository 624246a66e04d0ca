"""Find where an agent's next session is likely to part from this one.

A recurrent or sliding state cannot be cut back, so it is saved at those places on the way.
"""

import datetime
import itertools
from collections.abc import Iterator

import regex

from moe_infinity.text.conversation import Conversation, Message
from moe_infinity.text.tokenizer import Tokenizer

_LEAST_CHARACTERS = 1024  # before the first place
_LEAST_APART = 32
_FIRST_TURNS = 4  # after the system's, among which the task is
_SAMPLE = 200  # characters by which a message is found in the rendered text
_DIRECTORY = regex.compile(r"(?:[Dd]irectory: ?|<cwd>)(/[^\n<]{1,200})")


def branch_points(conversation: Conversation, text: str, tokenizer: Tokenizer) -> list[int]:
    """In tokens of the rendered `text`. Each may be a few early."""
    places = list(_starts(conversation.messages, text, tokenizer))
    places += _circumstances(text, max(places, default=0))
    points, count, start = [], 0, 0
    for place in sorted(places):
        if place >= max(_LEAST_CHARACTERS, start + _LEAST_APART):
            count += tokenizer.count(text[start:place]) - 1  # the last token may join the next
            points.append(count)
            start = place
    return points


def _circumstances(text: str, end: int) -> Iterator[int]:
    """Before `end`: the paragraph with the date, and the first mention of the working directory,
    in which agents may write dashes for slashes."""
    if (dated := text.rfind(str(datetime.date.today().year), 0, end)) >= 0:
        yield text.rfind("\n\n", 0, dated)
    if end >= _LEAST_CHARACTERS and (directory := _DIRECTORY.search(text)):
        words = regex.findall(r"[^\W_]+", directory[1])
        if mention := regex.search(r"[/-]" + r"[\W_]{1,3}".join(words), text, endpos=end):
            yield mention.start()


def _starts(messages: list[Message], text: str, tokenizer: Tokenizer) -> Iterator[int]:
    """Of the system prompt, as tools may come before it; of the first message; and of the task,
    which is the last thing that the user says before the work begins."""
    systems = len(list(itertools.takewhile(lambda x: x.role in ("system", "developer"), messages)))
    first = list(
        itertools.takewhile(lambda x: not x.tool_calls, messages[: systems + _FIRST_TURNS])
    )
    task = max((at for at, message in enumerate(first) if message.role == "user"), default=None)
    end = 0
    for at, message in enumerate(first):
        content = message.content.strip()
        if content and (start := text.find(tokenizer.guard(content[:_SAMPLE]), end)) >= 0:
            end = start + len(content)
            if at in (0, systems):
                yield start
            if at == task:
                yield max(start, end - len(message.last_part.rstrip()))
