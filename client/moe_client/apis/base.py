"""What the APIs share: a body that becomes a request, and a writer of its events."""

import json
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from moe_client import errors
from moe_client.results import Completion
from moe_client.wire import Prompt

Json = dict[str, Any]

_KINDS = {
    errors.TOO_LONG: (400, "context_length_exceeded"),
    errors.INVALID: (400, None),
    errors.UNAUTHORIZED: (502, None),  # the gateway lacks Triton's key
    errors.UNKNOWN_MODEL: (404, "model_not_found"),
    errors.OVERLOADED: (429, "overloaded"),
    errors.UNAVAILABLE: (503, None),
    errors.CANCELLED: (503, None),
}


@dataclass
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValidationError):
            problem = error.errors(include_input=False)[0]
            param = str(problem["loc"][0]) if problem["loc"] else None
            where = ".".join(map(str, problem["loc"])) or "the body"
            return cls(400, f"{where:.200}: {problem['msg']}", param=param)
        kinds = (kind for prefix, kind in _KINDS.items() if str(error).startswith(prefix))
        status, code = next(kinds, (500, None))
        return cls(status, str(error), code)


def unsupported(what: str, param: str | None = None) -> ApiError:
    return ApiError(400, f"{what:.120} is not supported", "unsupported_parameter", param)


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class Writer:
    """One streamed answer, as server-sent events."""

    keep_alive = ": keep-alive\n\n"

    def feed(self, chunk: Completion) -> Iterator[Json]:
        raise NotImplementedError

    def finish(self) -> Iterator[Json]:
        raise NotImplementedError

    def failure(self, error: ApiError) -> Json:
        raise NotImplementedError

    def frame(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


class Body(BaseModel):
    """A field that is not named is a sampling parameter, which the engine checks."""

    model_config = ConfigDict(extra="allow")
    # These do not change the answer.
    advisory: ClassVar[frozenset[str]] = frozenset(
        {"metadata", "service_tier", "store", "user", "safety_identifier", "prediction"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "verbosity"}
        | {"priority", "request_id", "cache_control"}
    )
    # These would, unless they have this value.
    refused: ClassVar[dict[str, Any]] = {}
    needs_pieces: ClassVar[bool] = False  # even for a whole answer

    model: str
    stream: bool | None = None

    @classmethod
    def read(cls, data: bytes | bytearray | Json) -> Self:
        return cls.model_validate(data) if isinstance(data, dict) else cls.model_validate_json(data)

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def parameters(self) -> Json:
        given = {k: v for k, v in (self.model_extra or {}).items() if v is not None}
        for name, neutral in (self.refused | _NEVER).items():
            if given.pop(name, neutral) != neutral:
                raise unsupported(name, name)
        return {name: value for name, value in given.items() if name not in self.advisory}

    def whole(self, chunks: Sequence[Completion]) -> Json:
        raise NotImplementedError

    def writer(self) -> Writer:
        raise NotImplementedError

    @staticmethod
    def error_body(error: ApiError) -> Json:
        kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
        return {
            "error": {
                "message": error.message,
                "type": "server_error" if error.status >= 500 else kind,
                "param": error.param,
                "code": error.code,
            }
        }


_NEVER: dict[str, Any] = {
    "chat_template": None,
    "moderation": None,
    "output_format": None,
    "tokenize_only": False,
}
