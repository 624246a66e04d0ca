"""Run what a request or a checkpoint could make endless in a child process, under kernel limits.

In a thread, a template would hold the GIL that the engine needs, and nothing could stop a grammar
that overflows the stack.
"""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import psutil

from moe_infinity.errors import MemoryLimitError, OverloadedError, RequestError
from moe_infinity.memory.units import MIB, mib

MOST_SECONDS = 10  # of CPU time, which a busy or a suspended machine does not use up
# A job that runs out of one is run again with the next. The budget's margin holds the shared
# worker with the first; anything more is reserved.
_ALLOWANCES = [size * MIB for size in (8, 20, 44, 96, 192)]
_WORKER_BYTES = 24 * MIB
_PATIENCE_SECONDS = 0.25  # with the shared worker, before a job gets one of its own
# One heap that shrinks only when it is told to, so that its size is the job's peak.
_MALLOC = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


class Growing(Protocol):
    """As an engine's."""

    def __call__(
        self, size: int, what: str, *, keeps: bool = False
    ) -> AbstractContextManager[object]: ...


def unbudgeted(size: int, what: str, *, keeps: bool = False) -> AbstractContextManager[object]:
    return contextlib.nullcontext()


class JobError(RequestError):
    """What a job has raised."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class _Worker:
    """Its process starts with its first job, and again after a job has killed it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, header: bytes, payload: bytes) -> dict[str, Any]:
        """The reply; or its `status`, if it has died. Either has the `seconds` that it took."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = _start()
        process, usage = self._process, psutil.Process(self._process.pid)
        assert process.stdin
        assert process.stdout
        before = sum(usage.cpu_times()[:2])
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.writelines((header, b"\n", payload, b"\n"))
                process.stdin.flush()
            line = process.stdout.readline()
        except BaseException:
            self.close()
            raise
        spent = {"seconds": sum(usage.cpu_times()[:2]) - before}
        return spent | (json.loads(line) if line.endswith(b"\n") else {"status": process.wait()})

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    """As a script, since importing this package would load torch."""
    return subprocess.Popen(
        [sys.executable, "-SP", Path(__file__).with_name("sandboxed.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | _MALLOC | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )


_shared, _sharing = _Worker(), threading.Lock()
atexit.register(_shared.close)


class Sandbox:
    """One request's jobs, which share its time."""

    def __init__(self, subject: str, growing: Growing) -> None:
        self._subject, self._growing, self._seconds = subject, growing, float(MOST_SECONDS)
        self.peak_bytes = 0  # of the last job

    def run(self, job: str, *arguments: Any) -> Any:
        """`job` names a function in sandboxed.py. What goes in and comes out is JSON."""
        try:
            payload = json.dumps(arguments, ensure_ascii=False).encode(errors="surrogatepass")
        except TypeError as error:
            raise RequestError(f"{self._subject} can be given only JSON: {error}") from None
        for memory in [x for x in _ALLOWANCES if x > 8 * len(payload)] or _ALLOWANCES[-1:]:
            header = json.dumps([job, max(self._seconds, 0.001), memory]).encode()
            with self._worker(memory) as worker:
                reply = worker.ask(header, payload)
            self._seconds -= reply["seconds"]
            if reply.get("status") != -signal.SIGABRT:
                break
        if "status" in reply:
            raise self._failure(reply["status"])
        if "error" in reply:
            raise JobError(*reply["error"])
        self.peak_bytes = reply["peak_bytes"]
        return reply["value"]

    @contextlib.contextmanager
    def _worker(self, memory: int) -> Iterator[_Worker]:
        with contextlib.ExitStack() as stack:
            if memory > _ALLOWANCES[0]:
                stack.enter_context(self._growing(memory, self._subject))
            if not _sharing.acquire(timeout=_PATIENCE_SECONDS):
                try:
                    stack.enter_context(self._growing(_WORKER_BYTES, self._subject))
                except (MemoryLimitError, OverloadedError):
                    _sharing.acquire()
                else:
                    yield stack.enter_context(contextlib.closing(_Worker()))
                    return
            stack.callback(_sharing.release)
            yield _shared

    def _failure(self, status: int) -> Exception:
        causes = {
            -signal.SIGPROF: f"takes more than {MOST_SECONDS} s of CPU time",
            -signal.SIGABRT: f"takes more than {mib(_ALLOWANCES[-1])} of memory",
            -signal.SIGSEGV: "is nested too deeply",
        }
        if status in causes:
            return RequestError(f"{self._subject} {causes[status]}")
        return ChildProcessError(f"the process for {self._subject} ended with status {status}")
