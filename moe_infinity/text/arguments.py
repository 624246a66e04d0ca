"""The grammar of a call's arguments, in a syntax that writes each apart, and strings unquoted."""

from collections.abc import Iterator
from typing import Any

import regex

from moe_infinity.errors import RequestError
from moe_infinity.text.lark import ANY, Rules, one_of, pattern, text
from moe_infinity.text.parsing.patterns import KEY
from moe_infinity.text.parsing.values import BARE_KEY, BRACKETS, SCALARS
from moe_infinity.text.schemas import Case, Parameters
from moe_infinity.text.syntax.formats import CallSyntax
from moe_infinity.text.syntax.markup import before_fields, closer_of

_UNENFORCED = {"not", "if", "$dynamicRef"}
_UNENFORCED_OF_OBJECTS = _UNENFORCED | {
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "enum", "const"),
    *("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
}
_OTHER_KEY = "/[A-Za-z0-9_.-]+/"
_LOOKS_AROUND = regex.compile(r"\(\?<?[=!]|\\[1-9bB]")

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(\d{{4}}-({_DAY})|\d\d(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET, _HEX = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]"
_GROUPS = rf"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,%d}})?"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_URI = rf"([-A-Za-z0-9._~:/?@!$&'()*+,;=]|%{_HEX}{{2}})*"
_FORMATS = {  # those that llguidance enforces inside JSON
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+D|\d+M(\d+D)?|\d+Y(\d+M(\d+D)?)?)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"[-A-Za-z0-9_%+']+(\.[-A-Za-z0-9_%+']+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|"
    + "|".join(f"{_GROUPS % at}::{_GROUPS % (5 - at)}" for at in range(6)),
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][-A-Za-z0-9+.]*:{_URI}(#{_URI})?",
}


