"""A spreadsheet's columns: the input's, then the answer or each of its fields, then any error."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from moe_client.apis.base import Json
from moe_client.batch.header import folded
from moe_client.batch.output import error_of


def merge_names(known: list[str], names: Iterable[str]) -> None:
    """Add a row's keys to those of earlier rows. A new one goes before the next known one."""
    at = len(known)
    for name in reversed(list(names)):
        if name in known:
            at = known.index(name)
        else:
            known.insert(at, name)


class Columns:
    def __init__(self, inputs: Sequence[str], fields: Sequence[str]) -> None:
        """`fields` are those of the answers' schema, if they have one."""
        self._inputs, self._fields, self.names = inputs, fields, list(inputs)
        for name in (*(fields or ["answer"]), "error"):
            while folded(name) in map(folded, self.names):
                name = f"model_{name}"
            self.names.append(name)

    def row(self, cells: Json, record: Json | None) -> list[Any]:
        answers, error = ([], "not answered yet") if record is None else self._answers(record)
        blanks = [None] * (max(1, len(self._fields)) - len(answers))
        return [*map(cells.get, self._inputs), *answers, *blanks, error]

    def _answers(self, record: Json) -> tuple[list[Any], str | None]:
        if error := error_of(record):
            return [], error
        is_cut = record["finish_reason"] == "length"
        cut = f"cut off after {record['completion_tokens']} tokens" if is_cut else None
        texts = [_said(each) for each in record.get("choices", [record])]
        whole: Any = texts if len(texts) > 1 else texts[0]
        if not self._fields:
            return [whole], cut
        try:
            found = json.loads(whole)
        except (ValueError, TypeError):
            found = None
        if not isinstance(found, dict):
            return [], f"{cut or 'not an object'}: {whole}"
        others = {key: value for key, value in found.items() if key not in self._fields}
        beyond = f"other fields: {json.dumps(others, ensure_ascii=False)}" if others else None
        return list(map(found.get, self._fields)), beyond


def _said(choice: Json) -> Any:
    return choice.get("tool_calls") or choice["text"].strip()
