"""OpenAI's API, through the official client."""

import urllib.error
import urllib.request

import openai
import pytest
import torch
from transformers import AutoTokenizer

from harness import PROMPTS, assert_close, greedy

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi 🙂"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 12, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def api(server):
    url = f"{server.gateway}/v1"
    with openai.OpenAI(base_url=url, api_key="sesame", max_retries=0) as client:
        yield client


def test_models(api, checkpoint):
    assert [model.id for model in api.models.list()] == ["tiny"]
    card = api.models.retrieve("tiny--stream")
    assert (card.id, card.max_model_len) == ("tiny", 20400)
    assert api.completions.create(prompt="a", **GREEDY | {"model": str(checkpoint)}).choices


def test_chat_uses_the_checkpoint_s_template(api, checkpoint, reference):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    answer = api.chat.completions.create(messages=CHAT, **GREEDY)
    (choice,) = answer.choices
    assert choice.message.content == tokenizer.decode(
        greedy(reference, prompt, 12), skip_special_tokens=True
    )
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (
        len(prompt),
        len(prompt) + 12,
    )


def test_a_streamed_chat_equals_the_whole_one(api):
    options = GREEDY | {"messages": CHAT, "temperature": 1, "seed": 5, "n": 2}
    whole = api.chat.completions.create(**options)
    *chunks, last = api.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(c.delta.content for c in own) == choice.message.content
        assert [c.finish_reason for c in own if c.finish_reason] == ["length"]
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens >= 32
    assert last.usage.completion_tokens == 24


def test_completions_take_text_ids_and_lists(api):
    both = api.completions.create(prompt=PROMPTS[:2], **GREEDY)
    assert [c.text for c in both.choices] == [
        api.completions.create(prompt=prompt, **GREEDY).choices[0].text for prompt in PROMPTS[:2]
    ]
    assert both.usage.prompt_tokens == 24
    texts = api.completions.create(prompt=["a", "bc"], **GREEDY)
    pieces = api.completions.create(prompt="bc", stream=True, **GREEDY)
    assert "".join(piece.choices[0].text for piece in pieces) == texts.choices[1].text


def test_logprobs(api):
    chat = api.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=3, **GREEDY)
    steps = chat.choices[0].logprobs.content
    assert [len(step.top_logprobs) for step in steps] == [3] * 12
    assert all(step.logprob == step.top_logprobs[0].logprob < 0 for step in steps)
    plain = api.completions.create(prompt="a", logprobs=1, **GREEDY).choices[0].logprobs
    assert len(plain.tokens) == len(plain.token_logprobs) == len(plain.text_offset) == 12


def test_a_logprob_s_bytes_are_its_token_s_own(api):
    chat = api.chat.completions.create(messages=CHAT, logprobs=True, **GREEDY)
    (choice,) = chat.choices
    spelled = b"".join(bytes(step.bytes) for step in choice.logprobs.content)
    assert max(spelled) > 127
    assert len(spelled) == 12
    assert spelled.decode(errors="replace") == choice.message.content


@pytest.mark.parametrize("new", [0, 2])
def test_echo_gives_the_prompt_s_logprobs(api, checkpoint, reference, new):
    text, options = "Water boils at", GREEDY | {"echo": True, "logprobs": 1, "max_tokens": new}
    ids = AutoTokenizer.from_pretrained(checkpoint).encode(text)
    expected = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(13), ids[1:]]
    for prompt in (text, ids):
        (choice,) = api.completions.create(prompt=prompt, **options).choices
        first, *rest = choice.logprobs.token_logprobs
        assert (first, choice.logprobs.top_logprobs[0], len(rest)) == (None, None, 13 + new)
        assert_close(torch.tensor(rest[:13]), expected)
        assert choice.text[:14] == "".join(choice.logprobs.tokens[:14]) == text
    pieces = api.completions.create(prompt=text, stream=True, **options)
    assert "".join(piece.choices[0].text for piece in pieces) == choice.text


def test_what_clients_send_beside_their_question(server):
    question = {"model": "tiny", "messages": CHAT, "max_tokens": 3, "temperature": 0}
    plain = server.post("/v1/chat/completions", question)[1]["choices"]
    advisory = {"metadata": {"a": "b"}, "service_tier": "auto", "store": True, "tools": []}
    advisory |= {"reasoning_effort": "low", "parallel_tool_calls": False, "stop": None}
    assert server.post("/v1/chat/completions", question | advisory)[1]["choices"] == plain
    special = {"logit_bias": {1: 100}, "skip_special_tokens": False}
    (choice,) = server.post("/v1/chat/completions", question | special)[1]["choices"]
    assert choice["message"]["content"] == "<s>" * 3
    endless = {"max_tokens": -1, "min_tokens": 20, "logit_bias": {2: 100}}
    assert (
        server.post("/v1/chat/completions", question | endless)[1]["usage"]["completion_tokens"]
        == 21
    )


