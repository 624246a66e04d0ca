"""The gateway's OpenAPI description. Routes read their own bodies, so they declare them here."""

import importlib.metadata
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from moe_client.apis.base import Body, Json
from moe_infinity.engine.params import SamplingParams

_REFERENCE = "#/components/schemas/{model}"
_definitions: Json = {}  # that the bodies refer to


def _schema(model: type[BaseModel]) -> Json:
    schema = model.model_json_schema(ref_template=_REFERENCE)
    _definitions.update(schema.pop("$defs", {}))
    return schema


def taking(model: type[BaseModel]) -> Json:
    """A route's `openapi_extra`."""
    schema = _schema(model)
    if issubclass(model, Body):
        # Their defaults are left out: the gateway's come from the checkpoint.
        for name, field in _schema(SamplingParams)["properties"].items():
            schema["properties"].setdefault(
                name, {k: v for k, v in field.items() if k != "default"}
            )
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def describe(app: FastAPI) -> Json:
    name = "moe-infinity-triton"
    whole = get_openapi(title=name, version=importlib.metadata.version(name), routes=app.routes)
    components = whole.setdefault("components", {})
    components["schemas"] = components.get("schemas", {}) | _definitions
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return whole | {"security": [{"key": []}, {}]}


def type_of(schema: Any) -> str:
    """In a few words."""
    if "anyOf" in schema:
        return " or ".join(x for x in map(type_of, schema["anyOf"]) if x != "null")
    if schema.get("type") == "array":
        return f"array of {type_of(schema.get('items', {}))}"
    return str(schema.get("type", "object" if "$ref" in schema else "any"))
