"""Errors, and how their messages start. The server imports this, and needs no gRPC for it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

INVALID = "invalid request: "
TOO_LONG = f"{INVALID}context length exceeded: "
OVERLOADED = "overloaded: "
UNAVAILABLE = "unavailable: "
CANCELLED = "cancelled: "
INTERNAL = "internal error: "
UNAUTHORIZED = "unauthorized: "
UNKNOWN_MODEL = "unknown model: "
NO_MODEL = f"{UNAVAILABLE}the server has no model ready"
NO_CHAT_TEMPLATE = "this checkpoint has no chat template"


class ClientError(Exception):
    """The server could not be reached, or did not answer. The message is one line."""


class ModelError(ClientError):
    """The model itself refused or failed the request, and so has it in its log."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClientError(f"cannot write {path}: {error.strerror}") from None
