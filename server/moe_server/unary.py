"""The Triton model that passes unary calls to the streaming one. It needs no torch."""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from moe_client.names import PROBE_ID
from moe_converter.repository import read_parameters
from moe_infinity.errors import RequestError, StoppedError
from moe_server import backend, lifetime
from moe_server.companions import load_companions
from moe_server.logs import send_logs
from moe_server.request_log import log_refusal

_WATCH_SECONDS = 0.05
_SECONDS_PER_CALL = 0.01  # each look is a round trip, and steps are longer with more calls too

Outputs = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Ask:
    """A unary request, as the streaming model's inputs."""

    inputs: dict[str, NDArray[Any]]
    new_tokens: int
    outputs: list[str]
    timeout: int  # microseconds, or 0

    @classmethod
    def read(cls, request: Any) -> "Ask":
        ids, lengths, temperatures = (
            np.array(backend.tensor(request, name))
            for name in ("input_ids", "tensor_of_seq_len", "temperature")
        )
        rows, new_tokens = lengths.shape
        if not new_tokens:
            raise RequestError("tensor_of_seq_len is empty: its length is the number of new tokens")
        if temperatures.shape[1] != 1:
            raise RequestError(f"temperature must be one per row; got {list(temperatures.shape)}")
        texts = backend.strings(request, "sampling_parameters") or [request.parameters()] * rows
        options = [
            json.dumps(_options(text, float(temperature), new_tokens)).encode()
            for text, temperature in zip(texts, temperatures[:, 0], strict=True)
        ]
        wants_logits = "logits" in request.requested_output_names()
        inputs = {
            "input_ids": ids,
            "sampling_parameters": np.array(options, dtype=np.object_)[:, None],
            "exclude_input_in_output": np.full((rows, 1), True),
            "return_logits": np.full((rows, 1), wants_logits),
        }
        if (mask := backend.tensor(request, "attention_mask")) is not None:
            inputs["attention_mask"] = mask.copy()
        return cls(
            inputs, new_tokens, ["output_ids", *["logits"] * wants_logits], request.timeout()
        )

    def answer(self, received: Outputs, filler: int) -> Outputs:
        outputs = {name: received[name] for name in self.outputs}
        new = np.full((len(outputs["output_ids"]), self.new_tokens), filler, dtype=np.int32)
        for row, tokens in zip(new, outputs["output_ids"], strict=True):
            row[: np.count_nonzero(tokens >= 0)] = tokens[tokens >= 0]
        return outputs | {"output_ids": np.concatenate([self.inputs["input_ids"], new], axis=1)}


def _options(text: str, temperature: float, new_tokens: int) -> dict[str, Any]:
    if not temperature >= 0:
        raise RequestError(f"temperature must be 0 or more; got {temperature}")
    options = {"temperature": temperature} | backend.json_object(text, "sampling_parameters")
    for name, only in (("max_tokens", new_tokens), ("n", 1), ("stream", False)):
        if options.get(name) not in (None, only, str(only)):
            raise RequestError(f"{name} can only be {only} here, where the tensors fix the shape")
    return options | {"max_tokens": new_tokens}


def _outputs_of(responses: Iterator[Any]) -> Iterator[Outputs]:
    for response in responses:
        if response.has_error():
            raise StoppedError(response.error().message())
        if tensors := response.output_tensors():
            yield {tensor.name(): tensor.as_numpy().copy() for tensor in tensors}


def _outlast_cleanup(sender: Any) -> None:
    """Triton 24.10 lets go of a finished call's responses on a thread of its own, without the GIL,
    which corrupts the heap unless Python still holds them. That thread works in order, so it is
    done once it has answered a question. A cancelled request no longer asks it."""
    if sender.is_cancelled():
        time.sleep(1)


class UnaryModel:
    """Each accepted call waits for its answer on a thread. The engine's queue bounds how many."""

    def initialize(self, args: dict[str, str]) -> None:
        send_logs()
        lifetime.die_with_parent()
        self._name = args["model_name"]
        self._stream_model = read_parameters(json.loads(args["model_config"]))["stream_model"]
        load_companions(self._name, Path(args["model_repository"]).parent)
        self._open: dict[str, tuple[Any, Any]] = {}  # each uncancelled call's sender and responses
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="moe-watcher", daemon=True)
        self._watcher.start()

    def is_ready(self) -> bool:
        """A current Triton asks."""
        return backend.is_served(self._stream_model)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender, name = request.get_response_sender(), backend.UNARY_CALL + uuid.uuid4().hex
            try:
                ask = self._read(request)
                responses = self._call(name, ask.inputs, [*ask.outputs, "text_output"], ask.timeout)
            except Exception as error:
                backend.fail(sender, *backend.describe(error))
                continue
            with self._lock:
                self._open[name] = sender, responses
            threading.Thread(target=self._relay, args=(name, ask, responses, sender)).start()

    def _read(self, request: Any) -> Ask:
        try:
            return Ask.read(request)
        except RequestError as error:
            if request.request_id() != PROBE_ID:
                log_refusal(self._name, error)
            raise

    def _call(
        self, name: str, inputs: dict[str, NDArray[Any]], outputs: list[str], timeout: int = 0
    ) -> Iterator[Any]:
        """Returns with the first response, which the streaming model sends at once."""
        request = triton.InferenceRequest(
            request_id=name,
            model_name=self._stream_model,
            inputs=backend.tensors(inputs),
            requested_output_names=outputs,
            timeout=timeout,
        )
        try:
            responses: Iterator[Any] = request.exec(decoupled=True)
        except triton.TritonModelException as error:
            raise StoppedError(str(error)) from None
        return responses

    def _relay(self, name: str, ask: Ask, responses: Iterator[Any], sender: Any) -> None:
        try:
            try:
                acknowledgement, answer = _outputs_of(responses)
            finally:
                with self._lock:
                    self._open.pop(name, None)
                _outlast_cleanup(sender)
            if "output_ids" in answer:
                backend.respond(
                    sender, ask.answer(answer, acknowledgement["output_ids"].item()), final=True
                )
            else:
                backend.fail(sender, *(word.decode() for word in answer["text_output"][0]))
        except Exception as error:
            backend.fail(sender, *backend.describe(error))

    def _watch(self) -> None:
        """Triton 24.10 cannot cancel a call between models, so there a second call with its id
        does."""
        while not self._closing.wait(max(_WATCH_SECONDS, _SECONDS_PER_CALL * len(self._open))):
            with self._lock:
                names = [name for name, (sender, _) in self._open.items() if sender.is_cancelled()]
                left = {name: self._open.pop(name)[1] for name in names}
            for name, responses in left.items():
                with contextlib.suppress(StoppedError, triton.TritonModelException):
                    if hasattr(responses, "cancel"):
                        responses.cancel()
                    else:
                        list(self._call(name, {"stream": np.full((1, 1), False)}, ["output_ids"]))

    def finalize(self) -> None:
        self._closing.set()
        self._watcher.join()
