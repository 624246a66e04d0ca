"""From what a user asks to what the engine takes, for the server and for Python alike."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moe_infinity.engine.limits import Limits
from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.request import Prompt
from moe_infinity.engine.sampling import Constraint
from moe_infinity.engine.text import Decode
from moe_infinity.errors import RequestError
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.grammar import Calls, Grammar
from moe_infinity.text.masks import Masks
from moe_infinity.text.opening import TAIL_TOKENS, Opening
from moe_infinity.text.parsing.reply import ContentFinder, ReplyParser
from moe_infinity.text.parsing.tools import Tools
from moe_infinity.text.preamble import branch_points
from moe_infinity.text.sandbox import Growing
from moe_infinity.text.syntax.formats import Format
from moe_infinity.text.template import ChatTemplate
from moe_infinity.text.thinking_budget import ThinkingBudget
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
    waits = None
    with contextlib.suppress(RequestError):  # each chat will say what is wrong with the template
        waits = tokenizer.control.get(ChatTemplate(tokenizer).format().calls.ends_turn or "")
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
            return self._rendered(source, most, special)[1]
        if isinstance(source, str):
            return self.tokenizer.encode(source, most, special=special is not False)
        return source

    def _rendered(
        self, conversation: Conversation, most: int, special: bool | None
    ) -> tuple[str, list[int]]:
        text = self._template.render(conversation, most)
        tokens = self.tokenizer.encode_chat(text, most)
        return text, self._framed(tokens) if special else tokens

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
        if isinstance(source, Conversation):
            return self._chat(source, params, parsed, special)
        tokens = self.tokens(source, self.limits.max_input_len, special=special)
        self.limits.check_length(len(tokens))
        constraint: Constraint | None = None
        if structure := params.structured_outputs:
            constraint = self._masks.compile(self._grammar().of_text(structure))
        if params.thinking_token_budget is not None:
            opening = self._opening(self._template.format(), tokens)
            constraint = self._within_budget(params, opening, constraint)
        return Prepared(Prompt(tokens, params, constraint, self._decoder(params, ())))

    def _chat(
        self, conversation: Conversation, params: SamplingParams, parsed: bool, special: bool | None
    ) -> Prepared:
        text, tokens = self._rendered(conversation, self.limits.max_input_len, special)
        self.limits.check_length(len(tokens))
        (allowed, required), most_calls = conversation.choice(), conversation.most_calls
        format = self._template.format(conversation)
        opening = self._opening(format, tokens, conversation.continue_final_message)
        calls, mask = Calls(allowed, required, most_calls > 1), None
        if (structure := params.structured_outputs) or calls.are_enforced:
            mask = self._masks.compile(self._grammar().of_answer(opening, structure, calls))
        listed = {tool.function.name for tool in conversation.tools}
        tools = Tools({tool.name: tool.parameters for tool in allowed}, listed)
        markup = opening.format.markup(bool(tools))
        needed = [text for text in self.tokenizer.special if text in markup]
        hidden = needed if params.skip_special_tokens and not parsed else []
        splits = bool(params.stop and opening.splitter(tools))

        def new_split() -> ContentFinder:
            splitter = opening.splitter(tools)
            assert splitter
            return ContentFinder(splitter, hidden)

        def new_parser() -> ReplyParser:
            return ReplyParser(opening.splitter(tools), most_calls, opening.in_reasoning)

        prompt = Prompt(
            tokens,
            params,
            self._within_budget(params, opening, mask),
            self._decoder(params, needed if parsed or splits else ()),
            new_split if splits else None,
            branch_points(conversation, text, self.tokenizer),
            is_agents=bool(conversation.tools),
        )
        return Prepared(prompt, new_parser if parsed else None)

    def _grammar(self) -> Grammar:
        return Grammar(self.tokenizer.control, self._end_tokens)

    def _opening(self, format: Format, tokens: list[int], continues: bool = False) -> Opening:
        known = [x for x in tokens[-TAIL_TOKENS:] if 0 <= x < self.limits.vocabulary]
        return Opening.of(format, self.spell(known), continues)

    def _within_budget(
        self, params: SamplingParams, opening: Opening, inner: Constraint | None
    ) -> Constraint | None:
        if params.thinking_token_budget is None or not opening.may_reason:
            return inner
        return ThinkingBudget(params, opening, self.tokenizer, self.limits.vocabulary, inner)

    def _decoder(self, params: SamplingParams, shown: Sequence[str]) -> Decode | None:
        if (tokenizer := self._tokenizer) is None:
            return None
        if not params.skip_special_tokens:
            return tokenizer.spell
        return functools.partial(tokenizer.decode, shown={tokenizer.special[x] for x in shown})
