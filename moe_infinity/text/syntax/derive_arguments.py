"""Derive how a template writes a call's arguments."""

from dataclasses import dataclass
from typing import Any, Self

import regex

from moe_infinity.text.syntax.markup import common_end, common_start, fill
from moe_infinity.text.syntax.probe import IDS, KEYS, NAMES, NUMBER, TEXT, Probe
from moe_infinity.text.syntax.writing import ToolCall

_FIELDS = {"$name": NAMES, "$key": KEYS, "$id": IDS, "$value": (TEXT, str(NUMBER))}
_OBJECT = regex.compile(r'\{\s*"\$key":\s*"\$value"\s*\}')
_MARKUP = "<&\n"


def normalised(text: str) -> str:
    """With fields in the place of a probe's marks."""
    for field, marks in _FIELDS.items():
        text = regex.sub("|".join(marks), field, text)
    return text


def repeated(before: str, between: str, after: str) -> tuple[str, str, str, str, str]:
    """From the text around two of a kind: what opens them, what comes before and after each, what
    separates them, and what closes them."""
    tail = common_start(between, after)
    if "$key" in tail:  # a closing tag; what follows it may begin any tag
        tail = regex.match(r".*\$key[^>]*>?", tail, regex.S)[0]
    head = common_end(before, between := between.removeprefix(tail))
    return (
        before.removesuffix(head),
        head,
        tail,
        between.removesuffix(head),
        after.removeprefix(tail),
    )


@dataclass(frozen=True)
class Arguments:
    forms: dict[str, Any]  # fields of a `CallSyntax`

    def replaced(self, text: str) -> str:
        """With $arguments in the place of each call's one argument."""
        if self.forms:
            return text.replace(self.forms["text_argument"], "$arguments")
        return str(_OBJECT.sub("$arguments", text))

    @classmethod
    def derive(cls, probe: Probe) -> Self | None:
        def rendered(*values: Any) -> str:
            return normalised(
                probe.answer(ToolCall(NAMES[0], dict(zip(KEYS, values, strict=False))))
            )

        if _OBJECT.search(one := rendered(TEXT)):
            return cls({})
        if len(around := rendered(TEXT, TEXT).split("$value")) != 3:
            return None
        _, head, tail, between, _ = repeated(*around)
        as_text = f"{head}$value{tail}"
        if "$key" not in head or one.count(as_text) != 1:
            return None
        before, after = one.split(as_text)

        def form(value: Any) -> str | None:
            text = rendered(value)
            fits = text.startswith(before) and text.endswith(after)
            return text[len(before) : len(text) - len(after)] if fits else None

        forms: dict[str, Any] = {"text_argument": as_text, "between_arguments": between}
        number, listed = form(NUMBER), form([TEXT]) or ""
        if number and number != as_text:
            is_typed = "number" in number and "array" in listed
            forms["json_argument"] = number.replace("number", "$type") if is_typed else number
            if tail and fill(number, value=f"{tail}$value{tail}") == as_text:
                forms["quote"] = tail
        item = regex.search(r"\w+(?=>\$value)", listed)
        if item and listed == head + fill(as_text, key=item[0]) + tail:
            forms["item"] = item[0]
        guarded = (form(TEXT + _MARKUP + TEXT) or "").replace(f"$value{_MARKUP}$value", "$value")
        if guarded.count("$value") == 1 and guarded != as_text:
            forms["guarded_argument"] = guarded
        return cls(forms)
