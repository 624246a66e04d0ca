"""Give a chat template the reasoning effort nearest to the one asked for, of those that it has."""

from dataclasses import dataclass
from typing import Any, Self

import regex

from moe_infinity.text.syntax.probe import Probe, thinking

_LEVELS = {
    **dict.fromkeys(("none", "no_think"), 0),
    **{name: at for at, name in enumerate(("minimal", "low", "medium", "high", "xhigh", "max"), 1)},
}
_USUAL = "low", "medium", "high"  # a template may take these without naming them
_VARIABLE = regex.compile(r"\b(?:reasoning|thinking)_(?:effort|strength)\b")


@dataclass(frozen=True)
class Efforts:
    names: frozenset[str]  # of the template's variables
    levels: tuple[str, ...]

    @classmethod
    def learn(cls, probe: Probe, source: str) -> Self:
        if not (names := frozenset(_VARIABLE.findall(source))):
            return cls(names, ())
        named = (x for x in _LEVELS if x in _USUAL or f'"{x}"' in source or f"'{x}'" in source)
        return cls(names, tuple(x for x in named if probe.prompt(**dict.fromkeys(names, x))))

    def variables(self, effort: str) -> dict[str, Any]:
        """Of two that are as near, the higher. One that we do not know is passed on."""
        if (wanted := _LEVELS.get(effort)) is None:
            return thinking(True) | dict.fromkeys(self.names, effort)
        levels = [x for x in self.levels if _LEVELS[x] or not wanted]
        nearest = min(reversed(levels), key=lambda x: abs(_LEVELS[x] - wanted), default=None)
        return thinking(wanted > 0) | (dict.fromkeys(self.names, nearest) if nearest else {})
