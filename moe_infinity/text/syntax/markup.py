"""Markup as a string with fields, such as `<function=$name>`, and the atoms that it is made of."""

import itertools
from collections.abc import Iterable

import regex

FIELD = regex.compile(r"\$(name|arguments|id|index|key|type|value)")
TAG = regex.compile(r"<[^<>\n]*>|\[/?[A-Z_]+\]")
_ATOM = regex.compile(rf"{TAG.pattern}|\$?\w+|.", regex.S)


def atoms(markup: str) -> list[str]:
    """Tags, words and single characters."""
    return list(_ATOM.findall(markup))


def tags(markup: str) -> list[str]:
    return list(TAG.findall(markup))


def fill(markup: str, **fields: object) -> str:
    return str(FIELD.sub(lambda field: str(fields.get(field[1], field[0])), markup))


def closer_of(argument: str, key: str | None) -> str:
    """What follows an argument's value."""
    return fill(argument.partition("$value")[2], key=key)


def before_fields(markup: str) -> str:
    return str(FIELD.split(markup)[0])


def common_start(*texts: str) -> str:
    """Of whole atoms."""
    return "".join(_alike(map(atoms, texts)))


def common_end(*texts: str) -> str:
    return "".join(reversed(_alike(reversed(atoms(text)) for text in texts)))


def _alike(rows: Iterable[Iterable[str]]) -> list[str]:
    columns = zip(*rows, strict=False)
    return [column[0] for column in itertools.takewhile(lambda x: len(set(x)) == 1, columns)]
