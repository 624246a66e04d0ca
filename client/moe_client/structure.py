"""`--schema` and `--choices`: what an answer must look like, and how the model is told."""

import csv
import json
from pathlib import Path
from typing import Any

from moe_client.errors import ClientError

_KEYWORDS = {"type", "properties", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.expanduser().read_bytes())
    except OSError as error:
        raise ClientError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ClientError(f"{path} is not JSON: {error}") from None


def structure_options(schema: Path | None, choices: str | None) -> dict[str, Any]:
    """The sampling parameters that enforce either."""
    if schema is not None and choices is not None:
        raise ClientError("give --schema or --choices, not both")
    if choices is not None:
        (cells,) = csv.reader([choices.replace("\n", ",")], skipinitialspace=True)
        if len(names := list(dict.fromkeys(filter(None, map(str.strip, cells))))) < 2:
            raise ClientError("--choices needs two or more, with commas between them")
        return {"guided_choice": names}
    return {} if schema is None else {"guided_json": _read_schema(schema)}


def _read_schema(path: Path) -> dict[str, Any]:
    """Properties that it does not list are ruled out, as they would have no column."""
    match read_json(path):
        case {"json_schema": {"schema": dict(schema)}} | {"name": _, "schema": dict(schema)}:
            pass  # as OpenAI's requests have it
        case dict(schema) if schema.keys() & _KEYWORDS:
            pass
        case _:
            raise ClientError(
                f'{path} is not a JSON schema, such as {{"type": "object", "properties": '
                '{"city": {"type": "string"}}, "required": ["city"]}'
            )
    if fields_of(schema) and not schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        return {"type": "object", "additionalProperties": False} | schema
    return schema


def fields_of(schema: dict[str, Any] | None) -> list[str]:
    properties = (schema or {}).get("properties")
    return list(properties) if isinstance(properties, dict) else []


def hint(options: dict[str, Any]) -> str | None:
    """Masks alone would force a model into a form that it knows nothing of."""
    if isinstance(choices := options.get("guided_choice"), list):
        return f"Answer with one of: {', '.join(map(str, choices))}."
    if schema := options.get("guided_json"):
        return f"Answer in JSON that fits this schema: {json.dumps(schema, ensure_ascii=False)}"
    return None
