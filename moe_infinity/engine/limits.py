"""What the engine accepts. Anything else is refused at the door, before it meets a batch."""

from dataclasses import dataclass

from moe_infinity.engine.request import Prompt
from moe_infinity.errors import RequestError, TooLongError


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    context: int  # of a prompt and its answer together: the model's, or what memory holds
    max_batch_size: int
    max_input_len: int
    max_output_len: int
    scores_prompts: bool

    @property
    def most_waiting(self) -> int:
        """Sequences in the queue, past which a request is refused as overloaded."""
        return max(64, 2 * self.max_batch_size)

    def check_size(self, prompts: list[Prompt]) -> None:
        if not 0 < len(prompts) <= self.max_batch_size:
            raise RequestError(
                f"{len(prompts)} rows exceed max_batch_size of {self.max_batch_size}"
            )
        choices, most = sum(prompt.params.n for prompt in prompts), max(128, self.most_waiting)
        if choices > most:
            raise RequestError(f"rows times n is {choices}; the limit is {most}")

    def check_length(self, length: int) -> None:
        if length > self.max_input_len:
            raise TooLongError(
                f"the prompt is too long: {length} tokens exceed "
                f"max_input_len of {self.max_input_len}"
            )

    def new_tokens(self, prompt: Prompt) -> int:
        """The most tokens that the prompt's answer may have."""
        length, params = len(prompt.tokens), prompt.params
        if not length:
            raise RequestError("the prompt is empty")
        self.check_length(length)
        named = {
            "input_ids": prompt.tokens,
            "logit_bias": params.logit_bias,
            "stop_token_ids": params.stop_token_ids,
        }
        for name, ids in named.items():
            for token in (min(ids, default=0), max(ids, default=0)):
                if not 0 <= token < self.vocabulary:
                    raise RequestError(
                        f"{name}: token id {token} is outside the vocabulary of {self.vocabulary}"
                    )
        if params.prompt_logprobs is not None and not self.scores_prompts:
            raise RequestError("prompt_logprobs is not supported for a model that is served padded")
        if params.max_tokens == 0 and params.prompt_logprobs is None:
            raise RequestError("max_tokens can be 0 only with prompt_logprobs")
        room = min(self.max_output_len, self.context - length)
        is_a_wish = params.fit_max_tokens or "max_tokens" not in params.model_fields_set
        if params.max_tokens is None or (is_a_wish and params.max_tokens):
            new = min(room, max(params.max_tokens or room, params.min_tokens))
        elif (new := params.max_tokens) > self.max_output_len:
            raise RequestError(f"{new} new tokens exceed max_output_len of {self.max_output_len}")
        elif new > room:
            raise TooLongError(
                f"{length} prompt tokens and {new} new ones exceed the context length limit of "
                f"{self.context}"
            )
        if params.min_tokens > new:
            raise RequestError(f"min_tokens is {params.min_tokens}, but max_tokens is {new}")
        return new
