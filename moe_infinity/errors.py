"""Errors whose message is meant for the user. Each is also the built-in one would expect."""

import difflib
from collections.abc import Iterable

from pydantic import ValidationError

_NEAR = 0.75  # as difflib measures it: a slip of the hand, and not another word


class MoEError(Exception):
    """The base of every error that this project raises on purpose."""


class ConfigError(MoEError, ValueError):
    """A config key or value is wrong."""


class MemoryLimitError(ConfigError):
    """The work does not fit in `memory_limit`."""


class CheckpointError(MoEError, OSError, ValueError):
    """A checkpoint is missing, damaged or of a kind that is not supported."""


class StorageError(MoEError, OSError):
    """Weights, a store or a trace could not be read or written."""


class CheckpointChangedError(StorageError):
    """The weights on disk are no longer those that were loaded. Only loading again helps."""


class RequestError(MoEError, ValueError):
    """One request is invalid. Others are not affected."""


class TooLongError(RequestError):
    """A prompt, or a prompt and its answer, are past the context."""


class OverloadedError(MoEError):
    """The queue is full. The same request may succeed later."""


class CancelledError(MoEError):
    """The client left, or the request's deadline passed."""


class StoppedError(MoEError, RuntimeError):
    """The model is closed, or is closing."""


def explain(error: ValidationError, noun: str, known: Iterable[str]) -> str:
    """One line for pydantic's report. An unknown name comes with a known one, if one is near."""
    names = list(known)
    problems = []
    for problem in error.errors(include_url=False):
        name = str(problem["loc"][0]) if problem["loc"] else ""
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            near = difflib.get_close_matches(name[:80], names, n=1, cutoff=_NEAR)
            hint = f"; the nearest known one is {near[0]!r}" if near else ""
            problems.append(f"unknown {noun} {name!r:.80}{hint}")
        elif name:
            problems.append(f"{noun} {name!r}: {reason} (got {problem['input']!r:.80})")
        else:
            problems.append(reason)
    return "; ".join(problems[:5])