def test_llama_cpp_s_and_ollama_s_spellings(server):
    def answer(**fields):
        question = {"model": "tiny", "messages": [{"role": "user", "content": "ab" * 60}]}
        status, body = server.post("/v1/chat/completions", question | {"temperature": 0} | fields)
        return (body["choices"], body["usage"]) if status == 200 else body["error"]

    plain, penalised = (answer(max_tokens=99, repetition_penalty=x)[0] for x in (1, 5))
    idle = {"typical_p": 1, "mirostat": 0, "mirostat_tau": 5, "keep_alive": "5m", "think": False}
    assert answer(n_predict=99, cache_prompt=True, **idle)[0] == plain != penalised
    assert answer(n_predict=99, repeat_penalty=5, repeat_last_n=-1)[0] == penalised
    assert answer(n_predict=99, repeat_penalty=5, repeat_last_n=0)[0] == plain
    windowed = answer(max_tokens=99, repetition_penalty=5, repeat_last_n=64)[0]
    options = {"num_predict": 99, "repeat_penalty": 5, "num_ctx": 4096}
    assert answer(options=options)[0] == windowed != penalised
    usages = (answer(max_tokens=1, cache_prompt=x)[1] for x in (True, False))
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [
        True,
        False,
    ]
    assert answer(typical_p=0.5)["code"] == "unsupported_parameter"
    assert "nearest known one is 'temperature'" in answer(temprature=1)["message"]
    assert "nearest" not in (error := answer(flavour=1))["message"]
    assert error["code"] == "unknown_parameter"


def test_tokenize_and_detokenize(server):
    begun = [{"role": "assistant", "content": "Roses are"}]
    _, found = server.post("/tokenize", {"messages": begun, "continue_final_message": True})
    assert (found["count"], found["max_model_len"]) == (20, 20400)
    assert server.post("/detokenize", found)[1] == {"prompt": "[assistant]Roses are"}
    assert server.post("/tokenize", {"prompt": "a" * 500})[1]["count"] == 500
    assert server.post("/detokenize", {"tokens": [999]})[0] == 400


def test_a_field_is_honoured_or_refused(api, server):
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(api.completions.create(prompt="a", stream=True, stream_options=usage, **GREEDY))
    assert [chunk.usage.completion_tokens for chunk in chunks] == [*range(1, 13), 12]
    for route, field, value in (
        ("/tokenize", "messages", CHAT),
        ("/tokenize", "chat_template", "{{ 1 }}"),
        ("/tokenize", "return_token_strs", True),
        ("/v1/completions", "output_format", "text"),
    ):
        status, body = server.post(route, {"model": "tiny", "prompt": "a", field: value})
        assert status == 400
        assert field in body["error"]["message"]


def test_an_unknown_route_is_named(server):
    status, body = server.post("/v1/embeddings", {})
    assert (status, body["error"]["code"]) == (404, "unknown_url")
    assert "POST /v1/embeddings is not served" in body["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"model": "gpt-9"}, openai.NotFoundError, "gpt-9.*tiny"),
        ({"temperature": -1}, openai.BadRequestError, "temperature"),
        ({"extra_body": {"beams": 2}}, openai.BadRequestError, "unknown.*beams"),
        ({"response_format": {"type": "xml"}}, openai.BadRequestError, "response_format"),
        ({"extra_body": {"best_of": 2}}, openai.BadRequestError, "best_of is not supported"),
        ({"modalities": ["audio"]}, openai.BadRequestError, "modalities is not supported"),
        ({"messages": []}, openai.BadRequestError, "messages"),
        (
            {"messages": [{"role": "user", "content": "x" * 500}]},
            openai.BadRequestError,
            "too long",
        ),
    ],
)
def test_errors_have_openai_s_shape(api, options, kind, cause, stream):
    with pytest.raises(kind, match=cause) as caught:
        api.chat.completions.create(**GREEDY | {"messages": CHAT, "stream": stream} | options)
    assert set(caught.value.body) == {"message", "type", "param", "code"}
    assert (caught.value.code == "context_length_exceeded") == (cause == "too long")


def test_the_key_guards_everything_but_health(api, server):
    with pytest.raises(openai.AuthenticationError):
        api.with_options(api_key="guess").models.list()
    assert server.endpoints.get(server.openai_port, "/health") == ""
    broken = urllib.request.Request(
        f"{api.base_url}completions", b"{", {"Authorization": "Bearer sesame"}
    )
    with pytest.raises(urllib.error.HTTPError, match="400"):
        urllib.request.urlopen(broken, timeout=10)


def test_a_client_that_leaves_frees_its_request(api, server):
    endless = GREEDY | {"prompt": "a", "max_tokens": 20000}
    with api.completions.create(**endless, stream=True) as stream:
        next(stream)
    server.wait_until_idle()
    with pytest.raises(openai.APITimeoutError):
        api.completions.create(**endless, timeout=0.7)
    server.wait_until_idle()
