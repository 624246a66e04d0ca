"""The decoupled Triton model, which holds the engine."""

import gc
import json
import logging
import os
import threading
import time
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton

from moe_client.names import STREAM_SUFFIX
from moe_converter.repository import read_parameters
from moe_infinity.checkpoint.locate import locate
from moe_infinity.config import Config
from moe_infinity.engine.engine import Engine
from moe_infinity.errors import MoEError
from moe_infinity.loading.load import load_checkpoint
from moe_infinity.text.frontend import Frontend, end_tokens
from moe_infinity.text.tokenizer import Tokenizer
from moe_server import backend, lifetime
from moe_server.activity import Activity
from moe_server.followers import Followers
from moe_server.intake import Intake
from moe_server.logs import send_logs
from moe_server.metrics import Metrics
from moe_server.neighbours import with_its_share
from moe_server.vitals import LOOK_SECONDS, Vitals

log = logging.getLogger(__name__)


class StreamModel:
    """`execute` only queues requests. The output thread answers them, each through its sender."""

    def initialize(self, args: dict[str, str]) -> None:
        send_logs()
        lifetime.die_with_parent()
        self._name, self._version = args["model_name"], args["model_version"]
        try:
            parameters = read_parameters(json.loads(args["model_config"]))
            config = Config.parse(json.loads(parameters["config"]))
            config = with_its_share(config, Path(args["model_repository"]))
            checkpoint = locate(
                parameters["checkpoint"], config.revision, with_code=config.trust_remote_code
            )
            self._followers = Followers(parameters["checkpoint"], config)
            log.info("Loading %s", checkpoint.name)
            # The tokenizer comes first, so that the memory budget counts it.
            tokenizer = Tokenizer.load(checkpoint, config)
            model = load_checkpoint(checkpoint, config, prefer_store=True)
        except MoEError as error:
            log.error("error: %s", error)
            raise triton.TritonModelException(str(error)) from None
        # The launcher notices at once a process that is gone.
        self._engine = Engine(model, lambda: os._exit(1), end_tokens(tokenizer))
        gc.freeze()  # a full collection of what was loaded would stall every stream
        self._metrics = Metrics(self._name, self._version)
        frontend = Frontend(
            tokenizer, self._engine.limits, self._engine.eos_tokens, self._engine.growing
        )
        self._vitals = Vitals(self._engine)
        name = config.served_model_name or self._name.removesuffix(STREAM_SUFFIX).split("--")[-1]
        self._activity = Activity(name, self._engine.stats(), time.monotonic())
        self._intake = Intake(
            name, self._engine, frontend, self._metrics, self._vitals, self._activity
        )
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="moe-watcher", daemon=True)
        self._watcher.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._intake.accept(request)

    def is_ready(self) -> bool:
        """A current Triton asks."""
        return not (self._engine.is_stopped or self._followers.any_died())

    def _watch(self) -> None:
        """Triton calls `finalize` only once every request is answered, so an unload or a shutdown
        has to be noticed from here."""
        while not self._closing.wait(LOOK_SECONDS):
            self._vitals.look()
            stats = self._engine.stats()
            self._metrics.publish(stats)
            self._activity.look(stats, self._engine.prefills.current(), time.monotonic())
            is_busy = stats["running"] or stats["waiting"]
            if is_busy and (
                lifetime.is_stopping() or not backend.is_served(self._name, self._version)
            ):
                self._engine.stop()
            if self._followers.any_died() and not is_busy:
                log.error("error: a rank has died")
                os._exit(1)

    def finalize(self) -> None:
        self._closing.set()
        self._watcher.join()
        self._intake.close()
        self._engine.close()
        self._followers.close()
        del self._intake, self._metrics
