"""The decoupled Triton model, which holds the engine."""

import gc
import json
import logging
import os
import threading
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from moe_converter.options import log_to_stderr
from moe_converter.repository import read_parameters
from moe_infinity.checkpoint.locate import locate
from moe_infinity.config import Config
from moe_infinity.engine.engine import Engine
from moe_infinity.engine.request import Request
from moe_infinity.errors import MoEError
from moe_infinity.loading.load import load_checkpoint
from moe_infinity.text.tokenizer import Tokenizer
from moe_server import backend
from moe_server.call import PROMPT_INPUTS, Call
from moe_server.followers import Followers
from moe_server.metrics import Metrics

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25


class StreamModel:
    """`execute` only queues requests. The output thread answers them, each through its sender."""

    def initialize(self, args: dict[str, str]) -> None:
        log_to_stderr()
        self._name, self._version = args["model_name"], args["model_version"]
        try:
            parameters = read_parameters(json.loads(args["model_config"]))
            config = Config.parse(json.loads(parameters["config"]))
            checkpoint = locate(
                parameters["checkpoint"], config.revision, with_code=config.trust_remote_code
            )
            self._followers = Followers(parameters["checkpoint"], config)
            # The tokenizer comes first, so that the memory budget counts it.
            self._tokenizer = Tokenizer.load(checkpoint, config.trust_remote_code)
            model = load_checkpoint(checkpoint, config, prefer_store=True)
        except MoEError as error:
            log.error("error: %s", error)
            raise triton.TritonModelException(str(error)) from None
        # A process that is gone is noticed by the launcher; one that answers nothing is not.
        self._engine = Engine(model, on_crash=lambda: os._exit(1))
        gc.freeze()  # a full collection of what was loaded would stall every stream
        self._metrics = Metrics(self._name, self._version)
        self._unary_calls: dict[str, threading.Event] = {}  # set to cancel
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="moe-watcher", daemon=True)
        self._watcher.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                self._accept(request, sender)
            except Exception as error:
                self._metrics.refused(error)
                _fail(request.request_id(), sender, error)

    def _accept(self, request: Any, sender: Any) -> None:
        name, cancelled = request.request_id(), threading.Event()
        if name.startswith(backend.UNARY_CALL):
            if all(backend.tensor(request, prompt) is None for prompt in PROMPT_INPUTS):
                self._unary_calls.get(name, cancelled).set()
                backend.respond(sender, {}, final=True)
                return
            # This acknowledgement frees the caller's thread, and says what fills short rows.
            filler = np.array([self._engine.eos_tokens[:1] or [0]], dtype=np.int32)
            backend.respond(sender, {"output_ids": filler}, final=False)
        self._engine.check_room()
        call = Call(request, self._tokenizer, self._engine.limits)

        def on_progress(progress: Request) -> None:
            if progress.done:
                self._unary_calls.pop(name, None)
                self._metrics.finished(progress)
            if progress.error is not None:
                _fail(name, sender, progress.error)
            elif progress.done or (call.streams and call.has_news(progress)):
                backend.respond(sender, call.outputs(progress), final=progress.done)

        submitted = Request(
            call.prompts,
            on_progress,
            is_cancelled=lambda: cancelled.is_set() or sender.is_cancelled(),
            deadline=time.monotonic() + request.timeout() / 1e6 if request.timeout() else None,
            keep_logits=call.wants_logits,
        )
        if name.startswith(backend.UNARY_CALL):
            self._unary_calls[name] = cancelled
        try:
            self._engine.submit(submitted)
        except Exception:
            self._unary_calls.pop(name, None)
            raise

    def _watch(self) -> None:
        """Triton calls `finalize` only once every request is answered, so an unload or a shutdown
        has to be noticed from here."""
        while not self._closing.wait(_WATCH_SECONDS):
            stats = self._engine.stats()
            self._metrics.publish(stats)
            if (stats["running"] or stats["waiting"]) and not self._is_served():
                self._engine.stop()
            if self._followers.any_died() and not (stats["running"] or stats["waiting"]):
                log.error("error: a rank has died")
                os._exit(1)

    def _is_served(self) -> bool:
        try:
            return bool(triton.is_model_ready(self._name, self._version))
        except triton.TritonModelException:
            return False

    def finalize(self) -> None:
        self._closing.set()
        self._watcher.join()
        self._engine.close()
        self._followers.close()
        del self._metrics


def _fail(name: str, sender: Any, error: Exception) -> None:
    if name.startswith(backend.UNARY_CALL):
        # Between models, Triton 2.51 loses an error that follows a response, so it goes as data.
        words = np.array([[word.encode() for word in backend.describe(error)]], dtype=np.object_)
        backend.respond(sender, {"text_output": words}, final=True)
    else:
        backend.fail(sender, *backend.describe(error))
