"""Write down, in llguidance's Lark, what an answer may be: reasoning, then structure or calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moe_infinity.engine.params import StructuredOutputsParams
from moe_infinity.errors import RequestError
from moe_infinity.text.arguments import Arguments
from moe_infinity.text.conversation import Definition
from moe_infinity.text.lark import ANY, Rules, one_of, pattern
from moe_infinity.text.schemas import Budget, Parameters, check_depth
from moe_infinity.text.syntax.formats import CallSyntax, ReasoningSyntax

_GAP = r"/\n{0,2}/"
_STEPS = 300_000  # of reading all the tools' schemas


@dataclass(frozen=True)
class Calls:
    syntax: CallSyntax
    tools: Sequence[Definition]
    required: bool
    several: bool

    @property
    def are_enforced(self) -> bool:
        return self.required or any(tool.strict for tool in self.tools)


@dataclass(frozen=True)
class Reasoning:
    syntax: ReasoningSyntax
    is_open: bool  # the prompt has begun it; otherwise the model may


def write_grammar(
    control: Mapping[str, int],
    structure: StructuredOutputsParams | None,
    calls: Calls | None = None,
    reasoning: Reasoning | None = None,
) -> str:
    """`control` has the tokens that text never matches."""
    rules = Rules(control)
    lead = rules.literal(reasoning.syntax.then) if reasoning else ""
    answers, talk = [], ANY
    if calls and calls.tools:
        runs, openers = rules.named(_runs(rules, calls)), calls.syntax.openers
        talk = rules.without([*openers, *calls.syntax.opener_parts])
        may_talk = not (structure or calls.required or lead)
        answers += [
            f"{rules.ended(talk, x) if may_talk else rules.literal(x)} {runs}" for x in openers
        ]
    if not (calls and calls.required):
        answers.append(f"{lead} {_structure(rules, structure) if structure else talk}")
    start = f"({' | '.join(answers)})"
    if reasoning:
        syntax = reasoning.syntax
        thought = rules.ended(rules.without([syntax.closes]), syntax.closes)
        thought += f" {rules.literal(syntax.between_turns) or _GAP}"
        opened = f"({_GAP} {rules.literal(syntax.opens)} {thought})?"
        start = f"{thought if reasoning.is_open else opened} {start}"
    return rules.grammar(start)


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


def _runs(rules: Rules, calls: Calls) -> str:
    """All that follows the first `opens`."""
    syntax, budget = calls.syntax, Budget(_STEPS)
    call = rules.named(" | ".join(_call(rules, syntax, tool, budget) for tool in calls.tools))
    between = rules.literal(syntax.separator)
    more = f"({between} {call})*" if calls.several and syntax.parallel else ""
    before, after = syntax.around
    return f"{rules.literal(before)} {call} {more} {rules.literal(after + syntax.closes)}"


def _call(rules: Rules, syntax: CallSyntax, tool: Definition, budget: Budget) -> str:
    def arguments() -> str:
        if syntax.text_argument is None:
            return rules.json(tool.parameters | {"type": "object"}, tool.strict)
        return Arguments(rules, syntax, Parameters(tool.parameters, budget, tool.strict)).rule()

    fields = {
        "arguments": arguments,
        "id": lambda: "/[a-zA-Z0-9]{9}/",
        "index": lambda: "/[0-9]{1,4}/",
    }
    return rules.filled(syntax.call.replace("$name", tool.name), fields)
