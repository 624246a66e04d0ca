"""Whether a server could answer a request: asked by sending it one."""

import threading
import time

from moe_client import Client, ClientError
from moe_client.errors import CANCELLED, NO_MODEL, UNAVAILABLE

PROBE_SECONDS = 5.0
_MOST_FAILURES = 6  # in a row. They are counted and not timed, so a laptop's sleep is just one


class Health:
    """A probe goes through Triton to each model's process and back. It does not wait for a step,
    so a slow one is no failure. Safe to share between threads."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._client = Client(url, timeout=PROBE_SECONDS, api_key=api_key or "")
        self._lock = threading.Lock()
        self._problem: str | None = None
        self._probed_at = -1.0

    def problem(self) -> str | None:
        """Callers who arrive during a probe share it, so they cannot load the server."""
        asked_at = time.monotonic()
        with self._lock:
            if self._probed_at < asked_at:
                self._problem, self._probed_at = self._probe(), time.monotonic()
            return self._problem

    def _probe(self) -> str | None:
        try:
            for model in (models := self._client.models()):
                self._client._probe(model)
        except ClientError as error:
            return str(error)
        return None if models else NO_MODEL

    def close(self) -> None:
        self._client.close()


def _needs_restart(problem: str | None) -> bool:
    """Not if the probe was refused, as under a user's own `--triton-arg`, or no model is loaded."""
    return problem != NO_MODEL and (problem or "").startswith((CANCELLED, UNAVAILABLE))


class Watchdog:
    """Probes on a thread, and has a `verdict` once the server has failed for half a minute."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.verdict: str | None = None
        self._health, self._closed = Health(url, api_key), threading.Event()
        threading.Thread(target=self._watch, name="moe-watchdog", daemon=True).start()

    def _watch(self) -> None:
        failures, took = 0, 0.0
        while failures < _MOST_FAILURES:
            if self._closed.wait(max(0, PROBE_SECONDS - took)):
                break
            start, problem = time.monotonic(), self._health.problem()
            took = time.monotonic() - start
            failures = failures + 1 if _needs_restart(problem) else 0
        else:
            self.verdict = problem
        self._health.close()

    def close(self) -> None:
        self._closed.set()
