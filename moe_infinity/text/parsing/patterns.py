"""Patterns for a family's markup, as loose as models write it."""

import functools
from collections.abc import Iterable

import regex

from moe_infinity.text.parsing.scanner import END
from moe_infinity.text.syntax.formats import CallSyntax, Format
from moe_infinity.text.syntax.markup import FIELD, atoms, tags

KEY = r"""[^\s<>/"'](?:[^<>\n]{0,200}?[^\s<>])??"""
GAP = r"\s*+"
NEVER = "(?!)"
_FIELDS = {
    "name": r"(?P<name>[\w.-]{1,200}+)",
    "key": f"(?P<key>{KEY})",
    "id": r"[\w-]++",
    "index": r"\d++",
    "type": r"(?!string)\w++",
}
_QUOTE = r"""["']?+"""
# In a tag, `=x`, `="x"` and ` name="x"` are the same.
_NAMED = regex.compile(r"""(?: name)?="?\$(name|key)"?""")
_ID = regex.compile(r"\[[A-Z_]+\]\$id")  # a tag that models may leave out, with its id


def _pieces(markup: str) -> list[str]:
    pieces: list[str] = []
    for atom in atoms(markup):
        if atom.startswith("<") and FIELD.search(atom):
            for at, part in enumerate(_NAMED.split(atom)):
                named = rf"(?:name{GAP})?+={GAP}{_QUOTE}{_FIELDS.get(part)}{_QUOTE}"
                pieces += [named] if at % 2 else map(_piece, regex.findall(r"\$?\w+|\S", part))
        elif atom.strip():
            pieces.append(_piece(atom))
    return pieces


def _piece(atom: str) -> str:
    return _FIELDS[atom[1:]] if FIELD.fullmatch(atom) else str(regex.escape(atom))


def loose(markup: str) -> str:
    """White space is free between its atoms."""
    if found := _ID.search(markup):
        optional = f"(?:{GAP.join(_pieces(found[0]))})?+"
        return GAP.join([loose(markup[: found.start()]), optional, loose(markup[found.end() :])])
    return GAP.join(_pieces(markup))


def any_part(markup: str) -> str:
    """Any of its atoms may be missing."""
    return "".join(f"(?:{GAP}{piece})?+" for piece in _pieces(markup))


def begun(markup: str) -> str:
    """Its first atom, and any of the others."""
    first, *rest = atoms(markup.strip())
    return loose(first) + any_part("".join(rest))


def either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns) or NEVER})"


def opener(argument: str) -> str:
    """All that comes before the value, which loses only the template's own white space."""
    before = argument.partition("$value")[0]
    return loose(before) + r"\n?+" * before.endswith("\n")


def shortened(syntax: CallSyntax) -> list[str]:
    """What is left of a run's start, if a model leaves out its first tags."""
    starts = (found.start() for found in regex.finditer(r"<|\[[A-Z]", syntax.lead))
    return [(syntax.opens + syntax.head)[at:] for at in starts if syntax.lead[:at].strip()]


class CallPatterns:
    """A match of `first` or `next` ends where the arguments begin, or else at a call that is a JSON
    object. With the group `doubtful`, it might as well be text."""

    def __init__(self, syntax: CallSyntax) -> None:
        self._syntax = syntax
        forms = filter(None, (syntax.guarded_argument, syntax.text_argument, syntax.json_argument))
        self.forms = [] if syntax.quote else list(forms)
        self.argument = either(map(opener, self.forms))
        self.tail = tail = syntax.envelope[1] if syntax.envelope else syntax.tail
        # The start of a call that a value holds.
        self.quoted = loose(syntax.head) + GAP + self.argument if tags(syntax.lead) else NEVER
        openers = filter(None, (syntax.opens, syntax.also_opens))
        runs = [self._head(each) for each in list(openers) or [""]]
        for each in () if syntax.envelope or syntax.head_pattern else shortened(syntax):
            runs.append(f"(?P<doubtful>){loose(each)}{self._arguments()}")
        if (lead := syntax.lead.lstrip()) and (found := tags(lead)) and lead.startswith(found[0]):
            tag = loose(found[0])
            runs[0] = f"(?:{tag}{GAP}){{0,2}}{runs[0]}"
            runs.append(f"{tag}{self._object()}")
        self.first = "(?P<doubtful>)" * syntax.is_bare + either(runs)
        between = any_part(syntax.between) if syntax.envelope else loose(syntax.between)
        self.next = f"{GAP}{between}{GAP}{self._head('')}"
        ahead = either([END, *(loose(x) for x in (syntax.closes, syntax.lead) if x.strip())])
        # What may follow the last argument, if tags are missing.
        self.ends_call = rf"{any_part(tail)}{GAP}(?:{ahead}|{self.next})"
        closers = (x for x in tags(syntax.closes_text + tail) if x.startswith("</"))
        stray = either([r"\}", *map(regex.escape, closers)])
        self.after_call = f"{any_part(tail)}(?:{GAP}{stray})*+"
        self.after_run = any_part((f"]{tail}" if syntax.envelope else "") + syntax.closes)

    def _head(self, opens: str) -> str:
        syntax = self._syntax
        if syntax.envelope:
            return loose((opens + syntax.envelope[0]).rstrip().removesuffix("[")) + self._object()
        return (syntax.head_pattern or loose(opens + syntax.head)) + self._arguments()

    @staticmethod
    def _object() -> str:
        return rf"""{GAP}\[?+{GAP}(?P<object>)(?P<stop>)\{{{GAP}["']"""

    def _arguments(self) -> str:
        """So that a mention of the first tag is no call."""
        if self._syntax.quote:
            return ""
        ends = [begun(self.tail)] if self.tail.strip() else []
        ends += [END] if tags(self._syntax.head.rpartition("$name")[2]) else []
        return f"(?P<stop>){GAP}" + either([r"\{", self.argument, *ends])


class Patterns:
    """What a message may begin with, and what may end content and reasoning. Each alternative has
    the group `thought`, `content`, `calls`, `stray` or `end`."""

    def __init__(self, format: Format, with_calls: bool) -> None:
        content, reasoning = format.content, format.reasoning
        self.calls = CallPatterns(format.calls)
        calls = f"(?P<calls>){self.calls.first}" if with_calls else NEVER
        anywhere = NEVER if format.calls.is_bare else calls
        openers = [calls]
        if reasoning:
            openers.append(f"(?P<thought>){loose(reasoning.opens)}")
        if content.opens:
            line = r"\n" * content.opens.endswith("\n")
            openers.insert(0, f"(?P<content>){content.opens_pattern or loose(content.opens)}{line}")
        message = either(openers)
        self.in_content = either([anywhere, self._ending(content.closes)])
        if content.boundary:
            self.in_content = f"{loose(content.boundary)}{GAP}{message}|{self.in_content}"
        self.at_start = f"{any_part(content.boundary)}{GAP}{message}"
        self.closes = loose(reasoning.closes) if reasoning else NEVER
        if reasoning:  # a closer that closes nothing
            self.at_start += f"|{GAP}(?P<stray>){self.closes}"
            ending = self._ending(reasoning.closes)
            self.in_reasoning = f"(?P<content>){self.closes}|{anywhere}|{ending}"

    @staticmethod
    def _ending(markup: str) -> str:
        """An answer may end at any of its tokens."""
        return f"(?P<end>)(?:{begun(markup)}{GAP})?{END}" if tags(markup) else f"(?P<end>){END}"


patterns_of = functools.lru_cache(16)(Patterns)
