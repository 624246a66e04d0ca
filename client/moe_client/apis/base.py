"""What the APIs share: a body that becomes a request, and a writer of its events."""

import contextlib
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from moe_client import errors
from moe_client.apis.spellings import NO_EFFECT, OFF, in_our_words
from moe_client.results import Completion
from moe_client.wire import Prompt

Json = dict[str, Any]

_KINDS = {
    errors.TOO_LONG: (400, "context_length_exceeded"),
    f"{errors.INVALID}unknown sampling parameter": (400, "unknown_parameter"),
    errors.INVALID: (400, None),
    errors.UNAUTHORIZED: (502, None),  # the gateway lacks Triton's key
    errors.UNKNOWN_MODEL: (404, "model_not_found"),
    errors.OVERLOADED: (429, "overloaded"),
    errors.UNAVAILABLE: (503, None),
    errors.CANCELLED: (503, None),
}
# Half of an escaped pair, as JavaScript leaves where it cuts a text short.
_LONE_SURROGATE = re.compile(rb"(?i)\\ud(?:[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f]..)")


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


@contextlib.contextmanager
def reading(field: str) -> Iterator[None]:
    """A part of the wrong shape is the client's error."""
    try:
        yield
    except KeyError as key:
        raise ApiError(400, f"{field}: a part lacks {key}", param=field) from None
    except (TypeError, AttributeError) as error:
        raise ApiError(400, f"{field}: a part has the wrong type ({error})", param=field) from None


def parts_of(content: Any) -> list[Json]:
    """Of what is not text, only the type goes on."""

    def part(given: Json) -> Json:
        if (kind := given["type"]) == "refusal" or kind.endswith("text"):
            return {"type": "text", "text": given["refusal" if kind == "refusal" else "text"]}
        return {"type": kind}

    if isinstance(content, list):
        return list(map(part, content))
    return [{"type": "text", "text": content}] if content else []


class Writer:
    """One streamed answer, as server-sent events."""

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def progress(self, index: int, fields: Json) -> Iterator[Json]:
        """Of a choice's prefill: `fields`, on an event that says nothing else."""
        raise NotImplementedError

    def feed(self, chunk: Completion) -> Iterator[Json]:
        raise NotImplementedError

    def finish(self) -> Iterator[Json]:
        raise NotImplementedError

    def failure(self, error: ApiError) -> Iterator[Json]:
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
    return_progress: bool | None = Field(None, description="Stream the prefill's progress too.")
    stream_interval_ms: int | None = Field(
        None, ge=0, le=5000, description="Send the events after the first token only so often."
    )

    @classmethod
    def read(cls, data: bytes | bytearray | Json) -> Self:
        if isinstance(data, dict):
            return cls.model_validate(data)
        if _LONE_SURROGATE.search(data):  # first respell the backslashes that begin no escape
            data = _LONE_SURROGATE.sub("\ufffd".encode(), data.replace(rb"\\", rb"\u005c"))
        return cls.model_validate_json(data)

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def parameters(self) -> Json:
        given = in_our_words({k: v for k, v in (self.model_extra or {}).items() if v is not None})
        for name, neutral in (OFF | {k: (v,) for k, v in (self.refused | _NEVER).items()}).items():
            if given.pop(name, neutral[0]) not in neutral:
                raise unsupported(name, name)
        if self.stream and self.return_progress:
            given["return_progress"] = True
        ignored = self.advisory | NO_EFFECT
        return {"fit_max_tokens": True} | {k: v for k, v in given.items() if k not in ignored}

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
    "status_only": False,
}
