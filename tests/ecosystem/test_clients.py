"""Other people's clients, on Granite. `make ecosystem` installs them and runs this."""

import asyncio
import json

import agents
import anthropic
import lm_eval
import openai
import pydantic
import pytest
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from transformers import AutoTokenizer

from harness import GRANITE
from moe_infinity import MoE
from serving import serve
from tiny import load_reference

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get a city's weather.", "parameters": CITY}
ABOUT = "Ada Lovelace was born in 1815. Give her name and year of birth as JSON."


class Person(pydantic.BaseModel):
    name: str
    born: int


def get_weather(city: str) -> str:
    """Get a city's weather."""
    return f"It is 17 degrees in {city}."


@pytest.fixture(scope="module")
def served():
    flags = GRANITE, "--dtype", "float32", "--max-output-len", 100, "--offload-path", "none"
    with serve("granite", *flags, openai=True) as running:
        yield running


@pytest.mark.parametrize("streamed", [False, True])
def test_openai(served, streamed):
    client = openai.OpenAI(base_url=f"{served.gateway}/v1", api_key="none")

    def ask(messages):
        options = {"model": GRANITE, "temperature": 0, "messages": messages}
        options["tools"] = [{"type": "function", "function": FUNCTION}]
        if not streamed:
            return client.chat.completions.create(**options).choices[0].message
        with client.chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0].message

    (call,) = (message := ask(QUESTION)).tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    turn = {"role": "tool", "tool_call_id": call.id, "content": result}
    assert "17" in ask([*QUESTION, message, turn]).content
    person = client.responses.parse(model=GRANITE, input=ABOUT, text_format=Person, temperature=0)
    assert person.output_parsed.born == 1815


@pytest.mark.parametrize("streamed", [False, True])
def test_anthropic(served, streamed):
    client = anthropic.Anthropic(base_url=served.gateway, api_key="none")
    common = {"model": GRANITE, "max_tokens": 100, "extra_body": {"temperature": 0}}

    def ask(messages):
        tools = [
            {"name": "get_weather", "description": FUNCTION["description"], "input_schema": CITY}
        ]
        if not streamed:
            return client.messages.create(**common, messages=messages, tools=tools).content
        with client.messages.stream(**common, messages=messages, tools=tools) as stream:
            return stream.get_final_message().content

    (call,) = ask(QUESTION)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert "17" in ask([*QUESTION, *turns])[0].text
    about = [{"role": "user", "content": ABOUT}]
    assert (
        client.messages.parse(**common, messages=about, output_format=Person).parsed_output.born
        == 1815
    )


def test_langchain(served):
    model = ChatOpenAI(
        model=GRANITE, base_url=f"{served.gateway}/v1", api_key="none", temperature=0
    )
    weather = tool(get_weather)
    bound = model.bind_tools([weather])
    first, *rest = bound.stream(QUESTION)
    for message in (bound.invoke(QUESTION), sum(rest, first)):
        (call,) = message.tool_calls
        assert "17" in bound.invoke([*QUESTION, message, weather.invoke(call)]).content
    assert model.with_structured_output(Person).invoke(ABOUT).born == 1815


def test_the_agents_sdk(served):
    async def streamed(agent):
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result

    async def run():
        client = openai.AsyncOpenAI(base_url=f"{served.gateway}/v1", api_key="none")
        common = {"name": "helper", "model": agents.OpenAIResponsesModel(GRANITE, client)}
        common["model_settings"] = agents.ModelSettings(temperature=0)
        agent = agents.Agent(**common, tools=[agents.function_tool(get_weather)])
        for result in (await agents.Runner.run(agent, QUESTION), await streamed(agent)):
            assert "17" in result.final_output
        person = await agents.Runner.run(agents.Agent(**common, output_type=Person), ABOUT)
        assert person.final_output.born == 1815

    agents.set_tracing_disabled(True)
    asyncio.run(run())


def test_lm_eval_scores_as_its_own_hf_model_does(served, tmp_path):
    """The questions are model-written."""
    rows = [
        ("The capital of France is", ["Rome", "Paris", "a small town"], 1),
        ("Water freezes at", ["zero degrees Celsius", "noon", "100 degrees"], 0),
        ("A spider has", ["two legs", "six wings", "eight legs"], 2),
        ("7 times 8 is", ["54", "56", "58"], 1),
    ]
    lines = (json.dumps({"text": text, "choices": x, "gold": gold}) for text, x, gold in rows)
    (tmp_path / "quiz.jsonl").write_text("\n".join(lines))
    files = {"data_files": {"test": str(tmp_path / "quiz.jsonl")}, "cache_dir": str(tmp_path)}
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "text", "doc_to_choice": "choices"}
    task |= {"doc_to_target": "gold", "metric_list": [{"metric": "acc"}]}

    def scores(model):
        found = lm_eval.simple_evaluate(model, tasks=[dict(task)], bootstrap_iters=0)
        answers = [x for sample in found["samples"]["quiz"] for x in sample["filtered_resps"]]
        return pytest.approx([x for x, _ in answers], abs=1e-3), [x for _, x in answers]

    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    expected = scores(HFLM(load_reference(GRANITE), tokenizer=tokenizer))
    url = f"{served.gateway}/v1/completions"
    remote = scores(LocalCompletionsAPI(model=GRANITE, base_url=url, batch_size=4))
    with MoE(GRANITE, dtype="float32") as model:
        local = scores(HFLM(model, tokenizer=tokenizer))
    for found in (remote, local):
        assert (found[0].expected, found[1]) == expected
