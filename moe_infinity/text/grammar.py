"""Write down, in llguidance's Lark, what an answer may be: reasoning, then structure or calls."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import llguidance
import regex

from moe_infinity.engine.params import StructuredOutputsParams
from moe_infinity.errors import RequestError
from moe_infinity.text.calls import FIELD, is_plain_text
from moe_infinity.text.conversation import Definition
from moe_infinity.text.formats import CallSyntax, ReasoningSyntax

_ANY = "/(?s:.*)/"
_GAP = r"/\n{0,2}/"
# With free white space, a small model can go on writing it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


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
    rules = _Rules(control)
    lead = rules.literal(reasoning.syntax.then) if reasoning else ""
    answers = []
    if calls and calls.tools:
        runs, may_talk = rules.named(_runs(rules, calls)), not (structure or calls.required or lead)
        begin = rules.until if may_talk else rules.literal
        answers += [f"{begin(opens)} {runs}" for opens in calls.syntax.openers]
    if not (calls and calls.required):
        answers.append(f"{lead} {_structure(rules, structure) if structure else _ANY}")
    start = f"({' | '.join(answers)})"
    if reasoning:
        syntax = reasoning.syntax
        thought = f"{rules.until(syntax.closes)} {rules.literal(syntax.between_turns) or _GAP}"
        opened = f"({_GAP} {rules.literal(syntax.opens)} {thought})?"
        start = f"{thought if reasoning.is_open else opened} {start}"
    return "\n".join([f"start: {start}", *rules.lines])


class _Rules:
    """Each method gives an expression. Users' text goes in as JSON strings, or escaped."""

    def __init__(self, control: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._control = control
        self._split = regex.compile(r"(\L<control>)", control=control or ["\0"]).split

    def named(self, body: str, name: str = "rule", options: str = "") -> str:
        name += str(len(self.lines))
        self.lines.append(f"{name}{options}: {body}")
        return name

    def literal(self, markup: str) -> str:
        pieces = enumerate(self._split(markup))
        return " ".join(f"<[{self._control[x]}]>" if at % 2 else _text(x) for at, x in pieces if x)

    def until(self, markup: str) -> str:
        """Any text, and then the markup."""
        text, *rest = self._split(markup)
        if not rest:
            return self.named(f"{_ANY} {_text(text)}", options="[lazy]")
        before = self.named(f"{_ANY} {_text(text)}", "TEXT") if text else _ANY
        return f"{before} {self.literal(''.join(rest))}"

    def filled(self, template: str, fields: Mapping[str, Callable[[], str]]) -> str:
        parts = enumerate(FIELD.split(template))
        return " ".join(fields[part]() if at % 2 else self.literal(part) for at, part in parts)

    def json(self, schema: Any, strict: bool = True) -> str:
        """Unless `strict`, keywords that cannot be enforced are passed over."""
        options = _SPACING | {"lenient": not strict, "coerce_one_of": not strict}
        schema = schema if isinstance(schema, dict) else {}
        return self.named(f"%json {json.dumps(schema | {'x-guidance': options})}")


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _structure(rules: _Rules, structure: StructuredOutputsParams) -> str:
    if structure.choice:
        return rules.named(" | ".join(map(_text, structure.choice)), "CHOICE")
    if structure.regex is not None:
        return f"/{llguidance.regex_to_lark(structure.regex, 'dw')}/"
    schema: Any = {"type": "object"} if structure.json_object else structure.json_schema
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the JSON schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError("the JSON schema must be an object")
    return rules.json(schema)


def _runs(rules: _Rules, calls: Calls) -> str:
    """All that follows the first `opens`."""
    syntax = calls.syntax
    call = rules.named(" | ".join(_call(rules, syntax, tool) for tool in calls.tools))
    between = syntax.between
    if syntax.one_per_run:
        between = syntax.closes + between + syntax.opens
    more = f"({rules.literal(between)} {call})*" if calls.several and syntax.parallel else ""
    before, after = syntax.around
    return f"{rules.literal(before)} {call} {more} {rules.literal(after + syntax.closes)}"


def _call(rules: _Rules, syntax: CallSyntax, tool: Definition) -> str:
    fields = {
        "arguments": lambda: _arguments(rules, syntax, tool),
        "id": lambda: "/[a-zA-Z0-9]{9}/",
        "index": lambda: "/[0-9]{1,4}/",
    }
    return rules.filled(syntax.call.replace("$name", tool.name), fields)


def _arguments(rules: _Rules, syntax: CallSyntax, tool: Definition) -> str:
    schema = tool.parameters
    if syntax.text_argument is None:
        return rules.json({"type": "object"} | schema, tool.strict)
    shared: dict[str, Any] = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    comma = rules.literal(syntax.between_arguments)
    # Built from the end: the rest as it is at the start, and as it is after some argument.
    first = later = '""'
    for key, own in reversed((schema.get("properties") or {}).items()):
        own = own if isinstance(own, dict) else {}
        argument = rules.named(_argument(rules, syntax, key, own, shared, tool.strict))
        optional = key not in schema.get("required", ())
        first = rules.named(f"{argument} {later}" + f" | {first}" * optional)
        later = rules.named(f"({comma} {argument}){'?' * optional} {later}")
    return first


def _argument(
    rules: _Rules,
    syntax: CallSyntax,
    key: str,
    schema: dict[str, Any],
    shared: dict[str, Any],
    strict: bool,
) -> str:
    assert syntax.text_argument is not None
    is_text = is_plain_text(schema)
    template = syntax.text_argument if is_text else syntax.json_argument or syntax.text_argument
    before, _, after = template.partition("$value")
    head = rules.filled(before, {"key": lambda: _text(key)})
    if not is_text:
        return f"{head} {rules.json(shared | schema, strict)} {rules.literal(after)}"
    if "enum" not in schema:
        return f"{head} {rules.until(after)}"
    return f"{head} ({' | '.join(_text(str(x)) for x in schema['enum'])}) {rules.literal(after)}"
