"""The step loop, on a thread of its own. Servers only adapt it."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from moe_infinity.engine.batching import choose_batching
from moe_infinity.engine.continuous import ContinuousBatching
from moe_infinity.engine.limits import Limits
from moe_infinity.engine.output import Failure, Output
from moe_infinity.engine.prefill import PrefillWatch
from moe_infinity.engine.request import Completion, Request, Token
from moe_infinity.engine.sequence import Sequence
from moe_infinity.errors import (
    CancelledError,
    CheckpointChangedError,
    OverloadedError,
    RequestError,
    StoppedError,
    StorageError,
)
from moe_infinity.kernels import native
from moe_infinity.loading.model import LoadedModel
from moe_infinity.memory.units import MIB

log = logging.getLogger(__name__)

_WATCH_SECONDS = 1
_STEP_BYTES = 16 * MIB  # that another thread must leave to the steps


class Engine:
    """Takes the model over. Every request that `submit` accepts is answered or failed."""

    def __init__(
        self,
        model: LoadedModel,
        on_crash: Callable[[], None] = lambda: None,
        end_tokens: Iterable[int] = (),
    ) -> None:
        """`end_tokens` end an answer, beside those that the model's configs name."""
        self.model, self._on_crash = model, on_crash
        config, shapes = model.config, model.plan.shapes
        named, vocabulary = (*model.generator.end_tokens, *end_tokens), shapes.vocabulary
        self.eos_tokens = [token for token in dict.fromkeys(named) if 0 <= token < vocabulary]
        self._continues_prompt = not shapes.encoder_decoder
        self._ranks, self._traces = model.generator.ranks, model.generator.history.traces
        choice = choose_batching(model)
        self._batching, self.batching, context = choice.batching, choice.description, choice.context
        self.limits = Limits(
            vocabulary,
            context,
            config.max_batch_size,
            max_input_len=min(config.max_input_len or context, context - 1),
            max_output_len=min(config.max_output_len or context, context - 1),
            scores_prompts=isinstance(choice.batching, ContinuousBatching),
        )
        log.info("Serving with %s; up to %d tokens a sequence", self.batching, context)
        self._request_memory = choice.request_memory
        self._changed = threading.Condition()
        self._arrivals: dict[Request, list[Sequence]] = {}
        self._open: dict[Request, list[Sequence]] = {}
        self._growth: list[tuple[int, int]] = []  # of the process, for the budget to expect
        self._stopped: Exception | None = None
        self._counts = dict.fromkeys(("steps", "prompt_tokens"), 0)
        self._output = Output()
        may_drop = self._reason_to_drop if self._ranks.size == 1 else None  # ranks stay in step
        self.prefills = PrefillWatch(model.pager, self._output.post, may_drop)
        self._thread = threading.Thread(target=self._serve, name="moe-engine", daemon=True)
        native.release_threads()
        self._thread.start()

    def submit(self, request: Request) -> None:
        """From any thread. Raises, and never calls back, if the request is refused."""
        self.limits.check_size(request.prompts)
        self.check_room()
        sequences, size = [], self._request_memory.check(request)
        for prompt in request.prompts:
            if prompt.params.stop and prompt.decode is None:
                raise RequestError("`stop` needs a tokenizer, and this checkpoint has none")
            new = self.limits.new_tokens(prompt)
            for choice in range(prompt.params.n):
                completion = Completion(prompt, self._continues_prompt)
                request.completions.append(completion)
                sequences.append(
                    Sequence(request, completion, prompt, choice, new, self.eos_tokens)
                )
        with self._changed:
            self.check_room()
            self._request_memory.add(request, size)
            self._arrivals[request] = sequences
            self._counts["prompt_tokens"] += sum(len(prompt.tokens) for prompt in request.prompts)
            self._changed.notify_all()

    @contextlib.contextmanager
    def growing(self, size: int, what: str, *, keeps: bool = False) -> Iterator[None]:
        """From another thread. Inside, it may take so much memory. What it `keeps` comes back only
        once the engine is idle, and has measured it."""
        budget = self.model.generator.budget
        with self._changed:
            needed = size + min(size, _STEP_BYTES) + sum(taken for taken, _ in self._growth)
            budget.require(needed, what)
            if needed + self._batching.stats()["kv_bytes"] > budget.available:
                raise OverloadedError(f"running requests leave no memory for {what}; try later")
            self._growth.append((size, size))
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._growth or self._stopped)
        try:
            yield
        finally:
            with self._changed:
                self._growth.append((0 if keeps else -size, -size))

    def check_running(self) -> None:
        if self._stopped is not None:
            raise StoppedError(str(self._stopped))

    def check_room(self) -> None:
        """Raise if a request would be turned away, whatever it asks."""
        with self._changed:  # else arrivals that are being queued count twice
            self.check_running()
            if (queued := self._queued()) >= self.limits.most_waiting:
                raise OverloadedError(f"{queued} sequences are waiting; try again later")

    def _queued(self) -> int:
        """Sequences that will find no place in the next step. A request counts for a batch at
        most, so that one cannot fill the queue."""
        most, batching = self.limits.max_batch_size, self._batching
        waiting = Counter(sequence.request for sequence in batching.waiting.copy())
        arriving = sum(min(len(each), most) for each in list(self._arrivals.values()))
        places = 0 if waiting else most - len(batching.running)
        return sum(min(count, most) for count in waiting.values()) + max(0, arriving - places)

    def _serve(self) -> None:
        try:
            while self._wait_for_work():
                with self.model.running():
                    self._turn_over([])
                    while self._open:
                        self._batching.step(self._report, self.prefills)
                    self._output.wait()
                    self._turn_over([])
                    if not self._open:
                        self._batching.rest()
                self._traces.save_if_due()
            self._ranks.from_first(None)
        except BaseException as error:
            log.exception("The engine has crashed")
            with self._changed:
                self._stopped = StoppedError(f"the engine has crashed: {error}")
                self._changed.notify_all()
            self._ranks.close()
            self._output.post(Failure(r, self._stopped) for r in (*self._open, *self._arrivals))
            self._output.close()
            self._on_crash()

    def _wait_for_work(self) -> bool:
        """Meanwhile a checkpoint that is rewritten stops the engine, so that health says so."""
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self.has_work or self._stopped, _WATCH_SECONDS):
                    return self.has_work
            try:
                self.model.origin.check()
            except CheckpointChangedError as error:
                self.stop(str(error))
            except (OSError, StorageError):
                pass  # a disk may come back, and a request that needs it says what is wrong

    @property
    def has_work(self) -> bool:
        return bool(self._arrivals or self._open or self._growth)

    def _report(self, tokens: list[Token]) -> None:
        self._counts["steps"] += 1
        self._turn_over(tokens)

    def _turn_over(self, tokens: list[Token]) -> None:
        """Between forward passes: take new requests in, let those go that are over, and pass on
        what the step made."""
        with self._changed:
            self._batching.waiting.extend(s for each in self._arrivals.values() for s in each)
            self._open |= self._arrivals
            self._arrivals = {}
            self._request_memory.settle()
            while self._growth:
                self.model.generator.budget.expect(*self._growth.pop(0))
                self._changed.notify_all()
        for request, sequences in self._open.items():
            if isinstance(request.failure, CheckpointChangedError):
                self.stop(str(request.failure))
            if not all(sequence.over for sequence in sequences):
                request.failure = request.failure or self._reason_to_drop(request)
        for sequence in [s for s in (*self._batching.running, *self._batching.waiting) if s.over]:
            self._batching.remove(sequence)
            self.prefills.forget(sequence)
        over = [r for r, sequences in self._open.items() if all(s.over for s in sequences)]
        for request in over:
            del self._open[request]
        self._output.post([*tokens, *(Failure(r, r.failure) for r in over if r.failure)])

    def _reason_to_drop(self, request: Request) -> Exception | None:
        if self._stopped is not None:  # first, as a cancelled prefill may be let finish
            return self._stopped
        if request.deadline is not None and time.monotonic() > request.deadline:
            return CancelledError("the request's deadline has passed")
        if request.is_cancelled():
            return CancelledError("the request was cancelled")
        return None

    def stats(self) -> dict[str, Any]:
        """The model's, and the queue's."""
        counts = self._counts | {"new_tokens": self._output.tokens}
        counts["prefill_tokens"] = int(self.prefills.tokens)
        load = {"waiting": self._queued(), "running": len(self._batching.running)}
        load["request_bytes"] = self._request_memory.held
        return self.model.statistics.read() | self._batching.stats() | load | counts

    @property
    def is_stopped(self) -> bool:
        return self._stopped is not None

    @property
    def thread_id(self) -> int:
        return self._thread.ident or 0

    def stop(self, reason: str = "the model is shutting down") -> None:
        """Take no more requests, and fail the open ones: in a prefill, between two layers."""
        with self._changed:
            self._stopped = self._stopped or StoppedError(reason)
            self._changed.notify_all()

    def release(self) -> None:
        """End, and leave the model open."""
        self.stop()
        self._thread.join()
        self._output.close()

    def close(self) -> None:
        self.release()
        self.model.close()


def follow(model: LoadedModel) -> None:
    """What the ranks after the first run in place of an `Engine`, until rank 0 closes its own."""
    with contextlib.closing(model):
        batching = choose_batching(model).batching
        with model.running():
            while (order := model.generator.ranks.from_first(None)) is not None:
                batching.follow(order)
