"""Write down, in llguidance's Lark, what an answer may be: reasoning, then structure or calls."""

import itertools
import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moe_infinity.engine.params import StructuredOutputsParams
from moe_infinity.errors import RequestError
from moe_infinity.text.arguments import Arguments
from moe_infinity.text.conversation import Definition
from moe_infinity.text.lark import ANY, Rules, one_of, pattern
from moe_infinity.text.opening import Opening
from moe_infinity.text.parsing.patterns import shortened
from moe_infinity.text.schemas import Budget, Parameters, check_depth
from moe_infinity.text.syntax.formats import CallSyntax
from moe_infinity.text.syntax.markup import TAG, before_fields, fill, tags

_GAP = r"/\n{0,2}/"
_STEPS = 300_000  # of reading all the tools' schemas


@dataclass(frozen=True)
class Calls:
    tools: Sequence[Definition]
    required: bool
    several: bool

    @property
    def are_enforced(self) -> bool:
        return self.required or any(tool.strict for tool in self.tools)


class Grammar:
    def __init__(self, control: Mapping[str, int], end_tokens: Container[int]) -> None:
        """`control` has the tokens that text never matches."""
        self._rules = Rules(control)
        self._ends = {text for text, token in control.items() if token in end_tokens}

    def of_text(self, structure: StructuredOutputsParams) -> str:
        return self._rules.grammar(_structure(self._rules, structure))

    def of_answer(
        self, opening: Opening, structure: StructuredOutputsParams | None, calls: Calls
    ) -> str:
        rules, format = self._rules, opening.format
        lead = rules.literal("" if opening.in_content else format.content.opens)
        answers, talk = [], ANY
        if calls.tools:
            if not format.is_enforceable:
                raise RequestError(
                    "calls cannot be enforced in this checkpoint's response_template"
                )
            talk = self._talk(format.calls, format.content.boundary)
            answers += self._calling(
                opening, calls, talk, may_talk=not (structure or calls.required)
            )
        if structure and not calls.required:
            answers.append(f"{lead} {_structure(rules, structure)}")
        elif not calls.required:
            closes = self._before_the_end(format.content.closes)
            answers += [f"{lead} {talk}", *[f"{lead} {rules.ended(talk, closes)}"] * bool(closes)]
        start = f"({' | '.join(answers)})"
        if opening.may_reason and (syntax := format.reasoning):
            thought = rules.ended(rules.without([syntax.closes]), syntax.closes)
            thought += "" if format.content.opens else f" {_GAP}"
            opened = f"({_GAP} {rules.literal(syntax.opens)} {thought})?"
            start = f"{thought if opening.in_reasoning else opened} {start}"
        return rules.grammar(start)

    def _before_the_end(self, markup: str) -> str:
        """An end token is no part of a grammar."""
        pieces = self._rules.split(markup)
        return "".join(itertools.takewhile(lambda piece: piece not in self._ends, pieces))

    def _talk(self, syntax: CallSyntax, boundary: str) -> str:
        """Text in which the parser finds no call."""
        starts = [boundary]
        if not syntax.is_bare:
            starts += syntax.lead, syntax.also_opens or "", *shortened(syntax)
        markups = [_opener(each).strip() for each in starts if _opener(each).strip()]
        talk = self._rules.without(markups) if markups else ANY
        if syntax.is_bare and syntax.envelope:
            return self._rules.named(rf"{talk} & ~(/\s*\[?\s*\{{/ {ANY})", "TEXT")
        return talk

    def _calling(self, opening: Opening, calls: Calls, talk: str, may_talk: bool) -> list[str]:
        rules, syntax, content = self._rules, opening.format.calls, opening.format.content
        budget = Budget(_STEPS)
        arguments = {x.name: _arguments(rules, syntax, x, budget) for x in calls.tools}

        def any_call(markup: str) -> str:
            choices = (_call(rules, fill(markup, name=k), v) for k, v in arguments.items())
            return rules.named(" | ".join(choices))

        rest = rules.literal(self._before_the_end(syntax.closes))
        if calls.several and syntax.parallel:
            rest = f"{any_call(syntax.between + syntax.call)}* {rest}"
        lead, answers = "" if opening.in_content else content.opens, []
        for opens in [syntax.opens, *filter(None, [syntax.also_opens])]:
            opener = "" if syntax.is_bare else _opener(opens or syntax.lead)
            run = rules.named(f"{any_call((opens + syntax.call).removeprefix(opener))} {rest}")
            after_talk = content.boundary + opener
            if lead or not (may_talk and opener) or content.boundary:
                answers.append(f"{rules.literal(opener)} {run}")
            if may_talk and after_talk:
                answers.append(f"{rules.literal(lead)} {rules.ended(talk, after_talk)} {run}")
            elif lead and opener and content.closes.startswith(opener):  # the run closes it
                answers.append(f"{rules.literal(lead + after_talk)} {run}")
        return answers


def _opener(markup: str) -> str:
    """Through its first tag."""
    lead = before_fields(markup)
    return lead[: TAG.search(lead).end()] if tags(lead) else lead


def _structure(rules: Rules, structure: StructuredOutputsParams) -> str:
    if structure.choice:
        return rules.named(one_of(structure.choice), "CHOICE")
    if structure.regex is not None:
        return pattern(structure.regex)
    schema: Any = {"type": "object"} if structure.json_object else structure.json_schema
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the JSON schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError("the JSON schema must be an object")
    check_depth(schema, "the JSON schema")
    return rules.json(schema)


def _arguments(rules: Rules, syntax: CallSyntax, tool: Definition, budget: Budget) -> str:
    if syntax.text_argument is None:
        return rules.json(tool.parameters | {"type": "object"}, tool.strict)
    return Arguments(rules, syntax, Parameters(tool.parameters, budget, tool.strict)).rule()


def _call(rules: Rules, markup: str, arguments: str) -> str:
    return rules.filled(
        markup, {"arguments": arguments, "id": "/[a-zA-Z0-9]{9}/", "index": "/[0-9]{1,4}/"}
    )
