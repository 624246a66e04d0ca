"""Tell an engine that is stuck from one that is slow, inside its own process."""

import contextlib
import time

from moe_infinity.engine.engine import Engine
from moe_infinity.errors import StoppedError

LOOK_SECONDS = 0.25
_STUCK_SECONDS = 60  # far longer than one read of a disk, which is the most that a step waits for


class Vitals:
    """A step may take an hour, but its thread computes all the while, between short waits. Its
    one long wait is for a checkpoint that was touched, and is being read again."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._clock = engine, time.pthread_getcpuclockid(engine.thread_id)
        self._progress: object = None
        self._still_for = 0.0

    def look(self) -> None:
        """Call this every LOOK_SECONDS. Looks are counted, so a laptop's sleep adds nothing."""
        with contextlib.suppress(OSError):  # the thread has ended
            now = time.clock_gettime_ns(self._clock), self._engine.model.origin.bytes_checked
            before, self._progress = self._progress, now
            is_still = self._engine.has_work and self._progress == before
            self._still_for = self._still_for + LOOK_SECONDS if is_still else 0

    def check(self) -> None:
        """Raise if a request would get no answer."""
        self._engine.check_running()
        if self._still_for >= _STUCK_SECONDS:
            raise StoppedError(f"the engine has been stuck for {self._still_for:.0f} seconds")
