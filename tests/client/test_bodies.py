"""What the APIs' bodies make of a request, with no server."""

import json

import pytest

from moe_client.apis.anthropic import MessagesBody
from moe_client.apis.base import ApiError
from moe_client.apis.openai import ChatBody
from moe_client.apis.responses import ResponsesBody

HI = [{"role": "user", "content": "Hi"}]


def test_half_of_a_surrogate_pair_is_replaced_and_nothing_else():
    text = "a\ud83d b\ude00 😀 \\ud83d \\\ud83d"
    body = ChatBody.read(json.dumps({"model": "a", "messages": [{"content": text}]}).encode())
    assert body.messages == [{"content": "a\ufffd b\ufffd 😀 \\ud83d \\\ufffd"}]


@pytest.mark.parametrize(
    "system",
    [
        "x-anthropic-billing-header: cc_version=2.1.e51; cc_entrypoint=cli; cch=a5145;Be brief",
        [{"type": "text", "text": x} for x in ("x-anthropic-billing-header: a=b;", "Be brief")],
    ],
)
def test_the_billing_header_is_left_out(system):
    ((first, _),) = MessagesBody.read({"model": "a", "messages": HI, "system": system}).prompts()
    assert first == {"role": "system", "content": "Be brief"}


def test_a_tool_is_not_deferred_if_only_a_hosted_search_could_find_it():
    tools = [{"name": "a", "input_schema": {}, "defer_loading": True}]
    tools.append({"type": "tool_search_tool_regex_20251119", "name": "search"})
    (tool,) = MessagesBody.read({"model": "a", "messages": HI, "tools": tools}).parameters()[
        "tools"
    ]
    assert not tool["function"]["defer_loading"]


def test_a_choice_names_a_tool_with_its_namespace():
    tool = {"type": "function", "name": "b"}
    ask = {
        "model": "a",
        "input": "Hi",
        "tools": [{"type": "namespace", "name": "a", "tools": [tool]}],
    }
    body = ResponsesBody.read(ask | {"tool_choice": tool | {"namespace": "a"}})
    assert body.parameters()["tool_choice"]["function"] == {"name": "a.b"}
    assert body.toolbox.origin("b") == body.toolbox.origin("a.b")


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        (ChatBody, {"tools": [{"type": "function"}]}, "tools: a part lacks 'name'"),
        (ChatBody, {"messages": [{"content": [1]}]}, "messages: a part has the wrong type"),
        (ResponsesBody, {"input": 1}, "has the wrong type"),
        (ResponsesBody, {"input": [{"type": "item_reference"}]}, "a stored item is not supported"),
    ],
)
def test_a_part_of_the_wrong_shape_is_named(kind, fields, cause):
    body = kind.read({"model": "a", "messages": HI} | fields)
    with pytest.raises(ApiError) as caught:
        body.prompts(), body.parameters()
    assert (caught.value.status, cause in caught.value.message) == (400, True)
