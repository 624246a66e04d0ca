"""Read arguments that are written one by one between tags, with no quotes around their strings."""

import contextlib
from collections.abc import Container
from typing import Any

import regex

from moe_infinity.text.parsing.patterns import GAP, CallPatterns, begun, either, loose, opener
from moe_infinity.text.parsing.scanner import END, MalformedError, Reading, Scanner, Sink, has
from moe_infinity.text.parsing.tools import Shape
from moe_infinity.text.parsing.values import BRACKETS, SCALARS, Values, escaped, parse_value
from moe_infinity.text.schemas import MOST_DEPTH, TYPES, type_of
from moe_infinity.text.syntax.formats import CallSyntax
from moe_infinity.text.syntax.markup import closer_of
from moe_infinity.text.syntax.writing import dumps

_STRING = frozenset({"string"})


class TaggedArguments:
    """Writes them as a JSON object."""

    def __init__(
        self, scanner: Scanner, write: Sink, syntax: CallSyntax, patterns: CallPatterns
    ) -> None:
        self._scanner, self._write, self._syntax, self._patterns = scanner, write, syntax, patterns

    def read(self, shape: Shape) -> Reading[None]:
        given = set[str]()
        self._write("{")
        while opened := (yield from self._open()):
            form, key = opened
            self._write(f"{', ' * bool(given)}{dumps(key)}: ")
            given.add(key)
            yield from self._value(form, key, shape, given)
        tail = self._patterns.tail
        ends = [self._patterns.ends_call, *([begun(tail)] if tail.strip() else [])]
        yield from self._scanner.expect(f"(?P<stop>){GAP}{either(ends)}")
        self._write("}")

    def _open(self) -> Reading[tuple[str, str] | None]:
        """The next argument's form and key."""
        between = loose(self._syntax.between_arguments)
        for form in self._patterns.forms:
            if found := (yield from self._scanner.match(f"{GAP}(?:{between}{GAP})?{opener(form)}")):
                return form, found["key"]
        return None

    def _value(self, form: str, key: str, of: Shape, given: Container[str]) -> Reading[None]:
        syntax, scanner, pieces = self._syntax, self._scanner, list[str]()
        types = of.of(key).types
        if form == syntax.json_argument:
            types = TYPES - _STRING
        elif syntax.json_argument:
            types = _STRING
        closer = closer_of(form, key)

        def up_to_its_end(sink: Sink) -> Reading[None]:
            return self._up_to_its_end(closer, of, given, sink)

        if syntax.item and types != _STRING and (yield from self._nests()):
            self._write(dumps((yield from self._nested(closer, of.of(key), 1))))
        elif "string" not in types and (yield from scanner.match(rf"(?P<stop>){GAP}[\[{{]")):
            yield from Values(scanner, self._write).value()
            yield from up_to_its_end(pieces.append)
            if "".join(pieces).strip():
                raise MalformedError()
        elif "string" in types and not (yield from scanner.match(_json_start(types))):
            self._write('"')
            yield from up_to_its_end(lambda text: self._write(escaped(text)))
            self._write('"')
        else:
            yield from up_to_its_end(pieces.append)
            self._write(dumps(self._typed("".join(pieces), types)))

    def _up_to_its_end(
        self, closer: str, of: Shape, given: Container[str], sink: Sink
    ) -> Reading[None]:
        """A closing tag is part of the value unless an argument or the call's end follows it. A
        value that has none ends where the next argument begins, or with its call. A call that it
        quotes is passed over whole."""
        patterns, tag = self._patterns, regex.escape(closer.strip())
        follows = [patterns.argument, patterns.ends_call]
        line = r"\n" * closer.endswith("\n")
        unclosed = [f"{line}(?P<opened>)(?P<stop>){patterns.argument}"]
        if patterns.tail.strip():
            # Text may follow a call. It is the value's, if it has a closing tag that nothing opens.
            lead = loose(self._syntax.lead)
            follows.append(f"{loose(patterns.tail)}(?:(?!{tag}|{lead})[^{END}])*+(?:{END}|{lead})")
            ending = f"(?={begun(patterns.tail)}){patterns.ends_call}"
            unclosed.append(f"(?:{line})?(?P<stop>){ending}")
        closed = r"\n?" * closer.startswith("\n") + f"{tag}(?P<stop>){GAP}{either(follows)}"
        ends = [f"(?P<closed>){closed}", f"(?P<end>){END}", f"(?P<quoted>){patterns.quoted}"]
        may_be_unclosed = True
        while True:
            others = [f"(?P<inner>{tag})", *unclosed] if may_be_unclosed else []
            found = yield from self._scanner.until(either(ends + others), sink)
            if has(found, "closed"):
                return
            if has(found, "end"):
                raise MalformedError()
            if has(found, "quoted"):
                sink(found[0])
                found = yield from self._scanner.until(f"{loose(patterns.tail)}|{END}", sink)
                sink(found[0].removesuffix(END))
                continue
            key = found["key"] if has(found, "opened") else None
            may_be_unclosed = not has(found, "inner")
            if may_be_unclosed and (key is None or (of.takes(key) and key not in given)):
                return
            self._scanner.at = found.end()
            sink(found[0])

    def _nests(self) -> Reading[bool]:
        return bool((yield from self._scanner.match(f"(?P<stop>){GAP}{self._patterns.argument}")))

    def _nested(self, closer: str, shape: Shape, depth: int) -> Reading[Any]:
        """A list or an object whose members are tagged too."""
        members: list[tuple[str, Any]] = []
        while opened := (yield from self._open()):
            (form, key), pieces = opened, list[str]()
            is_item = key == self._syntax.item and "array" in shape.types
            inner = shape.of_items() if is_item else shape.of(key)
            closes = closer_of(form, key)
            if depth < MOST_DEPTH and inner.types != _STRING and (yield from self._nests()):
                members.append((key, (yield from self._nested(closes, inner, depth + 1))))
            else:
                yield from self._scanner.until(f"{regex.escape(closes)}|{END}", pieces.append)
                members.append((key, self._typed("".join(pieces), inner.types)))
        yield from self._scanner.expect(GAP + loose(closer))
        is_list = "array" in shape.types and all(key == self._syntax.item for key, _ in members)
        return [value for _, value in members] if is_list else dict(members)

    def _typed(self, text: str, types: frozenset[str]) -> Any:
        """Where the markup does not say whether a value is JSON, its schema decides."""
        if self._syntax.item and not text and "string" not in types:
            return [] if "array" in types else {}
        with contextlib.suppress(ValueError):
            value = parse_value(text)
            is_scalar = any(regex.fullmatch(SCALARS[x], text) for x in types & SCALARS.keys())
            is_nested = type_of(value) in types and text.startswith(tuple(BRACKETS.values()))
            if is_scalar or is_nested or "string" not in types:
                return value
        return text


def _json_start(types: frozenset[str]) -> str:
    """For a value that may turn out not to be a string."""
    starts = (SCALARS.get(x) or regex.escape(BRACKETS[x]) for x in sorted(types - _STRING))
    return f"(?P<stop>){either(starts)}"
