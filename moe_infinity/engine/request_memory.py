"""The memory that requests' own data takes: prompts, grammars, logprobs and unsent answers."""

import sys

from moe_infinity.engine.request import Prompt, Request
from moe_infinity.errors import MemoryLimitError, OverloadedError
from moe_infinity.memory.units import MIB, mib

_IN_THE_MARGIN = 8 * MIB  # so much needs no reservation
_SMALL = 32 << 10  # such a request is let in however much is held; the queue bounds them
_PROMPT_TOKEN, _SEQUENCE_TOKEN, _SEQUENCE = 40, 24, 8 << 10
_LOGPROB = 600  # as an object, and as the JSON that it becomes, in the copies that sending takes
_LOGIT = 4 * 4  # likewise


class RequestMemory:
    """A request counts until its last answer has been sent. The engine's lock guards this."""

    def __init__(self, reservable: int, context: int) -> None:
        """However little can be reserved, there is room for the longest prompt."""
        self.most = _IN_THE_MARGIN + max(reservable, context * (_PROMPT_TOKEN + _SEQUENCE_TOKEN))
        self._reservable = reservable
        self.held = 0  # as of the last `add` or `settle`
        self._fixed: dict[Request, int] = {}

    @property
    def to_reserve(self) -> int:
        return min(max(0, self.held - _IN_THE_MARGIN), self._reservable)

    def check(self, request: Request) -> int:
        """Raise unless there is room for it. Returns what it takes from the start."""
        fixed = sum(_at_the_start(prompt) for prompt in request.prompts)
        certain = fixed + sum(_certain_growth(request, prompt) for prompt in request.prompts)
        if certain > self.most:
            raise self._too_much(certain)
        if fixed > _SMALL and self.held + fixed > self.most:
            raise OverloadedError(f"other requests hold {mib(self.held)}; try again later")
        return fixed

    def add(self, request: Request, fixed: int) -> None:
        self._fixed[request] = fixed
        self.held += fixed

    def settle(self) -> None:
        """Count what has grown. If that is too much, the request that has grown most fails."""
        self._fixed = {r: fixed for r, fixed in self._fixed.items() if not r.is_delivered}
        grown = {request: _growth(request) for request in self._fixed}
        self.held = sum(self._fixed.values()) + sum(grown.values())
        if self.held > self.most:
            largest = max(grown, key=grown.__getitem__)
            if grown[largest] > _SMALL and largest.failure is None:
                largest.failure = self._too_much(self.held)

    def _too_much(self, size: int) -> MemoryLimitError:
        return MemoryLimitError(
            f"requests may hold {mib(self.most)} of prompts, grammars, logprobs and unsent output, "
            f"and this one makes it {mib(size)}; stream it, ask for less, or raise memory_limit"
        )


def _at_the_start(prompt: Prompt) -> int:
    length, params = len(prompt.tokens), prompt.params
    each = _SEQUENCE + length * (_SEQUENCE_TOKEN + _logprob_bytes(params.prompt_logprobs))
    each += prompt.constraint.size if prompt.constraint else 0
    options = 100 * len(params.logit_bias) + sum(map(sys.getsizeof, params.stop))
    return length * _PROMPT_TOKEN + options + params.n * each


def _logprob_bytes(top: int | None) -> int:
    """For each token."""
    return 0 if top is None else (top + 1) * _LOGPROB


def _certain_growth(request: Request, prompt: Prompt) -> int:
    params = prompt.params
    tokens = (params.ignore_eos and not params.stop and params.max_tokens) or params.min_tokens
    return 0 if request.streams else params.n * tokens * _logprob_bytes(params.logprobs)


def _growth(request: Request) -> int:
    return sum(
        completion.answered * _SEQUENCE_TOKEN
        + completion.unsent_logprobs * _LOGPROB
        + (0 if completion.last_logits is None else len(completion.last_logits) * _LOGIT)
        for completion in request.completions
    )
