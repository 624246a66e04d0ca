"""What the user sees of a server: our stages and messages on the terminal, the rest in a file."""

import contextlib
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO

import platformdirs
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from moe_infinity.errors import ConfigError
from moe_infinity.progress import Advance
from moe_server import logs

_KEPT_FILES = 20
_ADVANCE_SECONDS = 15  # between the lines that stand in for a bar
_TRITON_ERROR = re.compile(r'E\d{4} \S+ \d+ \S+\] "?(.*?)(?:\\n.*|"?)$')
_HARMLESS = "CudaDriverHelper", "unable to create stream"  # on any machine without a GPU


def usual_file() -> Path | None:
    """A new one in the user's folder for logs, where the oldest make way. None without a folder."""
    folder = platformdirs.user_log_path("moe-infinity")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for old in sorted(folder.glob("triton-????????-??????-*.log"))[: 1 - _KEPT_FILES]:
            old.unlink(missing_ok=True)
        if os.access(folder, os.W_OK):
            return folder / f"triton-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    return None


class ServerLog(logging.Handler):
    """It takes the launcher's records too. The terminal gets each record's first line, and the file
    gets whatever the terminal does not. Without a file, that goes to the terminal as well."""

    def __init__(self, path: Path | None = None, *, is_quiet: bool = False) -> None:
        super().__init__()
        self.path, self.is_quiet = path, is_quiet  # only warnings reach a quiet terminal
        self._file: TextIO | None = None
        self._reader: threading.Thread | None = None
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._advanced_at: dict[str, float] = {}
        self._is_starting = False
        self._causes: dict[int, str] = {}  # of a failure; the lowest says it best

    @property
    def pointer(self) -> str:
        """To end a message with."""
        return f" (Triton's log: {self.path})" if self.path else ""

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.path:
                try:
                    file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
                except OSError as error:
                    raise ConfigError(f"cannot write {self.path}: {error.strerror}") from None
                self._file = stack.enter_context(open(file, "w", 1, "utf-8", "backslashreplace"))
            try:
                yield
            finally:
                self._drain()
                self._file = None

    def follow(self, pipe: IO[bytes]) -> None:
        """On a thread, until all of Triton's processes have ended."""
        self._reader = threading.Thread(
            target=self._read, args=(pipe,), name="moe-log", daemon=True
        )
        self._reader.start()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Inside, a terminal has progress bars, and an error is kept for `why_it_failed`."""
        console = Console(stderr=True)
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn()
        bars = Progress(
            *columns,
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        bars.add_task("Loading", total=None)
        self._bars, self._is_starting = bars if console.is_terminal else None, True
        try:
            with self._bars or contextlib.nullcontext():
                yield
        finally:
            self._bars, self._is_starting = None, False

    def why_it_failed(self) -> str:
        """Once Triton has ended without starting."""
        self._drain()
        if ours := self._causes.get(0):
            return ours
        cause = self._causes[min(self._causes)] if self._causes else "it gave no reason"
        return f"tritonserver did not start: {cause:.500}{self.pointer}"

    def _drain(self) -> None:
        if self._reader:
            self._reader.join(2)

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                own, ours = logs.parse(line.decode(errors="replace").rstrip("\n"))
                if own:
                    self._from_triton(own)
                if isinstance(ours, Advance):
                    self._advance(ours)
                elif ours:
                    self.handle(ours)

    def _from_triton(self, line: str) -> None:
        if not any(words in line for words in _HARMLESS):
            error = _TRITON_ERROR.match(line)
            self._causes.setdefault(1 if error else 2, error[1] if error else line)
        self._keep(line) if self.path else self._show(line)

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        first = text.partition("\n")[0]
        is_cause = self._is_starting and first.startswith("error: ")
        if is_cause:
            self._causes.setdefault(0, text.removeprefix("error: "))
        is_shown = not is_cause and (record.levelno > logging.INFO or not self.is_quiet)
        if is_shown:
            self._show(first if self._file else text)
        if text != first or not is_shown:
            self._keep(text)

    def _advance(self, advance: Advance) -> None:
        what, done, total = advance
        if bars := self._bars:
            if what not in self._tasks:
                self._tasks[what] = bars.add_task(what, total=total)
            bars.update(self._tasks[what], completed=done, visible=done < total)
        elif done == total:
            self._advanced_at.pop(what, None)
        elif (now := time.monotonic()) > self._advanced_at.setdefault(what, now) + _ADVANCE_SECONDS:
            self._advanced_at[what] = now
            line = f"{what}: {done / total:.0%}"
            self.handle(logging.makeLogRecord({"levelno": logging.INFO, "msg": line}))

    def _show(self, text: str) -> None:
        """A terminal that has gone must not stop the reading, or the engine would block."""
        with contextlib.suppress(OSError):
            if bars := self._bars:
                bars.console.out(text, highlight=False)
            else:
                sys.stderr.write(text + "\n")

    def _keep(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the disk is full, or the file closed
            if file := self._file:
                file.write(text + "\n")
