"""In every syntax, a strict tool's call is valid, and a valid call gets through its grammar."""

import jsonschema
import pytest
from answering import accepts, after_reasoning, babble, parse, prepare

from chats import TEMPLATES, format_of
from moe_infinity.errors import RequestError
from moe_infinity.text.syntax.writing import ToolCall, write_calls

SYNTAXES = {name: format_of(name).calls for name in TEMPLATES}
UNQUOTED = [name for name, x in SYNTAXES.items() if x.text_argument and not x.is_python]


def closed(**properties):
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | required


SHORT, DIGIT = {"type": "string", "maxLength": 3}, {"type": "integer", "minimum": 0, "maximum": 9}
# Each has arguments that fit it.
SCHEMAS = {
    "a $ref": ({"$ref": "#/$defs/A", "$defs": {"A": closed(a=DIGIT)}}, {"a": 1}),
    "an allOf": (
        {"allOf": [closed(a=DIGIT, b=SHORT), {"properties": {"a": {"minimum": 5}}}]},
        {"a": 7, "b": '"a"'},
    ),
    "a union": (
        {"anyOf": [closed(kind={"const": "a"}, a=DIGIT), closed(kind={"const": "b"}, b=SHORT)]},
        {"kind": "b", "b": "12"},
    ),
    "strings by reference": (
        closed(a={"$ref": "#/$defs/A"}, b={"allOf": [SHORT]}) | {"$defs": {"A": SHORT}},
        {"a": "1", "b": "[]"},
    ),
    "strings that look like JSON": (
        closed(a={"enum": ["1", "true", "null"]}, b={"type": "string", "pattern": "^[0-9]$"}),
        {"a": "true", "b": "7"},
    ),
    "several types": (
        closed(a={"type": ["string", "null"], "maxLength": 4}, b={"enum": [1, "a", None]}),
        {"a": None, "b": "a"},
    ),
    "a format": (closed(a={"type": "string", "format": "date"}), {"a": "2024-02-29"}),
}


def strict(schema):
    tools = [{"function": {"name": "find", "parameters": schema, "strict": True}}]
    return {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("kind", SCHEMAS)
def test_a_strict_call_is_valid_and_a_valid_one_gets_through(name, kind):
    schema, arguments = SCHEMAS[kind]
    for seed in range(2):
        (call,) = babble(name, seed, strict(schema)).tool_calls
        jsonschema.validate(call.arguments, schema, format_checker=jsonschema.FormatChecker())
    text = write_calls(SYNTAXES[name], calls := [ToolCall("find", arguments)])
    assert accepts(name, after_reasoning(name, text), strict(schema))
    assert parse(format_of(name), text, schemas={"find": schema}, cuts=()).tool_calls == calls


@pytest.mark.parametrize("name", UNQUOTED)
@pytest.mark.parametrize(
    "schema",
    [closed(a=SHORT) | {"not": {"required": ["a"]}}, closed(a={"type": "string", "format": "own"})],
    ids=["not", "format"],
)
def test_what_cannot_be_enforced_is_refused(name, schema):
    with pytest.raises(RequestError, match="cannot be enforced"):
        prepare(name, strict(schema))
