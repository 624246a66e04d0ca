"""A request, and the completions that answer it."""

import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.sampling import Constraint, Logprob
from moe_infinity.engine.text import Decode, Split, TextStream


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    params: SamplingParams
    constraint: Constraint | None = None
    decode: Decode | None = None  # without it, completions have no text
    new_split: Callable[[], Split] | None = None  # without it, stop strings apply to all of it
    branch_points: Sequence[int] = ()  # lengths after which a later prompt is likely to differ
    is_agents: bool = False  # side requests are likely to come while it is computed


@dataclass(eq=False)
class Request:
    """`on_progress` is called on the output thread after each step that changed something, and
    exactly once with `done` true. After that the request has either an `error` or whole answers."""

    prompts: list[Prompt]
    on_progress: Callable[["Request"], None]
    is_cancelled: Callable[[], bool] = lambda: False  # asked once a step, on the engine's thread
    deadline: float | None = None  # on time.monotonic's clock
    keep_logits: bool = False
    streams: bool = False  # `on_progress` takes the logprobs as they come
    reports_prefill: bool = False  # it is also called when a completion's `prefill` changes
    completions: list["Completion"] = field(default_factory=list)  # each prompt's choices, in turn
    error: Exception | None = None
    failure: Exception | None = None  # the same, from the moment that the engine knows of it
    is_delivered: bool = False  # `on_progress` has returned for the last time
    arrived_at: float = field(default_factory=time.monotonic)

    @property
    def done(self) -> bool:
        return self.error is not None or all(c.finish_reason for c in self.completions)


@dataclass(frozen=True, slots=True)
class PromptReport:
    cached_tokens: int = 0
    logprobs: list[list[Logprob]] = field(default_factory=list)  # of each token but the first


@dataclass(frozen=True, slots=True)
class Prefill:
    """How far a prompt has been computed."""

    total: int
    cached: int
    processed: int  # the cached tokens too
    seconds: float
    seconds_left: float | None  # at its speed so far, once it has one


@dataclass(frozen=True, slots=True)
class Token:
    """What one step gave one completion."""

    request: Request
    completion: "Completion"
    id: int | None  # None if no tokens were asked for
    at: float  # on time.monotonic's clock
    finish_reason: str | None
    logprobs: list[Logprob] | None = None
    logits: Tensor | None = None
    prompt: PromptReport | None = None  # with the first


class Completion:
    """One answer, as far as its client may see it."""

    def __init__(self, prompt: Prompt, continues_prompt: bool) -> None:
        self.tokens = array("i", prompt.tokens)
        self.prompt_length = len(prompt.tokens)
        self.finish_reason: str | None = None  # "stop" or "length"
        self.prompt = PromptReport()
        self.prefill: Prefill | None = None  # the latest, until the first token
        self.logprobs: list[list[Logprob]] = []
        self.unsent_logprobs = 0  # entries
        self.cumulative_logprob = 0.0
        self.last_logits: Tensor | None = None
        self.first_token_at = self.last_token_at = 0.0
        self._min_tokens = prompt.params.min_tokens
        context = prompt.tokens if continues_prompt else []
        stops, shown = prompt.params.stop, prompt.params.include_stop_str_in_output
        split = prompt.new_split() if prompt.new_split else None
        self._text = prompt.decode and TextStream(prompt.decode, context, stops, shown, split)

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :].tolist()

    @property
    def answered(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def text(self) -> str:
        return self._text.text if self._text else ""

    @property
    def stop_string(self) -> str | None:
        return self._text.stopped_by if self._text else None

    def take_logprobs(self) -> list[list[Logprob]]:
        """Those since the last call. The last ones count until they have been sent."""
        steps, self.logprobs = self.logprobs, []
        self.unsent_logprobs *= self.finish_reason is not None
        return steps

    def add(self, token: Token) -> None:
        self.last_token_at, self.last_logits = token.at, token.logits
        self.first_token_at = self.first_token_at or token.at
        self.prompt, self.prefill = token.prompt or self.prompt, None
        if token.id is None:
            self.finish_reason = token.finish_reason
            return
        self.tokens.append(token.id)
        if token.logprobs is not None:
            self.logprobs.append(token.logprobs)
            self.unsent_logprobs += len(token.logprobs)
            self.cumulative_logprob += token.logprobs[0].logprob
        reason = token.finish_reason
        if self._text:
            may_stop = self.answered > self._min_tokens
            if reason != "stop" and self._text.push(token.id, may_stop=may_stop):
                reason = "stop"
            if reason:
                self._text.finish(may_stop=may_stop)
                reason = reason if self._text.stopped_by is None else "stop"
        self.finish_reason = reason
