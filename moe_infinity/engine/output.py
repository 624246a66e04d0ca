"""The thread that turns tokens into text and calls requests back, so that no step waits for it."""

import logging
import queue
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from moe_infinity.engine.request import Completion, Prefill, Request, Token

log = logging.getLogger(__name__)

_MOST_STEPS_BEHIND = 32  # then the engine waits


@dataclass(frozen=True, slots=True)
class Failure:
    request: Request
    error: Exception


@dataclass(frozen=True, slots=True)
class Prefilled:
    request: Request
    completion: Completion
    prefill: Prefill


News = Token | Failure | Prefilled


class Output:
    """Only this thread changes a request's completions and its `error`."""

    def __init__(self) -> None:
        self.tokens = 0  # delivered; those computed past a stop string do not count
        self._queue = queue.Queue[list[News] | None](_MOST_STEPS_BEHIND)
        self._thread = threading.Thread(target=self._serve, name="moe-output", daemon=True)
        self._thread.start()

    def post(self, news: Iterable[News]) -> None:
        """One step's."""
        if batch := list(news):
            self._queue.put(batch)

    def _serve(self) -> None:
        while self._deliver(self._queue.get()):
            self._queue.task_done()

    def _deliver(self, batch: list[News] | None) -> bool:
        if batch is None:
            return False
        open_before = dict.fromkeys(news.request for news in batch if not news.request.done)
        for news in batch:
            if not news.request.done:
                self._apply(news)
        for request in open_before:
            self._tell(request)
        return True

    def wait(self) -> None:
        """Until all that has been posted is delivered."""
        self._queue.join()

    def _apply(self, news: News) -> None:
        if isinstance(news, Failure):
            news.request.error = news.error
        elif isinstance(news, Prefilled):
            news.completion.prefill = news.prefill
        elif news.completion.finish_reason is None:
            self.tokens += news.id is not None
            try:
                news.completion.add(news)
            except Exception as error:
                news.request.error = news.request.failure = error

    def _tell(self, request: Request) -> None:
        try:
            request.on_progress(request)
        except Exception:
            log.exception("Could not answer a request")
            request.is_cancelled = lambda: True
        request.is_delivered = request.done

    def close(self) -> None:
        """Deliver what has been posted, and end."""
        self._queue.put(None)
        self._thread.join()