class Arguments:
    def __init__(self, rules: Rules, syntax: CallSyntax, parameters: Parameters) -> None:
        assert syntax.text_argument is not None
        self._rules, self._syntax, self._parameters = rules, syntax, parameters
        self._as_text = syntax.text_argument
        self._closer = syntax.closes_text
        # The parser ends a value at these, or at the tags that begin with them.
        ends = self._closer, syntax.tail, self._as_text, syntax.lead
        self._ends = [word for each in ends for word in before_fields(each).split()[:1]]
        if guarded := syntax.guarded_argument:
            head, tail = guarded.split("$value")
            own = self._as_text.partition("$value")[0]
            self._ends += head.removeprefix(own), tail.removesuffix(self._closer)

    def rule(self) -> str:
        choices = [rule for case in self._parameters.objects if (rule := self._object(case))]
        if not choices:
            raise RequestError("a tool's parameters cannot be enforced: no object satisfies them")
        return self._rules.named(" | ".join(choices))

    def _object(self, case: Case) -> str | None:
        """None if nothing satisfies it."""
        self._check(case, _UNENFORCED_OF_OBJECTS)
        rules, keys, required = self._rules, case.keys, set(case.required)
        comma = rules.literal(self._syntax.between_arguments)
        # Built from the end: the rest as it is at the start, and as it is after some argument.
        first = later = '""'
        invites = case.invites_other_keys and "$key" not in self._closer
        if invites and (other := self._argument(case, None)):
            later = rules.named(f"({comma} {other})*")
            first = rules.named(f"({other} {later})?")
        for key in reversed(keys):
            optional = key not in required
            if argument := self._argument(case, key):
                first = rules.named(f"{argument} {later}" + f" | {first}" * optional)
                later = rules.named(f"({comma} {argument}){'?' * optional} {later}")
            elif not optional:
                return None
        return first

    def _argument(self, of: Case, key: str | None) -> str | None:
        rules, parameters, schema = self._rules, self._parameters, of.schema_of(key)
        cases, choices, syntax = parameters.cases(schema), [], self._syntax
        bare = [case for case in cases if "string" in case.types and not syntax.is_python]
        if strings := list(filter(None, map(self._string, bare))):
            value = f"({' | '.join(strings)}) & {rules.without(self._ends)}"
            if not syntax.json_argument:
                value += "".join(f" & ~({x})" for x in self._read_as_json(parameters.types(key)))
            for form in filter(None, (self._as_text, syntax.guarded_argument)):
                closer = closer_of(form, key)
                choices.append(f"{self._head(form, key)} {rules.ended(value, closer)}")
        types = frozenset[str]().union(*(case.types for case in cases))
        if others := sorted(types - {"string"} if bare else types):
            if bare:
                schema = {"allOf": [schema, {"type": others}]}
            form = syntax.json_argument or self._as_text
            value = rules.json(parameters.standalone(schema), parameters.strict)
            closer = rules.literal(closer_of(form, key))
            choices.append(f"{self._head(form, key)} {value} {closer}")
        return rules.named(" | ".join(choices)) if choices else None

    def _head(self, form: str, key: str | None) -> str:
        if key is None:
            known = [x for case in self._parameters.objects for x in case.keys]
            name = self._rules.named(_OTHER_KEY + f" & ~{one_of(known)}" * bool(known), "KEY")
        elif regex.fullmatch(BARE_KEY if self._syntax.quote else KEY, key):
            name = text(key)
        else:
            raise RequestError(f"the parameter {key!r:.80} cannot be written in this model's calls")
        fields = {"key": name, "type": "/number|boolean|null|array|object/"}
        return self._rules.filled(form.partition("$value")[0], fields)

    def _read_as_json(self, types: frozenset[str]) -> Iterator[str]:
        """Text that the parser would not take for a string, or the lexer for the other type."""
        for name in sorted(types):
            if name in SCALARS:
                yield f"/{SCALARS[name]}/ ({text(self._closer[0])} {ANY})?"
            elif name in BRACKETS:
                yield f"{text(BRACKETS[name])} {ANY}"

    def _string(self, case: Case) -> str | None:
        self._check(case, _UNENFORCED)
        least = int(max(case.each("minLength", int | float), default=0))
        most: Any = min(map(int, case.each("maxLength", int | float)), default="")
        if most != "" and most < least:
            return None
        terms = [f"/(?s:.{{{least},{most}}})/"]
        if (values := case.values) is not None:
            terms.append(one_of(x for x in values if isinstance(x, str)))
        for each in case.each("pattern", str):
            if self._parameters.strict or not _LOOKS_AROUND.search(each):
                terms.append(_searched(each))
        for name in case.each("format", str):
            if name in _FORMATS:
                terms.append(pattern(_FORMATS[name]))
            elif self._parameters.strict:
                raise RequestError(f"the format {name!r:.80} cannot be enforced")
        return self._rules.named(" & ".join(terms), "STRING")

    def _check(self, case: Case, unenforced: set[str]) -> None:
        if self._parameters.strict and (
            found := [x for p in case.parts for x in unenforced if x in p]
        ):
            raise RequestError(f"the keyword {min(found)} cannot be enforced in this model's calls")


def _searched(expression: str) -> str:
    """A schema's pattern may match anywhere, unless it has anchors. A terminal matches whole."""
    branches, depth, start = [], 0, 0
    for token in regex.finditer(r"\\.|\[(?:\\.|[^\]\\])*+\]?|[()|]", expression, regex.S):
        depth += (token[0] == "(") - (token[0] == ")")
        if token[0] == "|" and not depth:
            branches.append(expression[start : token.start()])
            start = token.end()
    return f"({' | '.join(map(_padded, [*branches, expression[start:]]))})"


def _padded(branch: str) -> str:
    before = "" if regex.match(r"(\((\?:)?)*\^", branch) else ANY
    after = "" if regex.search(r"(?r)(?<!\\)(\\\\)*\$\)*\Z", branch) else ANY
    return f"{before} {pattern(f'({branch})')} {after}"
