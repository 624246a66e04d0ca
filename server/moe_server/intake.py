"""From a request in Triton to a request in the engine, and its answers back."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from moe_infinity.engine.engine import Engine
from moe_infinity.engine.request import Request
from moe_infinity.errors import OverloadedError
from moe_infinity.text.frontend import Frontend
from moe_server import backend
from moe_server.activity import Activity
from moe_server.call import PROMPT_INPUTS, Call
from moe_server.metrics import Metrics
from moe_server.request_log import log_end, log_refusal
from moe_server.responses import Responses, report, tokenized
from moe_server.status import status
from moe_server.vitals import Vitals

_MOST_UNPREPARED_BYTES = 4 << 20  # in a lane


class _Lane:
    """Requests that wait to be prepared. It has two threads, so one slow request holds up none."""

    def __init__(self, name: str, most_waiting: int) -> None:
        self._threads, self._most_waiting = ThreadPoolExecutor(2, name), most_waiting
        self._sizes: dict[object, int] = {}

    def submit(self, work: Callable[[], None], size: int) -> None:
        sizes = list(self._sizes.values())
        if sum(sizes) > _MOST_UNPREPARED_BYTES or len(sizes) >= self._most_waiting:
            raise OverloadedError(f"{len(sizes)} prompts are being read; try again later")
        self._sizes[work] = size
        self._threads.submit(work).add_done_callback(lambda _: self._sizes.pop(work))

    def close(self) -> None:
        self._threads.shutdown()


class Intake:
    """Chats and grammars are prepared on other threads, and long requests on yet others."""

    def __init__(
        self,
        model: str,
        engine: Engine,
        frontend: Frontend,
        metrics: Metrics,
        vitals: Vitals,
        activity: Activity,
    ) -> None:
        self._engine, self._frontend, self._metrics = engine, frontend, metrics
        self._model, self._vitals, self._activity = model, vitals, activity
        self._defaults = engine.model.generator.sampling_defaults
        self._unary_calls: dict[str, threading.Event] = {}  # set to cancel
        self._short = _Lane("moe-prepare", 2 * engine.limits.most_waiting)
        self._long = _Lane("moe-prepare-long", 2 * engine.limits.most_waiting)

    def accept(self, request: Any) -> None:
        """The request is answered or failed, sooner or later."""
        name, sender = request.request_id(), request.get_response_sender()
        self._or_fail(name, sender, lambda: self._accept(request, name, sender))

    def _or_fail(
        self, name: str, sender: Any, work: Callable[[], None], size: int | None = None
    ) -> None:
        try:
            work()
        except Exception as error:
            self._unary_calls.pop(name, None)
            self._metrics.refused(error)
            log_refusal(self._model, error, size)
            _fail(name, sender, error)

    def _accept(self, request: Any, name: str, sender: Any) -> None:
        cancelled = threading.Event()
        if name.startswith(backend.UNARY_CALL):
            if all(backend.tensor(request, prompt) is None for prompt in PROMPT_INPUTS):
                self._unary_calls.get(name, cancelled).set()
                backend.respond(sender, {}, final=True)
                return
            # This acknowledgement frees the caller's thread, and says what fills short rows.
            filler = np.array([self._engine.eos_tokens[:1] or [0]], dtype=np.int32)
            backend.respond(sender, {"output_ids": filler}, final=False)
            self._unary_calls[name] = cancelled
        self._vitals.check()
        call = Call.read(request, self._engine.limits)
        if call.options.status_only:
            backend.respond(
                sender, report([[0]], [status(self._engine, self._activity)]), final=True
            )
            return
        if not call.options.tokenize_only:
            self._engine.check_room()
        deadline = time.monotonic() + request.timeout() / 1e6 if request.timeout() else None

        def submit() -> None:
            self._submit(call, name, sender, cancelled, deadline)

        if call.is_quick:
            self._or_fail(name, sender, submit, call.size)
        else:
            lane = self._long if call.is_long else self._short
            lane.submit(lambda: self._or_fail(name, sender, submit, call.size), call.size)

    def _submit(
        self, call: Call, name: str, sender: Any, cancelled: threading.Event, deadline: float | None
    ) -> None:
        if call.options.tokenize_only:
            backend.respond(sender, tokenized(call, self._frontend), final=True)
            return
        prepared = call.prepare(self._frontend, self._defaults)
        responses = Responses(call, prepared, self._frontend)

        def on_progress(progress: Request) -> None:
            if progress.done:
                self._unary_calls.pop(name, None)
                self._metrics.finished(progress)
                log_end(self._model, progress)
            if progress.error is not None:
                _fail(name, sender, progress.error)
            elif outputs := responses.due(progress):
                backend.respond(sender, outputs, final=progress.done)

        self._engine.submit(
            Request(
                [each.prompt for each in prepared],
                on_progress,
                is_cancelled=lambda: cancelled.is_set() or sender.is_cancelled(),
                deadline=deadline,
                keep_logits="logits" in call.wanted,
                streams=call.streams,
                reports_prefill=call.streams and call.options.return_progress,
            )
        )

    def close(self) -> None:
        self._short.close()
        self._long.close()


def _fail(name: str, sender: Any, error: Exception) -> None:
    if name.startswith(backend.UNARY_CALL):
        # Between models, Triton 2.51 loses an error that follows a response, so it goes as data.
        words = np.array([[word.encode() for word in backend.describe(error)]], dtype=np.object_)
        backend.respond(sender, {"text_output": words}, final=True)
    else:
        backend.fail(sender, *backend.describe(error))
