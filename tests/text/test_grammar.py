"""Whatever the masks let through is valid, and what a family's template writes gets through."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest
from answering import accepts, after_reasoning, babble, prepare

from chats import TEMPLATES, TOOLS, format_of
from moe_infinity.errors import RequestError
from moe_infinity.text.syntax.writing import ToolCall, write_calls

HARD = {
    "type": "object",
    "properties": {
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
        "unit": {"type": "string", "enum": ["C", 'F"']},
        "at": {"$ref": "#/$defs/Place"},
    },
    "required": ["zip", "at"],
    "additionalProperties": False,
    "$defs": {"Place": {"type": "array", "items": {"type": "integer"}, "maxItems": 2}},
}
STRICT = [{"function": {"name": "find", "parameters": HARD, "strict": True}}]


@pytest.mark.parametrize("name", TEMPLATES)
def test_required_calls_fit_their_schema(name):
    for seed in range(3):
        reply = babble(name, seed, {"tools": STRICT, "tool_choice": "required"})
        assert reply.tool_calls
        assert not reply.content
        for call in reply.tool_calls:
            jsonschema.validate(call.arguments, HARD)


@pytest.mark.parametrize("name", TEMPLATES)
def test_strict_tools_let_text_and_good_calls_through(name):
    syntax = replace(format_of(name).calls, item=None)  # a grammar has lists as JSON
    chat = {"tools": [{"function": TOOLS[0]["function"] | {"strict": True}}]}

    def passes(*arguments, **options):
        text = write_calls(syntax, [ToolCall("get_weather", each) for each in arguments])
        return accepts(name, after_reasoning(name, text), chat | options)

    good = {"city": "a </b> <c\nd", "hours": [True, False]}
    assert passes(good)
    assert passes(good, good) == syntax.parallel
    assert not passes(good, good, parallel_tool_calls=False)
    assert not passes({"days": 1})
    assert not passes({"city": "a", "days": 1.5}) or syntax.text_argument
    lead = format_of(name).content.opens
    assert accepts(name, after_reasoning(name, f"{lead}It is dry."), chat)


@pytest.mark.parametrize("name", TEMPLATES)
def test_structured_output_is_all_of_the_content(name):
    assert babble(name, 0, {}, guided_choice=["yes"]).content == "yes"


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B", "openai-gpt-oss-120b"])
def test_structure_starts_after_the_reasoning(name):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": HARD}}
    replies = [babble(name, seed, {}, response_format=wanted) for seed in range(12)]
    for reply in replies:
        jsonschema.validate(json.loads(reply.content), HARD)
    assert any(reply.reasoning for reply in replies)


def test_regex_choice_and_json_object():
    name, awkward = "Qwen3-Coder", ['a"b', "/\n", "<tool_call>", "é\\"]
    for seed in range(8):
        assert re.fullmatch(r"\d{2}/[a-c]+", babble(name, seed, guided_regex=r"\d{2}/[a-c]+"))
        assert babble(name, seed, structured_outputs={"choice": awkward}, min_tokens=50) in awkward
        assert isinstance(
            json.loads(babble(name, seed, response_format={"type": "json_object"})), dict
        )


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"guided_regex": "(a"}, "cannot be enforced.*regex"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"guided_json": "{"}, "not JSON"),
        ({"guided_choice": ["a" * 2**20]}, "too large"),
        ({"guided_choice": []}, "at least 1"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "give one"),
        ({"response_format": {"type": "xml"}}, "response_format must be"),
    ],
)
def test_a_bad_grammar_is_refused_by_name(params, cause):
    with pytest.raises(RequestError, match=cause):
        prepare("Qwen3-Coder", **params)
