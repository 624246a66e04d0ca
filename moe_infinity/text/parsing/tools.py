"""What the parser knows of a request's tools."""

import contextlib
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from moe_infinity.errors import RequestError
from moe_infinity.text.schemas import TYPES, Budget, Case, Parameters

_STEPS = 50_000  # of reading one call's schema


@dataclass(frozen=True)
class Tools:
    schemas: Mapping[str, Mapping[str, Any]]  # the parameters of those that may be called, by name
    barred: Container[str] = ()  # the client has these, and would run them, but has ruled them out

    def __bool__(self) -> bool:
        return bool(self.schemas)

    def allow(self, name: str, is_doubtful: bool) -> bool:
        """A call of an unknown tool is passed on, so that the agent can correct it."""
        return name in self.schemas or not (is_doubtful or name in self.barred)

    def shape(self, name: str) -> "Shape":
        for schema in (self.schemas.get(name, {}), {}):
            with contextlib.suppress(RequestError):
                parameters = Parameters(schema, Budget(_STEPS))
                break
        return Shape(parameters, parameters.objects)


@dataclass(frozen=True)
class Shape:
    """What a schema says of a value. One that cannot be read says nothing."""

    parameters: Parameters
    cases: list[Case]

    @property
    def types(self) -> frozenset[str]:
        return frozenset[str]().union(*(case.types for case in self.cases)) or TYPES

    @property
    def keys(self) -> set[str]:
        return {key for case in self.cases for key in case.keys}

    def takes(self, key: str) -> bool:
        return key in self.keys or not self.keys or any(x.invites_other_keys for x in self.cases)

    def of(self, key: str) -> "Shape":
        return self._inner([case.schema_of(key) for case in self.cases])

    def of_items(self) -> "Shape":
        return self._inner([each for case in self.cases for each in case.each("items", dict)])

    def _inner(self, schemas: list[Any]) -> "Shape":
        cases = []
        with contextlib.suppress(RequestError):
            cases = [case for schema in schemas for case in self.parameters.cases(schema)]
        return Shape(self.parameters, cases)
