"""A line for each request: how it ended, its sizes and its times.

None has any of its text, nor an error's message, which may quote that text.
"""

import logging
import time
from typing import TYPE_CHECKING

from moe_infinity import errors

if TYPE_CHECKING:  # the unary model needs no torch
    from moe_infinity.engine.request import Request

log = logging.getLogger(__name__)

_OUTCOMES: dict[type[Exception], str] = {
    errors.TooLongError: "refused as too long",
    errors.RequestError: "refused as invalid",
    errors.MemoryLimitError: "refused for lack of memory",
    errors.OverloadedError: "refused as overloaded",
    errors.CancelledError: "cancelled",
    errors.StoppedError: "failed as unavailable",
}


def _outcome(error: Exception) -> str:
    known = (words for kind, words in _OUTCOMES.items() if isinstance(error, kind))
    return next(known, f"failed with {type(error).__name__}")


def log_refusal(model: str, error: Exception, size: int | None = None) -> None:
    log.info("%s: %s%s", model, _outcome(error), "" if size is None else f"; {size} bytes")


def log_end(model: str, request: "Request") -> None:
    completions, prompts = request.completions, request.prompts
    reasons = ", ".join(sorted({str(each.finish_reason) for each in completions}))
    outcome = _outcome(request.error) if request.error else f"answered ({reasons})"
    cached = sum(x.prompt.cached_tokens for x in completions[:: len(completions) // len(prompts)])
    sizes = f"{sum(len(each.tokens) for each in prompts)} prompt tokens ({cached} cached)"
    sizes += f", {sum(each.answered for each in completions)} new"
    times = [f"{time.monotonic() - request.arrived_at:.2f} s in all"]
    if begun := [each for each in completions if each.first_token_at]:
        first, last = min(x.first_token_at for x in begun), max(x.last_token_at for x in begun)
        times.append(f"first token in {first - request.arrived_at:.2f} s")
        if (later := sum(each.answered - 1 for each in begun)) > 0:
            times.append(f"{later / (last - first):.1f} tokens/s")
    log.info("%s: %s; %s; %s", model, outcome, sizes, ", ".join(times))
