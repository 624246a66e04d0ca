"""Small requests of the shapes that coding agents send, to a scripted Qwen3.5.

tests/ecosystem/test_coding_agents.py runs the agents themselves.
"""

import datetime
import json

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from moe_client import Client
from moe_infinity.text.syntax.writing import ToolCall
from scripted import save_scripted
from serving import serve

CONTEXT, POEM = 16000, "".join(f'Line {at} of a "poem" </parameter> é\n' for at in range(12))
WRITE = ToolCall("write", {"path": "poem.txt", "text": POEM})
SCRIPT = [
    [("task-write", WRITE), ("result-written", "It is written.")],
    [("task-patch", ToolCall("patch", {"input": POEM.upper()}))],
    [("task-spawn", ToolCall("helpers.spawn", {"count": 2}))],
    [("task-talk", "Gladly.")],
]
SCHEMA = {"type": "object", "properties": {key: {"type": "string"} for key in WRITE.arguments}}
COUNT = {"type": "object", "properties": {"count": {"type": "integer"}}}
CHAT_TOOLS = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]
CLAUDE_TOOLS = [{"name": "write", "input_schema": SCHEMA}]
CODEX_TOOLS = [
    {"type": "function", "name": "write", "parameters": SCHEMA, "strict": False},
    {"type": "custom", "name": "patch", "description": "Edit", "format": {"type": "text"}},
    {
        "type": "namespace",
        "name": "helpers",
        "description": "Other agents",
        "tools": [{"type": "function", "name": "spawn", "parameters": COUNT}],
    },
    {"type": "web_search", "external_web_access": False},
]
IMAGE = "A" * 3_000_000  # far more than the context


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = save_scripted(tmp_path_factory.mktemp("scripted") / "a", "Qwen3.5-4B", SCRIPT, CONTEXT)
    with serve("a", model, openai=True) as running:
        yield running


def events_of(gpt, task, **options):
    ask = {"model": "a", "input": task, "tools": CODEX_TOOLS, "stream": True} | options
    with gpt.responses.with_streaming_response.create(**ask) as raw:
        lines = [line[6:] for line in raw.iter_lines() if line.startswith("data: ")]
    return [pydantic.TypeAdapter(ResponseStreamEvent).validate_json(line) for line in lines]


def deltas(events, kind):
    return [event.delta for event in events if event.type == f"response.{kind}.delta"]


def test_a_chat_s_arguments_come_as_they_are_written(gpt, served):
    ask = {"model": "a", "messages": [user("task-write")], "tools": CHAT_TOOLS, "max_tokens": 32000}
    choices = [chunk.choices[0] for chunk in gpt.chat.completions.create(**ask, stream=True)]
    first, *rest = calls = [call for x in choices for call in x.delta.tool_calls or ()]
    assert (first.function.name, choices[-1].finish_reason) == ("write", "tool_calls")
    assert len(rest) > 8
    assert not any(call.id or call.function.name for call in rest)
    (whole,) = gpt.chat.completions.create(**ask).choices[0].message.tool_calls
    assert "".join(call.function.arguments for call in calls) == whole.function.arguments
    assert json.loads(whole.function.arguments) == WRITE.arguments
    with Client(served.url) as client:
        pieces = list(client.stream(ask["messages"], tools=CHAT_TOOLS, max_tokens=None))
    (call,) = (call for piece in pieces for call in piece.tool_calls)
    assert call.arguments == WRITE.arguments
    assert {delta.id for piece in pieces for delta in piece.tool_call_deltas} == {call.id}


def test_a_message_s_arguments_come_as_they_are_written(claude):
    ask = {"model": "a", "messages": [user("task-write")], "tools": CLAUDE_TOOLS}
    with claude.messages.stream(**ask, max_tokens=32000) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        thought, call = stream.get_final_message().content
    assert len(pieces) > 8
    assert (thought.thinking, call.input) == ("Hm.", json.loads("".join(pieces)))
    assert call.input == WRITE.arguments


