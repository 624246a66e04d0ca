"""In every syntax, a strict tool's call is valid, and a parsed call is what the model wrote."""

import jsonschema
import pytest
from answering import accepts, after_reasoning, babble, parse, prepare
from hypothesis import given, settings
from hypothesis import strategies as st

from chats import TEMPLATES
from moe_infinity.errors import RequestError
from moe_infinity.text.parsing.calls import ToolCall, write_calls
from moe_infinity.text.parsing.reply import ReplyParser
from moe_infinity.text.syntax.formats import CALLS, Format

ONE_OF_EACH = {syntax: name for name, syntax in TEMPLATES.items()}
UNQUOTED = [syntax for syntax in CALLS if CALLS[syntax].text_argument]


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


def read(syntax, text, schema):
    parser = ReplyParser(Format(None, CALLS[syntax], True), {"find": schema}, 9, False)
    return parser.feed(text, last=True).tool_calls


@pytest.mark.parametrize("syntax", CALLS)
@pytest.mark.parametrize("kind", SCHEMAS)
def test_a_strict_call_is_valid_and_a_valid_one_gets_through(syntax, kind):
    name, (schema, arguments) = ONE_OF_EACH[syntax], SCHEMAS[kind]
    for seed in range(2):
        (call,) = babble(name, seed, strict(schema)).tool_calls
        jsonschema.validate(call.arguments, schema, format_checker=jsonschema.FormatChecker())
    text = write_calls(CALLS[syntax], [ToolCall("find", arguments)])
    assert accepts(name, after_reasoning(name, text), strict(schema))
    assert read(syntax, text, schema) == [ToolCall("find", arguments)]


@pytest.mark.parametrize("syntax", UNQUOTED)
@pytest.mark.parametrize(
    "schema",
    [closed(a=SHORT) | {"not": {"required": ["a"]}}, closed(a={"type": "string", "format": "own"})],
    ids=["not", "format"],
)
def test_what_cannot_be_enforced_is_refused(syntax, schema):
    with pytest.raises(RequestError, match="cannot be enforced"):
        prepare(ONE_OF_EACH[syntax], strict(schema))


BITS = [
    '"',
    "'",
    "\\",
    "\n",
    " ",
    "a",
    "1",
    "true",
    "null",
    "{",
    "}",
    "[",
    "]",
    ":",
    ",",
    "<b>",
    "é",
]
TEXTS = st.lists(st.sampled_from(BITS), max_size=5).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize("syntax", CALLS)
@settings(max_examples=60)
@given(
    calls=st.lists(st.tuples(TEXTS, TEXTS, st.lists(VALUES, max_size=2)), min_size=1, max_size=2)
)
def test_what_is_written_is_read_back(syntax, calls):
    schema = closed(
        a={"type": "string"}, b={"type": "string", "maxLength": 99}, c={"type": "array"}
    )
    calls = calls if CALLS[syntax].parallel else calls[:1]
    calls = [ToolCall("find", dict(zip("abc", each, strict=True))) for each in calls]
    assert read(syntax, write_calls(CALLS[syntax], calls), schema) == calls


@pytest.mark.parametrize("syntax", [x for x in UNQUOTED if not CALLS[x].quote])
@pytest.mark.parametrize("unclosed", ["one", "two"])
def test_a_value_that_is_not_closed_ends_where_the_next_begins(syntax, unclosed):
    call, schema = ToolCall("find", {"a": "one", "b": "two"}), closed(a=SHORT, b=SHORT)
    closer = CALLS[syntax].closes_text.rstrip()
    whole = write_calls(CALLS[syntax], [call])
    text = whole.replace(unclosed + closer, unclosed)
    assert text != whole
    reply = parse(Format(None, CALLS[syntax], True), text, schemas={"find": schema})
    # GLM's last value has no tag after it but the one that ends the run.
    is_ambiguous = syntax.startswith("GLM") and unclosed == "two"
    assert (reply.tool_calls, reply.content) == (([], text) if is_ambiguous else ([call], ""))
