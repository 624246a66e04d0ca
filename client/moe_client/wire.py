"""The streaming model's gRPC messages, for both clients."""

import itertools
import json
import math
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tritonclient.grpc import InferResult, service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from moe_client.errors import (
    CANCELLED,
    INTERNAL,
    INVALID,
    NO_MODEL,
    OVERLOADED,
    UNAVAILABLE,
    UNKNOWN_MODEL,
    ClientError,
    ModelError,
)
from moe_client.names import PROBE_ID, STREAM_SUFFIX
from moe_client.results import (
    Completion,
    PromptProgress,
    TokenLogprob,
    ToolCall,
    ToolCallDelta,
)

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]  # text, token ids, or chat messages
_ENDED_EARLY = f"{UNAVAILABLE}the server ended the stream before the answer"

# These parameters travel with the messages.
CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "documents",
    "chat_template_kwargs",
    "continue_final_message",
    "add_generation_prompt",
)


@dataclass(frozen=True)
class ServedModel:
    name: str  # in Triton, without the suffix
    checkpoint: str
    alias: str | None = None
    max_batch_size: int = 1
    revision: str | None = None
    quantize: str | None = None

    @property
    def public_name(self) -> str:
        """The hub name, if it has one: a server's paths are not for its clients."""
        return self.alias or (self.name if os.path.isabs(self.checkpoint) else self.checkpoint)

    @property
    def names(self) -> set[str]:
        return {self.name, self.name + STREAM_SUFFIX, self.checkpoint, self.public_name}


def stream_models(index: Any) -> list[str]:
    return [m.name for m in index.models if m.name.endswith(STREAM_SUFFIX) and m.state == "READY"]


def served_model(config: Any) -> ServedModel:
    checkpoint = config.parameters["checkpoint"].string_value
    settings = json.loads(config.parameters["config"].string_value or "{}")
    return ServedModel(
        config.name.removesuffix(STREAM_SUFFIX),
        checkpoint,
        alias=settings.get("served_model_name"),
        max_batch_size=config.max_batch_size,
        revision=settings.get("revision"),
        quantize=settings.get("quantize"),
    )


def pick_model(served: Sequence[ServedModel], wanted: str | None) -> ServedModel:
    """By the checkpoint's name or Triton's; with no name, the only one."""
    if not served:
        raise ClientError(NO_MODEL)
    found = [m for m in served if wanted is None or wanted in m.names]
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
    chat = {k: v for k, v in parameters.items() if k in CHAT_OPTIONS and v is not None}
    sampling = {k: v for k, v in parameters.items() if k not in CHAT_OPTIONS}
    inputs = _prompt_inputs(prompts, chat)
    options = json.dumps(sampling | {"output_format": "json"})
    inputs["sampling_parameters"] = _strings([options] * len(prompts))
    inputs |= {name: np.full((len(prompts), 1), value) for name, value in flags.items()}
    return _request(model.name + STREAM_SUFFIX, inputs)


def empty_unary_request(model: ServedModel) -> Any:
    """It asks for no tokens, which Triton passes on and the unary model refuses."""
    ids, temperature = np.zeros((1, 1), np.int32), np.zeros((1, 1), np.float32)
    inputs = {"input_ids": ids, "tensor_of_seq_len": ids[:, :0], "temperature": temperature}
    request = _request(model.name, inputs)
    request.id = PROBE_ID
    return request


def _request(model_name: str, inputs: Mapping[str, Any]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model_name)
    for name, array in inputs.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        data = serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()
        request.raw_input_contents.append(data)
    return request


