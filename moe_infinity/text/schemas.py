"""Read a tool's JSON schema, for syntaxes that write each argument apart, and strings unquoted."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from moe_infinity.errors import RequestError

MOST_DEPTH = 64
TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPE_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_DATA = {"const", "enum"}  # their values are not schemas
_MAPS = {"properties", "patternProperties", "dependentSchemas"}  # their keys are not keywords
_UNNEEDED = {
    "$defs",
    "definitions",
    "$id",
    "$schema",
    "title",
    "description",
    "default",
    "examples",
}

Schema = Mapping[str, Any]


def check_depth(value: Any, name: str) -> None:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        level = [
            inner
            for each in level
            if isinstance(each, dict | list)
            for inner in (each.values() if isinstance(each, dict) else each)
        ]
    if level:
        raise RequestError(f"{name} is nested too deeply: the limit is {MOST_DEPTH} levels")


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPE_OF.get(type(value), "object")


@dataclass
class Budget:
    """References can make a small schema expand without end."""

    steps: int

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise RequestError(
                "the tools' schemas are too large, once their references are expanded"
            )


@dataclass(frozen=True)
class Case:
    """One way to satisfy a schema: all of `parts`, without their `$ref`, `allOf` and unions."""

    parts: tuple[Schema, ...]

    def each(self, keyword: str, kind: Any) -> list[Any]:
        return [part[keyword] for part in self.parts if isinstance(part.get(keyword), kind)]

    @property
    def values(self) -> list[Any] | None:
        """None unless they are listed."""
        lists = [*self.each("enum", list), *([x["const"]] for x in self.parts if "const" in x)]
        allowed = [set(map(json.dumps, each)) for each in lists[1:]]
        return [x for x in lists[0] if all(json.dumps(x) in a for a in allowed)] if lists else None

    @property
    def types(self) -> frozenset[str]:
        types = TYPES
        for named in self.each("type", str | list):
            names = set(map(str, named)) if isinstance(named, list) else {named}
            types &= names | ({"integer"} if "number" in names else set())
        return types if (values := self.values) is None else types & set(map(type_of, values))

    @property
    def required(self) -> list[str]:
        return [key for keys in self.each("required", list) for key in keys if isinstance(key, str)]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.each("properties", dict), self.required)))

    @property
    def invites_other_keys(self) -> bool:
        """JSON Schema allows them by default, but a tool that lists its keys seldom means that."""
        given = self.each("additionalProperties", bool | dict)
        return False not in given and bool(given or not self.each("properties", dict))

    def schema_of(self, key: str | None) -> Any:
        """None stands for any key that is not among `keys`."""
        found = []
        for part in self.parts:
            own = part["properties"] if isinstance(part.get("properties"), dict) else {}
            if (schema := own.get(key, part.get("additionalProperties", True))) is not True:
                found.append(schema)
        return {"allOf": found} if len(found) > 1 else found[0] if found else {}


class Parameters:
    """If `strict`, a `oneOf` is refused unless its choices plainly exclude each other."""

    def __init__(self, root: Schema, budget: Budget, strict: bool = False) -> None:
        self._root, self._budget, self.strict = root, budget, strict
        self.objects = [case for case in self.cases(root) if "object" in case.types]

    def types(self, key: str | None) -> frozenset[str]:
        cases = (case for each in self.objects for case in self.cases(each.schema_of(key)))
        self._budget.spend(sum(len(each.parts) for each in self.objects))
        return frozenset().union(*(case.types for case in cases))

    def cases(self, schema: Any, depth: int = 0) -> list[Case]:
        if not isinstance(schema, dict):
            return [] if schema is False else [Case(())]
        if depth > MOST_DEPTH:
            raise RequestError(f"a schema is nested too deeply: the limit is {MOST_DEPTH} levels")
        cases = [Case((schema,))]
        self._budget.spend(_weight(cases))
        for choices in self._choices(schema, depth + 1):
            self._budget.spend(1 + len(choices) * _weight(cases) + len(cases) * _weight(choices))
            cases = [Case(a.parts + b.parts) for a in cases for b in choices]
        if self.strict and "oneOf" in schema:
            for pair in itertools.combinations(cases, 2):
                if not self._exclusive(*pair, depth + 1):
                    raise RequestError("a oneOf whose choices may overlap cannot be enforced")
        return cases

    def _choices(self, schema: Schema, depth: int) -> Iterator[list[Case]]:
        """One case of each list has to hold."""
        own = Case((schema,))
        targets = map(self._target, own.each("$ref", str))
        for inner in itertools.chain(targets, *own.each("allOf", list)):
            yield self.cases(inner, depth)
        for union in (*own.each("anyOf", list), *own.each("oneOf", list)):
            yield [case for inner in union for case in self.cases(inner, depth)]

    def _exclusive(self, first: Case, second: Case, depth: int) -> bool:
        """By their types, their values, or those of a key that one requires."""
        both = Case(first.parts + second.parts)
        self._budget.spend(_weight([both]))
        return not both.types or (
            both.types == {"object"}
            and any(
                not any(case.types for case in self.cases(both.schema_of(key), depth))
                for key in both.required
            )
        )

    def _target(self, reference: str) -> Any:
        first, *path = unquote(reference).split("/")
        found: Any = self._root if first == "#" else None
        for step in path:
            items = {str(at): x for at, x in enumerate(found)} if isinstance(found, list) else found
            name = step.replace("~1", "/").replace("~0", "~")
            found = items.get(name) if isinstance(items, dict) else None
        if found is None:
            raise RequestError(f"the $ref {reference!r:.80} leads nowhere in its schema")
        return found

    def standalone(self, schema: Any) -> dict[str, Any]:
        """A part of the root, with the definitions that it refers to and no others."""
        names: dict[str, str] = {}
        references: list[str] = []

        def copied(value: Any, is_map: bool = False) -> Any:
            self._budget.spend(1)
            if isinstance(value, list):
                return list(map(copied, value))
            if not isinstance(value, dict):
                return value
            if is_map:
                return {key: copied(each) for key, each in value.items()}
            kept = {
                key: each if key in _DATA else copied(each, key in _MAPS)
                for key, each in value.items()
                if key not in _UNNEEDED
            }
            if isinstance(reference := kept.get("$ref"), str):
                if reference not in names:
                    names[reference] = f"d{len(names)}"
                    references.append(reference)
                kept["$ref"] = f"#/$defs/{names[reference]}"
            return kept

        result = copied(schema if isinstance(schema, dict) else {})
        definitions = {names[x]: copied(self._target(x)) for x in references}  # which grows
        return {**result, "$defs": definitions} if definitions else dict(result)


def _weight(cases: list[Case]) -> int:
    """About the work of reading them."""
    listed = (
        x for case in cases for name in ("enum", "required", "type") for x in case.each(name, list)
    )
    return sum(len(case.parts) + 1 for case in cases) + sum(map(len, listed))
