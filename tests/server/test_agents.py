"""Tools, reasoning and structure through the official SDKs.

The model is tiny and random, so its grammars alone keep it on track. Granite does the same freely
in tests/test_granite.py.
"""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from transformers import AutoTokenizer

from harness import greedy
from moe_client import Client
from serving import serve

TEMPLATE = (
    "{% for a in range(loops or 0) %}{% for b in range(loops) %}{% endfor %}{% endfor %}"
    "{% if tools %}{{ tools | map(attribute='function.name') | join }}<tool_call>{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}|{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{{ '<think>' if enable_thinking else '</think>' }}{% endif %}"
)
OPEN = "[assistant]</think>"
HI = [{"role": "user", "content": "Hi"}]


class Weather(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    city: Literal["Oslo", "São Paulo"]
    windy: bool


SCHEMA = Weather.model_json_schema()
FUNCTION = {"name": "weather", "parameters": SCHEMA}


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("agents") / "tiny")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    (folder.parent / "own.jinja").write_text(TEMPLATE, "utf-8-sig")
    return folder


@pytest.fixture(scope="module")
def served(folder):
    flags = "--chat-template", folder.parent / "own.jinja", "--served-model-name", "my model"
    flags += "--api-key", "sesame", "--max-output-len", 200
    with serve("tiny", "--model", folder, *flags, openai=True) as running:
        yield running


def prompt_of(served, **body):
    return served.post("/detokenize", served.post("/tokenize", body)[1])[1]["prompt"]


def test_the_name_the_template_and_the_checkpoint_s_sampling(gpt, folder, reference):
    assert [model.id for model in gpt.models.list()] == ["my model"]
    tokenizer, options = AutoTokenizer.from_pretrained(folder), {"max_tokens": 12, "messages": HI}
    expected = tokenizer.decode(greedy(reference, tokenizer.encode(f"[user]|Hi{OPEN}"), 12))

    def answer(**extra):
        chat = gpt.chat.completions.create(model="my model", **options, seed=1, extra_body=extra)
        return chat.choices[0].message.content

    assert answer() == expected != answer(checkpoint_defaults=False) == answer(top_k=0)