def _prompt_inputs(prompts: Sequence[Any], chat: Mapping[str, Any]) -> dict[str, Any]:
    if not all(len(prompt) for prompt in prompts):
        raise ClientError(f"{INVALID}the prompt is empty")
    if isinstance(prompts[0][0], Mapping):
        conversations = ({"messages": prompt, **chat} for prompt in prompts)
        return {"messages": _strings(json.dumps(x, separators=(",", ":")) for x in conversations)}
    if asked := [name for name, value in chat.items() if value not in ([], {}, False, "none")]:
        raise ClientError(f"{INVALID}{asked[0]} needs chat messages, not a raw prompt")
    if isinstance(prompts[0], str):
        return {"text_input": _strings(prompts)}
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
        self._error = ClientError(_ENDED_EARLY)
        self._calls: defaultdict[int, _Calls] = defaultdict(_Calls)  # by choice

    def read(self, response: Any) -> list[Completion]:
        """The choices that have something new."""
        if message := response.error_message:
            self._error = _error_of(message)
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
                token_ids=[token for token in ids[index].tolist() if token >= 0],
                finish_reason=None if reasons[index] == b"None" else reasons[index].decode(),
                prompt_tokens=int(lengths[index]),
                index=index,
                logprobs=None
                if logprobs is None
                else _logprobs(json.loads(logprobs.ravel()[index])),
                **_reply(json.loads(texts[index]), self._calls[index]),
            )
            for index in sorted(self._unfinished)
        ]
        self._unfinished -= {chunk.index for chunk in chunks if chunk.finish_reason}
        chunks = [x for x in chunks if x.token_ids or x.finish_reason or x.prompt_progress]
        if self._unfinished:
            return chunks
        self._last = chunks
        return []

    def finish(self) -> list[Completion]:
        """When the stream has ended: the last chunks, or the error."""
        if self._last is None:
            raise self._error
        return self._last


def _error_of(message: str) -> ClientError:
    if message.startswith((INVALID, OVERLOADED, UNAVAILABLE, CANCELLED, INTERNAL)):
        return ModelError(message)
    return ClientError(INVALID + message if "batch-size must be" in message else message)


def read_report(responses: Sequence[Any]) -> tuple[list[int], dict[str, Any]]:
    """The ids and the object that answer a request which computes nothing."""
    for response in responses:
        if response.error_message:
            raise _error_of(response.error_message)
        result = InferResult(response.infer_response)
        if (ids := result.as_numpy("output_ids")) is not None:
            return ids[0].tolist(), json.loads(result.as_numpy("text_output").item())
    raise ClientError(_ENDED_EARLY)


class _Calls:
    """One answer's. Each gets an id, which its deltas have too."""

    def __init__(self) -> None:
        self._ids: defaultdict[int, str] = defaultdict(lambda: f"call_{uuid.uuid4().hex[:24]}")
        self._ended = itertools.count()

    def ended(self, call: dict[str, Any]) -> ToolCall:
        return ToolCall(**call, id=self._ids[next(self._ended)])

    def delta(self, delta: dict[str, Any]) -> ToolCallDelta:
        return ToolCallDelta(**delta, id=self._ids[delta["index"]])


def _reply(reply: dict[str, Any], calls: _Calls) -> dict[str, Any]:
    scores, progress = reply.get("prompt_logprobs"), reply.get("prompt_progress")
    return {
        "text": reply["text"],
        "reasoning": reply.get("reasoning", ""),
        "tool_calls": list(map(calls.ended, reply.get("tool_calls", ()))),
        "tool_call_deltas": list(map(calls.delta, reply.get("tool_call_deltas", ()))),
        "stop_string": reply.get("stop_string"),
        "cached_tokens": reply.get("cached_tokens", 0),
        "prompt_text": reply.get("prompt", ""),
        "prompt_logprobs": scores and _logprobs(scores),
        "prompt_progress": progress and PromptProgress(**progress),
    }


def _logprobs(steps: list[dict[str, Any]]) -> list[list[TokenLogprob]]:
    return [[_logprob(int(token), **entry) for token, entry in step.items()] for step in steps]


def _logprob(
    token: int, logprob: float | None, rank: int, decoded_token: str | None, hex: str
) -> TokenLogprob:
    value = math.nan if logprob is None else logprob
    return TokenLogprob(token, decoded_token or "", value, rank, bytes.fromhex(hex))
