"""A request, and the sequences that answer it."""

import time
from array import array
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from moe_infinity.cache.trace import Trace
from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.sampling import Logprob, Sampler, log_probabilities
from moe_infinity.engine.text import Decode, TextStream


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    params: SamplingParams


@dataclass(eq=False)
class Request:
    """`on_progress` is called on the engine's thread after each step that changed something, and
    exactly once with `done` true. After that the request has either an `error` or whole answers."""

    prompts: list[Prompt]
    on_progress: Callable[["Request"], None]
    is_cancelled: Callable[[], bool] = lambda: False  # asked once a step
    deadline: float | None = None  # on time.monotonic's clock
    decode: Decode | None = None  # without it, sequences have no text
    keep_logits: bool = False
    sequences: list["Sequence"] = field(default_factory=list)  # each prompt's choices, in turn
    error: Exception | None = None
    arrived_at: float = field(default_factory=time.monotonic)

    @property
    def done(self) -> bool:
        return self.error is not None or all(s.finish_reason for s in self.sequences)


class Sequence:
    """One answer being written."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        choice: int,
        max_tokens: int,
        eos_tokens: Collection[int],
        continues_prompt: bool = True,
    ) -> None:
        self.request, self.params, self.max_tokens = request, prompt.params, max_tokens
        self.tokens = array("i", prompt.tokens)
        self.prompt_length = len(prompt.tokens)
        self.finish_reason: str | None = None  # "stop" or "length"
        self.logprobs: list[list[Logprob]] = []
        self.cumulative_logprob = 0.0
        self.last_logits: Tensor | None = None
        self.first_token_at = self.last_token_at = 0.0
        self.trace: Trace | None = None
        self.pages: list[int] = []  # of KV memory
        self.computed = 0  # tokens whose keys and values are in those pages
        params, context = prompt.params, prompt.tokens if continues_prompt else []
        self._end_tokens = params.stop_token_ids.union(() if params.ignore_eos else eos_tokens)
        self._sampler = Sampler(params, choice, self._end_tokens)
        self._text = TextStream(request.decode, context, params.stop) if request.decode else None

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
    def over(self) -> bool:
        return self.finish_reason is not None or self.request.error is not None

    def advance(self, logits: Tensor) -> None:
        """Add the next token, chosen from [V] logits. A failure ends this request and no other."""
        try:
            self._advance(logits)
        except Exception as error:
            self.request.error = error

    def _advance(self, logits: Tensor) -> None:
        token = self._sampler.sample(logits, self.tokens, self.prompt_length)
        self.tokens.append(token)
        self.last_token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.last_token_at
        if self.params.logprobs is not None:
            self.logprobs.append(log_probabilities(logits, token, self.params.logprobs))
            self.cumulative_logprob += self.logprobs[-1][0].logprob
        may_stop = self.answered > self.params.min_tokens
        if token in self._end_tokens or (self._text and self._text.push(token, may_stop=may_stop)):
            self.finish_reason = "stop"
        elif self.answered == self.max_tokens:
            self.finish_reason = "length"
        if self.finish_reason and self._text:
            self._text.finish()
        if self.finish_reason and self.request.keep_logits:
            self.last_logits = logits.clone()


def requests_of(sequences: Iterable[Sequence]) -> list[Request]:
    return list(dict.fromkeys(sequence.request for sequence in sequences))
