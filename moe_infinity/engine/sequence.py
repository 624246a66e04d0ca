"""One answer being computed. Only the engine's thread uses it."""

import time
from array import array
from collections import abc
from collections.abc import Collection

from torch import Tensor

from moe_infinity.cache.trace import Trace
from moe_infinity.engine.request import Completion, Prompt, PromptReport, Request, Token
from moe_infinity.engine.sampling import Logprob, Sampler, log_probabilities
from moe_infinity.errors import MoEError


class Sequence:
    """It runs ahead of its completion, so it may compute a few tokens past a stop string."""

    def __init__(
        self,
        request: Request,
        completion: Completion,
        prompt: Prompt,
        choice: int,
        max_tokens: int,
        eos_tokens: Collection[int],
    ) -> None:
        self.request, self.max_tokens = request, max_tokens
        self.tokens = array("i", prompt.tokens)
        self.prompt_length = len(prompt.tokens)
        self.trace: Trace | None = None
        self.cached_tokens, self.cache_salt = 0, prompt.params.cache_salt
        self.snapshots: abc.Sequence[int] | None = None  # None until the disk has been looked at
        self.branch_points, self.is_agents = prompt.branch_points, prompt.is_agents
        self._scores: list[list[Logprob]] = []
        self.completion, self._params = completion, prompt.params
        goes_on = self._params.ignore_eos and not (prompt.constraint and prompt.constraint.ends)
        self._end_tokens = self._params.stop_token_ids.union(() if goes_on else eos_tokens)
        self._sampler = Sampler(self._params, choice, self._end_tokens, prompt.constraint)
        self._finished = False

    @property
    def answered(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def logits_from(self) -> int:
        """The first position whose logits are still needed."""
        scoring = self._params.prompt_logprobs is not None and not self.answered
        return len(self._scores) if scoring else len(self.tokens) - 1

    def score(self, logits: Tensor) -> None:
        """Note the logprobs of the prompt's next tokens, from [any, V] logits."""
        top = self._params.prompt_logprobs or 0
        try:
            for row in logits:
                self._scores.append(log_probabilities(row, self.tokens[len(self._scores) + 1], top))
        except MoEError as error:
            self.request.failure = error

    @property
    def over(self) -> bool:
        stopped = self.completion.finish_reason is not None
        return self._finished or stopped or self.request.failure is not None

    def advance(self, logits: Tensor) -> list[Token]:
        """Add the next token, chosen from [V] logits. A failure ends this request and no other."""
        if self.request.failure is not None:
            return []
        try:
            return [self._advance(logits)]
        except Exception as error:
            self.request.failure = error
            return []

    def _advance(self, logits: Tensor) -> Token:
        params = self._params
        report = None if self.answered else PromptReport(self.cached_tokens, self._scores)
        if not self.max_tokens:
            self._finished = True
            return Token(
                self.request, self.completion, None, time.monotonic(), "length", prompt=report
            )
        token = self._sampler.sample(logits, self.tokens, self.prompt_length)
        self.tokens.append(token)
        at_limit = "length" if self.answered == self.max_tokens else None
        reason = "stop" if token in self._end_tokens else at_limit
        self._finished = reason is not None
        top, may_be_last = params.logprobs, self._finished or params.stop
        return Token(
            self.request,
            self.completion,
            token,
            at=time.monotonic(),
            finish_reason=reason,
            logprobs=None if top is None else log_probabilities(logits, token, top),
            logits=logits.clone() if self.request.keep_logits and may_be_last else None,
            prompt=report,
        )