def test_chat_calls_whole_and_streamed(gpt, served):
    tools = [{"type": "function", "function": FUNCTION}]
    ask = {"model": "my model", "messages": HI, "tools": tools, "tool_choice": "required"}
    ask |= {"parallel_tool_calls": False, "reasoning_effort": "none"}
    (whole,) = gpt.chat.completions.create(**ask).choices
    with gpt.chat.completions.stream(**ask) as stream:
        (streamed,) = stream.get_final_completion().choices
    (call,), (twin,) = whole.message.tool_calls, streamed.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", twin.function.arguments)
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    assert whole.message.content is None
    Weather.model_validate_json(call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Dry"}
    history = [*HI, whole.message.model_dump() | {"reasoning": "Hm"}, result]
    assert prompt_of(served, messages=history, tools=tools) == (
        f"weather<tool_call>[user]|Hi[assistant]Hm|{call.function.arguments}[tool]|Dry{OPEN}"
    )


def test_reasoning_has_a_field_of_its_own_in_every_api(gpt, claude, served):
    ask = {"model": "my model", "messages": HI, "max_tokens": 9}
    message = gpt.chat.completions.create(**ask, reasoning_effort="high").choices[0].message
    assert (message.content, message.reasoning_content) == ("", thought := message.reasoning)
    assert thought
    with claude.messages.stream(**ask, thinking={"type": "adaptive"}) as stream:
        answer = stream.get_final_message()
    assert ([x.thinking for x in answer.content], answer.stop_reason) == ([thought], "max_tokens")
    response = gpt.responses.create(
        model="my model", input="Hi", max_output_tokens=9, reasoning={"effort": "low"}
    )
    assert (response.output[0].content[0].text, response.status) == (thought, "incomplete")
    assert response.usage.output_tokens_details.reasoning_tokens > 0
    with Client(served.url) as client:
        own = client.generate(HI, max_tokens=9, temperature=0, reasoning_effort="low")
    assert (own.text, own.reasoning) == ("", thought)


@pytest.mark.parametrize(
    "budget",
    [
        {"thinking_token_budget": 0},
        {"reasoning_budget_tokens": 0},
        {"thinking_budget_tokens": 0},
        {"reasoning": {"max_tokens": 0}},
        {"thinking": {"type": "enabled", "budget_tokens": 0}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_thinking_budget_in_every_spelling(served, budget):
    ask = {"model": "my model", "messages": HI, "max_tokens": 20, "think": True}
    message = served.post("/v1/chat/completions", ask | budget)[1]["choices"][0]["message"]
    assert (bool(message["content"]), message.get("reasoning")) == (True, None)


def test_anthropic_s_thinking_budget(claude):
    thinking = {"type": "enabled", "budget_tokens": 6}
    answer = claude.messages.create(model="my model", messages=HI, max_tokens=40, thinking=thinking)
    assert [block.type for block in answer.content] == ["thinking", "text"]
    assert 0 < len(answer.content[0].thinking) <= 9  # a character is finished first


def test_thinking_is_switched_in_every_spelling(served):
    def thinks(**fields):
        ask = {"model": "my model", "messages": HI, "max_tokens": 9} | fields
        return "reasoning" in served.post("/v1/chat/completions", ask)[1]["choices"][0]["message"]

    assert [thinks(enable_thinking=True), thinks(think="high"), thinks(think=True)] == [True] * 3
    assert [thinks(enable_thinking=False), thinks(thinking={"type": "disabled"})] == [False] * 2


def test_a_stop_string_does_not_end_the_reasoning(gpt):
    ask = {"model": "my model", "messages": HI, "max_tokens": 30, "reasoning_effort": "high"}
    thought = gpt.chat.completions.create(**ask).choices[0].message.reasoning
    stop = next(letter for letter in thought if letter.isalnum() and letter.isascii())
    (choice,) = gpt.chat.completions.create(**ask, stop=[stop]).choices
    assert (choice.message.reasoning, choice.finish_reason) == (thought, "length")


def test_a_template_that_loops_is_stopped_while_others_are_answered(gpt, served):
    ask = {"model": "my model", "messages": HI, "max_tokens": 1}
    endless, answered = ask | {"chat_template_kwargs": {"loops": 99999}}, 0
    with ThreadPoolExecutor(1) as pool:
        looping = pool.submit(served.post, "/v1/chat/completions", endless)
        while not looping.done():
            answered += gpt.chat.completions.create(**ask).usage.completion_tokens
            time.sleep(0.5)
    status, body = looping.result()
    assert (status, "takes more than 10 s" in body["error"]["message"]) == (400, True)
    assert answered > 3


def test_a_pydantic_object_from_every_api(gpt, claude):
    ask = {"model": "my model", "messages": HI, "max_tokens": 99}
    parsed = gpt.chat.completions.parse(**ask, response_format=Weather).choices[0].message.parsed
    assert isinstance(parsed, Weather)
    assert claude.messages.parse(**ask, output_format=Weather).parsed_output == parsed
    assert (
        gpt.responses.parse(model="my model", input=HI, text_format=Weather).output_parsed == parsed
    )


def test_responses_call_and_take_the_result(gpt, served):
    ask = {"model": "my model", "instructions": "Help", "tools": [{"type": "function", **FUNCTION}]}
    forced = ask | {"input": HI, "tool_choice": {"type": "function", "name": "weather"}}
    with gpt.responses.with_streaming_response.create(**forced, stream=True) as raw:
        lines = [line[6:] for line in raw.iter_lines() if line.startswith("data: ")]
    events = [pydantic.TypeAdapter(ResponseStreamEvent).validate_json(line) for line in lines]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    (call,) = Response.model_validate(served.post("/v1/responses", forced)[1]).output
    assert (events[-1].type, events[-1].response.output[0].arguments) == (
        "response.completed",
        call.arguments,
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Dry"}
    with gpt.responses.stream(**ask, input=[*HI, call, result], max_output_tokens=5) as stream:
        *_, last = stream
    expected = (
        f"weather<tool_call>[system]|Help[user]|Hi[assistant]|{call.arguments}[tool]|Dry{OPEN}"
    )
    assert last.response.usage.input_tokens == len(expected.encode())
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
        gpt.responses.create(model="my model", input="Hi", previous_response_id="resp_1")


def test_messages_call_and_take_the_result(claude):
    ask = {
        "model": "my model",
        "system": "Help",
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
    }
    forced = ask | {"messages": HI, "max_tokens": 10**6, "timeout": 60}
    forced["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
    whole = claude.messages.create(**forced)
    with claude.messages.stream(**forced) as stream:
        (twin,) = stream.get_final_message().content
    (call,) = whole.content
    assert (whole.stop_reason, call.name, call.input) == ("tool_use", "weather", twin.input)
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "Dry"}],
    }
    history = [*HI, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    arguments = json.dumps(call.input, ensure_ascii=False)
    expected = f"weather<tool_call>[system]|Help[user]|Hi[assistant]|{arguments}[tool]|Dry{OPEN}"
    assert claude.messages.count_tokens(**ask, messages=history).input_tokens == len(
        expected.encode()
    )
    text = claude.messages.create(**ask, messages=history, max_tokens=20).content[0].text
    stop = next(letter for letter in text[1:] if letter.isalnum() and letter.isascii())
    cut = claude.messages.create(**ask, messages=history, max_tokens=20, stop_sequences=[stop])
    assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", stop)
    assert cut.usage.input_tokens + cut.usage.cache_read_input_tokens == len(expected.encode())


def test_errors_have_anthropic_s_shape(claude):
    ask = {"model": "my model", "max_tokens": 1, "messages": HI}
    picture = [{"role": "user", "content": [{"type": "image"}]}]
    cases = [
        (claude.with_options(api_key="guess"), {}, "authentication_error", "key"),
        (claude, {"model": "other"}, "not_found_error", "other"),
        (claude, {"messages": picture}, "invalid_request_error", "'image' is not supported"),
        (claude, {"messages": [{"role": "user"}]}, "invalid_request_error", "lacks 'content'"),
    ]
    for client, options, kind, cause in cases:
        with pytest.raises(anthropic.APIStatusError, match=cause) as caught:
            client.messages.create(**ask | options)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)