def test_functions_custom_tools_and_namespaces(gpt, served):
    pieces = deltas(events := events_of(gpt, "task-write"), "function_call_arguments")
    assert len(pieces) > 8
    assert "".join(pieces) == events[-1].response.output[-1].arguments
    pieces = deltas(events := events_of(gpt, "task-patch"), "custom_tool_call_input")
    patch = events[-1].response.output[-1]
    assert len(pieces) > 8
    assert (patch.type, patch.input, "".join(pieces)) == ("custom_tool_call", *[POEM.upper()] * 2)
    spawn = events_of(gpt, "task-spawn")[-1].response.output[-1]
    assert (spawn.namespace, spawn.name, spawn.arguments) == ("helpers", "spawn", '{"count": 2}')
    assert served.log.count("Tools of type 'web_search' are left out") == 1
    picture = [{"type": "input_image", "image_url": IMAGE}]
    history = [
        user("task-write"),
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        *(patch, {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": picture}),
        spawn,
        {"type": "function_call_output", "call_id": spawn.call_id, "output": "result-written"},
    ]
    assert events_of(gpt, history)[-1].response.output_text == "It is written."


def test_a_chat_s_custom_tool(gpt):
    tools = [{"type": "custom", "custom": {"name": "patch"}}, {"type": "web_search"}]
    ask = {"model": "a", "messages": [user("task-patch")], "tools": tools}
    message = gpt.chat.completions.create(**ask).choices[0].message
    (call,) = message.tool_calls
    assert call.custom.input == POEM.upper()
    chunks = (x.choices[0].delta for x in gpt.chat.completions.create(**ask, stream=True))
    assert "".join(x.custom["input"] for y in chunks for x in y.tool_calls or ()) == POEM.upper()
    ask["messages"] += [message, {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    assert gpt.chat.completions.create(**ask).usage.prompt_tokens > len(POEM)


def test_a_call_that_is_cut_off_is_length_and_no_markup(gpt, claude):
    ask = {"model": "a", "messages": [user("task-write")], "max_tokens": 6}
    (choice,) = gpt.chat.completions.create(**ask, tools=CHAT_TOOLS).choices
    message = choice.message
    assert (choice.finish_reason, message.content, message.tool_calls) == ("length", "", None)
    cut = claude.messages.create(**ask, tools=CLAUDE_TOOLS)
    assert (cut.stop_reason, [block.type for block in cut.content]) == ("max_tokens", ["thinking"])
    events = events_of(gpt, "task-patch", max_output_tokens=6)
    done = [event.item.type for event in events if event.type == "response.output_item.done"]
    assert (events[-1].type, done) == ("response.incomplete", ["reasoning"])


def test_a_new_session_hits_its_preamble(claude):
    def cached(stamp, task, date="1 May", folder="one"):
        rules = "Work with care. " * 200 + f"Keep notes in /notes/-src-{folder}. " + "Go. " * 400
        rules += f"\n\nToday is {date} {datetime.date.today().year}. Directory: /src/{folder}\n"
        system = f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cch={stamp};", rules
        reminder = {"type": "text", "text": "Mind the rules. " * 20}
        messages = [user([reminder, {"type": "text", "text": task}])]
        messages.append({"role": "system", "content": "You are in a folder. " * 20})
        usage = claude.messages.create(
            model="a",
            system=[{"type": "text", "text": text} for text in system],
            messages=messages,
            tools=CLAUDE_TOOLS,
            max_tokens=32000,
            thinking={"type": "adaptive"},
        ).usage
        return usage.cache_read_input_tokens, usage.input_tokens

    _, whole = cached("a1", "One task-talk")
    assert cached("b2", "Another task-talk")[0] > whole - 560  # all before the task
    assert cached("c3", "One task-talk", "2 May")[0] > whole - 970  # all before the date
    assert cached("d4", "One task-talk", folder="two")[0] > whole - 2590  # and before the folder


def test_a_result_with_an_image_or_a_reference_and_a_deferred_tool(claude):
    later = {"name": "later", "description": "x" * 500, "input_schema": {}, "defer_loading": True}
    tools = [*CLAUDE_TOOLS, later, {"type": "web_search_20250305", "name": "web_search"}]
    call = {"type": "tool_use", "id": "a", "name": "write", "input": {}}

    def answer(*parts, tools=tools):
        result = [{"type": "text", "text": "result-written"}, *parts]
        result = {"type": "tool_result", "tool_use_id": "a", "content": result}
        messages = [user("task-write"), {"role": "assistant", "content": [call]}, user([result])]
        message = claude.messages.create(model="a", messages=messages, tools=tools, max_tokens=99)
        assert message.content[-1].text == "It is written."
        return message.usage.input_tokens + message.usage.cache_read_input_tokens

    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": IMAGE},
    }
    assert (plain := answer()) == answer(tools=CLAUDE_TOOLS) < answer(image) < plain + 100
    assert answer({"type": "tool_reference", "tool_name": "later"}) > plain + 500


def test_a_chat_is_not_stuck_on_its_history(served):
    call = {"id": "a", "function": {"name": "write", "arguments": '{"path": "poe'}}
    result = [{"type": "text", "text": "result-written \ud83d"}]  # half of an emoji
    result.append({"type": "image_url", "image_url": {"url": IMAGE}})
    messages = [user("task-write"), {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": result})
    _, body = served.post("/v1/chat/completions", {"model": "a", "messages": messages})
    assert body["choices"][0]["message"]["content"] == "It is written."


def test_a_generous_max_tokens_is_lowered_and_a_long_prompt_keeps_its_code(gpt, served):
    prompt = "a" * (CONTEXT - 3) + "task-write"
    answer = gpt.completions.create(model="a", prompt=prompt, max_tokens=32000)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (CONTEXT, "length")
    long = [user("a" * CONTEXT)]
    for route, body in (("chat/completions", {"messages": long}), ("responses", {"input": long})):
        status, answer = served.post(f"/v1/{route}", {"model": "a", "stream": True} | body)
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
