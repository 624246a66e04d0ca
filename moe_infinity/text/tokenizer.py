"""A checkpoint's tokenizer and chat template, with the limits that a server needs."""

import logging
from typing import Any

import jinja2

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.errors import RequestError
from moe_infinity.hf.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

MOST_CHARACTERS_PER_TOKEN = 16  # on average; longer text is refused without being tokenized


class Tokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @classmethod
    def load(cls, checkpoint: Checkpoint, trust_remote_code: bool) -> "Tokenizer | None":
        """Without one, a model still serves token ids."""
        try:
            return cls(load_tokenizer(checkpoint, trust_remote_code))
        except Exception as error:  # each kind of tokenizer fails in its own way
            log.warning("Serving token ids only: %s", error)
            return None

    def decode(self, tokens: list[int], *, special: bool = False) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return text

    def encode(self, text: str, most_tokens: int, *, special: bool = True) -> list[int]:
        if not text:
            raise RequestError("the prompt is empty")
        check_length(text, most_tokens)
        try:
            tokens: list[int] = self._tokenizer.encode(
                text, add_special_tokens=special, verbose=False
            )
        except TypeError:
            raise RequestError("the prompt is not valid Unicode") from None
        return tokens

    def render(self, messages: Any) -> str:
        """A conversation as the prompt for the assistant's next turn."""
        if not self._tokenizer.chat_template:
            raise RequestError(
                "this checkpoint has no chat template; send text instead of messages"
            )
        if not (isinstance(messages, list) and messages) or not all(
            isinstance(message, dict)
            and all(isinstance(message.get(key), str) for key in ("role", "content"))
            for message in messages
        ):
            raise RequestError("messages must be a list of objects with a text role and content")
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            raise RequestError(f"the chat template refuses these messages: {error}") from None
        return text


def check_length(text: str, most_tokens: int) -> None:
    if len(text) > MOST_CHARACTERS_PER_TOKEN * most_tokens + 4096:
        raise RequestError(
            f"the prompt is too long: {len(text)} characters "
            f"cannot fit max_input_len of {most_tokens}"
        )
