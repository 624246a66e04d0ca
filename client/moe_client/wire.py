"""The streaming model's gRPC messages, for both clients."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tritonclient.grpc import InferResult, service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

# How an error's message starts.
INVALID = "invalid request: "
OVERLOADED = "overloaded: "
UNAVAILABLE = "unavailable: "
CANCELLED = "cancelled: "
UNKNOWN_MODEL = "unknown model: "
NO_CHAT_TEMPLATE = "this checkpoint has no chat template"

STREAM_SUFFIX = "--stream"

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]  # text, token ids, or chat messages


class ClientError(Exception):
    """The server could not be reached, or did not answer. The message is one line."""


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    text: str
    logprob: float
    rank: int


@dataclass(frozen=True)
class Completion:
    """A whole answer or, when streaming, its next piece."""

    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop" or "length", with the last piece
    prompt_tokens: int
    index: int = 0  # which of `n` choices
    logprobs: list[list[TokenLogprob]] | None = None  # for each token: its own, then the top ones


@dataclass(frozen=True)
class ServedModel:
    name: str  # in Triton, without the suffix
    checkpoint: str

    @property
    def public_name(self) -> str:
        """The hub name, if it has one: a server's paths are not for its clients."""
        return self.name if os.path.isabs(self.checkpoint) else self.checkpoint


def stream_models(index: Any) -> list[str]:
    return [m.name for m in index.models if m.name.endswith(STREAM_SUFFIX) and m.state == "READY"]


def served_model(config: Any) -> ServedModel:
    checkpoint = config.parameters["checkpoint"].string_value
    return ServedModel(config.name.removesuffix(STREAM_SUFFIX), checkpoint)


def pick_model(served: Sequence[ServedModel], wanted: str | None) -> ServedModel:
    """By the checkpoint's name or Triton's; with no name, the only one."""
    if not served:
        raise ClientError(f"{UNAVAILABLE}the server has no model ready")
    found = [m for m in served if wanted in (None, m.name, m.name + STREAM_SUFFIX, m.checkpoint)]
    if len(found) != 1:
        names = ", ".join(model.public_name for model in served)
        asked = "name one" if wanted is None else repr(wanted)
        raise ClientError(f"{UNKNOWN_MODEL}{asked}; the server has {names}")
    return found[0]


def build_request(
    model: ServedModel, prompts: Sequence[Prompt], parameters: Mapping[str, Any], stream: bool
) -> Any:
    flags = {
        "stream": stream,
        "exclude_input_in_output": True,
        "return_finish_reason": True,
        "return_num_input_tokens": True,
        "return_logprobs": parameters.get("logprobs") is not None,
    }
    inputs = _prompt_inputs(prompts)
    inputs["sampling_parameters"] = _strings([json.dumps(parameters)] * len(prompts))
    inputs |= {name: np.full((len(prompts), 1), value) for name, value in flags.items()}
    request = service_pb2.ModelInferRequest(model_name=model.name + STREAM_SUFFIX)
    for name, array in inputs.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        data = serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()
        request.raw_input_contents.append(data)
    return request


def _prompt_inputs(prompts: Sequence[Any]) -> dict[str, Any]:
    if not all(len(prompt) for prompt in prompts):
        raise ClientError(f"{INVALID}the prompt is empty")
    if isinstance(prompts[0], str):
        return {"text_input": _strings(prompts)}
    if isinstance(prompts[0][0], Mapping):
        return {"messages": _strings([json.dumps(prompt) for prompt in prompts])}
    ids, mask = np.zeros((2, len(prompts), max(map(len, prompts))), dtype=np.int32)
    for row, prompt in enumerate(prompts):
        if max(map(abs, prompt)) >= 2**31:
            raise ClientError(f"{INVALID}a token id is outside the vocabulary")
        ids[row, : len(prompt)], mask[row, : len(prompt)] = prompt, 1
    return {"input_ids": ids, "attention_mask": mask}


def _strings(texts: Iterable[str]) -> Any:
    return np.array([[text.encode(errors="surrogatepass")] for text in texts], dtype=object)


class Reader:
    """Reads one request's responses.

    The last one is held back until the stream has ended, so that no caller cancels in between:
    Triton 24.10 never frees such a request, and then cannot unload the model.
    """

    def __init__(self) -> None:
        self._unfinished: set[int] | None = None
        self._last: list[Completion] | None = None
        self._error = f"{UNAVAILABLE}the server ended the stream before the answer"

    def read(self, response: Any) -> list[Completion]:
        """The choices that have something new."""
        if message := response.error_message:
            self._error = INVALID + message if "batch-size must be" in message else message
            return []
        result = InferResult(response.infer_response)
        if (ids := result.as_numpy("output_ids")) is None:
            return []
        names = "text_output", "finish_reason", "num_input_tokens"
        texts, reasons, lengths = (result.as_numpy(name).ravel() for name in names)
        logprobs = result.as_numpy("logprobs")
        if self._unfinished is None:
            self._unfinished = set(range(len(ids)))
        chunks = [
            Completion(
                text=texts[index].decode(),
                token_ids=[token for token in ids[index].tolist() if token >= 0],
                finish_reason=None if reasons[index] == b"None" else reasons[index].decode(),
                prompt_tokens=int(lengths[index]),
                index=index,
                logprobs=None if logprobs is None else _logprobs(logprobs.ravel()[index]),
            )
            for index in sorted(self._unfinished)
        ]
        self._unfinished -= {chunk.index for chunk in chunks if chunk.finish_reason}
        chunks = [chunk for chunk in chunks if chunk.token_ids]
        if self._unfinished:
            return chunks
        self._last = chunks
        return []

    def finish(self) -> list[Completion]:
        """When the stream has ended: the last chunks, or the error."""
        if self._last is None:
            raise ClientError(self._error)
        return self._last


def _logprobs(text: bytes) -> list[list[TokenLogprob]]:
    return [
        [
            TokenLogprob(int(token), entry["decoded_token"] or "", entry["logprob"], entry["rank"])
            for token, entry in step.items()
        ]
        for step in json.loads(text)
    ]


def join(chunks: Iterable[Completion]) -> list[Completion]:
    """Each choice's whole answer, from its pieces."""
    pieces: dict[int, list[Completion]] = {}
    for chunk in chunks:
        pieces.setdefault(chunk.index, []).append(chunk)
    return [
        replace(
            parts[-1],
            text="".join(part.text for part in parts),
            token_ids=[token for part in parts for token in part.token_ids],
            logprobs=parts[-1].logprobs
            and [step for part in parts for step in part.logprobs or ()],
        )
        for _, parts in sorted(pieces.items())
    ]
