"""From what a user asks to what the engine takes, for the server and for Python alike."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moe_infinity.engine.limits import Limits
from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.request import Prompt
from moe_infinity.errors import RequestError
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.formats import Format
from moe_infinity.text.grammar import Calls, Reasoning, write_grammar
from moe_infinity.text.masks import Growing, Masks
from moe_infinity.text.reply import ReplyParser
from moe_infinity.text.template import ChatTemplate
from moe_infinity.text.tokenizer import Tokenizer

Source = str | list[int] | Conversation


@dataclass(frozen=True)
class Prepared:
    prompt: Prompt
    new_parser: Callable[[], ReplyParser] | None = None  # for each answer to a conversation


def end_tokens(tokenizer: Tokenizer | None) -> list[int]:
    """Those that the tokenizer and its chat template name."""
    if tokenizer is None:
        return []
    waits = tokenizer.control.get(Format.of(tokenizer.template).calls.ends_turn or "")
    return [token for token in (tokenizer.stock.eos_token_id, waits) if token is not None]


class Frontend:
    """Safe to share between threads. It is slow, so never call it on the engine's."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        limits: Limits,
        end_tokens: Sequence[int],
        growing: Growing,
    ) -> None:
        self._growing = growing
        self._tokenizer, self.limits, self._end_tokens = tokenizer, limits, end_tokens

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError("this checkpoint has no tokenizer; send input_ids")
        return self._tokenizer

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @functools.cached_property
    def _masks(self) -> Masks:
        return Masks(self.tokenizer, self.limits.vocabulary, self._end_tokens, self._growing)

    def tokens(self, source: Source, most: int, *, special: bool = True) -> list[int]:
        if isinstance(source, Conversation):
            return self.tokenizer.encode_chat(self._template.render(source), most)
        if isinstance(source, str):
            return self.tokenizer.encode(source, most, special=special)
        return source

    def spell(self, tokens: list[int]) -> str:
        return self._tokenizer.spell(tokens) if self._tokenizer else ""

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.bytes_of(token) if self._tokenizer else b""

    def prepare(
        self, source: Source, params: SamplingParams, *, parsed: bool = True, special: bool = True
    ) -> Prepared:
        """Unless `parsed`, a conversation's answer is one text, as a raw prompt's is."""
        tokens = self.tokens(source, self.limits.max_input_len, special=special)
        self.limits.check_length(len(tokens))
        structure, calls, reasoning = params.structured_outputs, None, None
        new_parser, markup = None, ""
        if isinstance(source, Conversation):
            format, (tools, required) = self._template.format, source.choice()
            calls = Calls(format.calls, tools, required, source.most_calls > 1)
            reasoning = self._reasoning(source, tokens)
            if parsed:
                schemas, markup = {x.name: x.parameters for x in tools}, format.markup(bool(tools))
                is_open = bool(reasoning and reasoning.is_open)
                new_parser = functools.partial(
                    ReplyParser, format, schemas, source.most_calls, is_open
                )
        mask = None
        if structure or (calls and calls.are_enforced):
            grammar = write_grammar(self.tokenizer.control, structure, calls, reasoning)
            mask = self._masks.compile(grammar)
        return Prepared(Prompt(tokens, params, mask, self._decoder(params, markup)), new_parser)

    def _reasoning(self, conversation: Conversation, prompt: list[int]) -> Reasoning | None:
        """None if the answer can have none."""
        if (syntax := self._template.format.reasoning) is None:
            return None
        tail = self.spell(prompt[-len(syntax.opens) - 8 :]).rstrip()
        if conversation.continue_final_message or tail.endswith(syntax.closes):
            return None
        return Reasoning(syntax, is_open=tail.endswith(syntax.opens))

    def _decoder(self, params: SamplingParams, markup: str) -> Callable[[list[int]], str] | None:
        if (tokenizer := self._tokenizer) is None:
            return None
        if not params.skip_special_tokens:
            return tokenizer.spell
        shown = {token for text, token in tokenizer.special.items() if text in markup}
        return functools.partial(tokenizer.decode, shown=shown)
