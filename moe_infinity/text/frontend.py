"""From what a user asks to what the engine takes, for the server and for Python alike."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moe_infinity.engine.limits import Limits
from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.request import Prompt
from moe_infinity.engine.text import Decode
from moe_infinity.errors import RequestError
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.grammar import Calls, Reasoning, write_grammar
from moe_infinity.text.masks import Mask, Masks
from moe_infinity.text.parsing.reply import ContentFinder, ReplyParser
from moe_infinity.text.sandbox import Growing
from moe_infinity.text.syntax.formats import Format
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
    return [token for token in (tokenizer.wrapped.eos_token_id, waits) if token is not None]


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
        return ChatTemplate(self.tokenizer, self._growing)

    @functools.cached_property
    def _masks(self) -> Masks:
        return Masks(self.tokenizer, self.limits.vocabulary, self._end_tokens, self._growing)

    def tokens(self, source: Source, most: int, *, special: bool | None = None) -> list[int]:
        """`special` adds the tokenizer's own tokens. By default a text has them, and a chat has
        those of its template."""
        if isinstance(source, Conversation):
            tokens = self.tokenizer.encode_chat(self._template.render(source, most), most)
            return self._framed(tokens) if special else tokens
        if isinstance(source, str):
            return self.tokenizer.encode(source, most, special=special is not False)
        return source

    def _framed(self, tokens: list[int]) -> list[int]:
        """With the tokens that a raw prompt gets, but no second BOS."""
        bare, framed = (self.tokenizer.encode("a", 9, special=each) for each in (False, True))
        at = framed.index(bare[0])
        return framed[:at] * (tokens[:at] != framed[:at]) + tokens + framed[at + len(bare) :]

    def spell(self, tokens: list[int]) -> str:
        return self._tokenizer.spell(tokens) if self._tokenizer else ""

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.bytes_of(token) if self._tokenizer else b""

    def prepare(
        self,
        source: Source,
        params: SamplingParams,
        *,
        parsed: bool = True,
        special: bool | None = None,
    ) -> Prepared:
        """Unless `parsed`, a conversation's answer is one text, as a raw prompt's is."""
        tokens = self.tokens(source, self.limits.max_input_len, special=special)
        self.limits.check_length(len(tokens))
        if isinstance(source, Conversation):
            return self._chat(source, tokens, params, parsed)
        return Prepared(Prompt(tokens, params, self._mask(params), self._decoder(params, ())))

    def _chat(
        self, conversation: Conversation, tokens: list[int], params: SamplingParams, parsed: bool
    ) -> Prepared:
        format, (tools, required) = self._template.format, conversation.choice()
        reasoning, most_calls = self._reasoning(conversation, tokens), conversation.most_calls
        mask = self._mask(params, Calls(format.calls, tools, required, most_calls > 1), reasoning)
        schemas = {tool.name: tool.parameters for tool in tools}
        is_open, markup = bool(reasoning and reasoning.is_open), format.markup(bool(tools))
        special = [text for text in self.tokenizer.special if text in markup]
        new_split = None
        if params.stop and (tools or format.reasoning):
            hidden = special if params.skip_special_tokens and not parsed else []
            new_split = functools.partial(ContentFinder, format, schemas, is_open, hidden)
        decode = self._decoder(params, special if parsed or new_split else ())
        new_parser = functools.partial(ReplyParser, format, schemas, most_calls, is_open)
        prompt = Prompt(tokens, params, mask, decode, new_split)
        return Prepared(prompt, new_parser if parsed else None)

    def _mask(
        self, params: SamplingParams, calls: Calls | None = None, reasoning: Reasoning | None = None
    ) -> Mask | None:
        if not ((structure := params.structured_outputs) or (calls and calls.are_enforced)):
            return None
        grammar = write_grammar(self.tokenizer.control, structure, calls, reasoning)
        return self._masks.compile(grammar)

    def _reasoning(self, conversation: Conversation, prompt: list[int]) -> Reasoning | None:
        """None if the answer can have none."""
        if (syntax := self._template.format.reasoning) is None:
            return None
        tail = self.spell(prompt[-len(syntax.opens) - 8 :]).rstrip()
        if conversation.continue_final_message or tail.endswith(syntax.closes):
            return None
        return Reasoning(syntax, is_open=tail.endswith(syntax.opens))

    def _decoder(self, params: SamplingParams, shown: Sequence[str]) -> Decode | None:
        if (tokenizer := self._tokenizer) is None:
            return None
        if not params.skip_special_tokens:
            return tokenizer.spell
        return functools.partial(tokenizer.decode, shown={tokenizer.special[x] for x in shown})
