"""Triton's Python backend API, in the few shapes that both models use. Imports only inside it."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from moe_client.errors import CANCELLED, INTERNAL, INVALID, OVERLOADED, TOO_LONG, UNAVAILABLE
from moe_infinity import errors

FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
MOST_JSON_BYTES = 256 << 10
# The unary model's calls have ids that start so. docs/architecture.md says why they are special.
UNARY_CALL = "moe-unary-"

# gRPC streams carry no error code, so the message starts with the kind of error too.
_KINDS: list[tuple[tuple[type[Exception], ...], str, str]] = [
    ((errors.TooLongError,), TOO_LONG, "INVALID_ARG"),
    ((errors.RequestError, errors.MemoryLimitError), INVALID, "INVALID_ARG"),
    ((errors.OverloadedError,), OVERLOADED, "UNAVAILABLE"),
    ((errors.StoppedError, errors.CheckpointChangedError), UNAVAILABLE, "UNAVAILABLE"),
    ((errors.CancelledError,), CANCELLED, "CANCELLED"),
]


def tensor(request: Any, name: str) -> NDArray[Any] | None:
    found = triton.get_input_tensor_by_name(request, name)
    return None if found is None else found.as_numpy()


def strings(request: Any, name: str) -> list[str] | None:
    """One for each row."""
    found = tensor(request, name)
    try:
        return None if found is None else [bytes(value).decode() for value in found.ravel()]
    except UnicodeDecodeError as error:
        raise errors.RequestError(f"{name} is not UTF-8: {error}") from None


def json_object(text: str, name: str) -> dict[str, Any]:
    if len(text) > MOST_JSON_BYTES:
        raise errors.RequestError(f"{name} is too large: the limit is {MOST_JSON_BYTES} bytes")
    value = json_value(text or "{}", name)
    if not isinstance(value, dict):
        raise errors.RequestError(f"{name} must be a JSON object")
    return value


def json_value(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise errors.RequestError(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise errors.RequestError(f"{name} is not valid JSON: {error}") from None


def is_served(model: str, version: str = "") -> bool:
    try:
        return bool(triton.is_model_ready(model, version))
    except triton.TritonModelException:
        return False


def tensors(arrays: dict[str, NDArray[Any]]) -> list[Any]:
    return [triton.Tensor(name, np.ascontiguousarray(array)) for name, array in arrays.items()]


def respond(sender: Any, outputs: dict[str, NDArray[Any]], *, final: bool) -> None:
    held = tensors(outputs)  # or Triton 24.10 would free the unrequested ones without the GIL
    sender.send(triton.InferenceResponse(held), flags=FINAL if final else 0)


def describe(error: Exception) -> tuple[str, str]:
    """The name of a Triton error code, and a message."""
    code, message = "INTERNAL", f"{INTERNAL}{error}"
    for kinds, prefix, name in reversed(_KINDS):
        if isinstance(error, kinds):
            code, message = name, f"{prefix}{error}"
    return code, message.encode(errors="backslashreplace").decode()


def fail(sender: Any, code: str, message: str) -> None:
    """End a request with an error."""
    error = triton.TritonError(message, getattr(triton.TritonError, code))
    sender.send(triton.InferenceResponse(error=error), flags=FINAL)
