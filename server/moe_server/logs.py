"""How our log gets from Triton's processes to the launcher.

It shares their standard error with Triton's own, so each of our records is one marked line of JSON.
"""

import json
import logging
import os
import time

from moe_converter.options import log_to_stderr, log_with
from moe_infinity import progress
from moe_server import lifetime

_MARK = "\x1emoe "
_ADVANCE_SECONDS = 0.2


def send_logs() -> None:
    """In a process that Triton has started. Without a launcher, they are plain text."""
    if lifetime.scratch() is None:
        log_to_stderr()
    else:
        log_with(sender := _Sender())
        progress.listener = sender.advance


class _Sender(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._advanced_at = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            _send([record.levelno, self.format(record)])
        except OSError:
            self.handleError(record)

    def advance(self, advance: progress.Advance) -> None:
        now = time.monotonic()
        if advance.done == advance.total or now > self._advanced_at + _ADVANCE_SECONDS:
            self._advanced_at = now
            _send(list(advance))


def _send(fields: list[object]) -> None:
    os.write(2, f"{_MARK}{json.dumps(fields)}\n".encode())


def parse(line: str) -> tuple[str, logging.LogRecord | progress.Advance | None]:
    """What is Triton's own of a line, and what is ours."""
    own, mark, ours = line.partition(_MARK)
    try:
        fields = json.loads(ours) if mark else None
    except ValueError:  # two processes have written at once
        return line, None
    match fields:
        case [int(level), str(text)]:
            return own, logging.makeLogRecord({"levelno": level, "msg": text})
        case [str(what), int(done), int(total)]:
            return own, progress.Advance(what, done, total)
    return line, None
