"""Both Triton models, on the real server, through plain tritonclient and HTTP."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.http
from transformers import AutoTokenizer
from tritonclient.utils import InferenceServerException

from harness import PROMPTS, assert_close, greedy, random_prompts, wait_for
from moe_client import Client
from moe_infinity.hf.fallback.padding import pad
from serving import HTTP_KEY
from tiny import VOCABULARY

ENDLESS = {"ignore_eos": True}
GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


def test_unary_returns_the_prompt_its_answer_and_the_last_logits(server, reference):
    result = server.unary(
        [PROMPTS[0]], 8, outputs=["output_ids", "logits"], sampling_parameters=ENDLESS
    )
    ids = PROMPTS[0] + greedy(reference, PROMPTS[0])
    assert result.as_numpy("output_ids").tolist() == [ids]
    assert_close(
        torch.tensor(result.as_numpy("logits")), reference(torch.tensor([ids[:-1]])).logits[:, -1]
    )
    assert server.unary([PROMPTS[0]], 1).as_numpy("logits") is None


def test_padded_rows_each_with_their_own_temperature(server, reference):
    batch = {name: x.int().numpy() for name, x in pad(PROMPTS, reference).items()}
    options = np.array([[json.dumps(ENDLESS | {"seed": 1}).encode()]] * 3, dtype=object)
    rows = server.unary(
        batch.pop("input_ids"), 8, [0, 5, 0], **batch, sampling_parameters=options
    ).as_numpy("output_ids")
    same = [row[-8:].tolist() == greedy(reference, p) for row, p in zip(rows, PROMPTS, strict=True)]
    assert same == [True, False, True]


def test_a_row_that_ends_early_is_filled_with_eos(server):
    result = server.unary([PROMPTS[1]], 6, sampling_parameters={"logit_bias": {"2": 100}})
    assert result.as_numpy("output_ids").tolist() == [PROMPTS[1] + [2] * 6]


def test_unary_over_http(server, reference):
    arrays = {
        "input_ids": ("INT32", np.array([PROMPTS[1]], dtype=np.int32)),
        "tensor_of_seq_len": ("INT32", np.full((1, 3), 77, dtype=np.int32)),
        "temperature": ("FP32", np.zeros((1, 1), dtype=np.float32)),
    }
    inputs = [
        tritonclient.http.InferInput(name, array.shape, kind).set_data_from_numpy(array)
        for name, (kind, array) in arrays.items()
    ]
    with tritonclient.http.InferenceServerClient(
        server.endpoints.address(server.endpoints.http)
    ) as http:
        assert http.infer("tiny", inputs, headers=HTTP_KEY).as_numpy("output_ids")[
            0, -3:
        ].tolist() == greedy(reference, PROMPTS[1], 3)


def test_bad_requests_fail_alone_and_name_the_cause(server, reference):
    bad = {
        "outside the vocabulary": ([[5, VOCABULARY]], 4, 0),
        "token id -1": ([[-1]], 4, 0),
        "prompt is empty": ([[]], 4, 0),
        "temperature.*-1": ([[5]], 4, -1),
        "temperature.*nan": ([[5]], 4, np.nan),
        "max_input_len": ([[5] * 401], 4, 0),
        "max_output_len": ([[5]], 20001, 0),
        "tensor_of_seq_len is empty": ([[5]], 0, 0),
        "batch-size must be <= 16": ([[5]] * 17, 4, 0),
    }
    prompts = random_prompts(*range(3, 43))  # more than the backend has threads for calls
    with ThreadPoolExecutor(50) as pool:
        good = [pool.submit(server.unary, [p], 12, sampling_parameters=ENDLESS) for p in prompts]
        refused = {cause: pool.submit(server.unary, *request) for cause, request in bad.items()}
    for cause, future in refused.items():
        with pytest.raises(InferenceServerException, match=cause):
            future.result()
    for prompt, future in zip(prompts, good, strict=True):
        assert future.result().as_numpy("output_ids")[0, -12:].tolist() == greedy(
            reference, prompt, 12
        )


def test_a_short_request_that_arrives_late_finishes_first(server):
    with Client(server.url) as client:
        long = client.stream(PROMPTS[0], max_tokens=20000, ignore_eos=True)
        next(long)
        assert server.unary([PROMPTS[1]], 4).as_numpy("output_ids").shape == (1, 9)
        wait_for(lambda: server.metric("moe_batch_size") == 1)
        long.close()
    server.wait_until_idle()


def test_a_unary_client_that_gives_up_frees_its_request(server):
    with pytest.raises(InferenceServerException, match="Deadline"):
        server.unary([PROMPTS[0]], 20000, timeout=0.7, sampling_parameters=ENDLESS)
    server.wait_until_idle()


def test_a_request_s_timeout_is_its_deadline(server):
    with pytest.raises(InferenceServerException, match="deadline"):
        server.stream(
            {"timeout": 300_000}, text_input="a", sampling_parameters=GREEDY | {"max_tokens": 20000}
        )
    server.wait_until_idle()


def test_streamed_pieces_join_to_the_whole_answer(server, reference, tokenizer):
    prompt = "Grüße, 世界 🙂"
    tokens = greedy(reference, tokenizer.encode(prompt), 24)
    pieces = server.stream(text_input=prompt, stream=True, sampling_parameters=GREEDY)
    (whole,) = server.stream(text_input=prompt, sampling_parameters=GREEDY)
    text = b"".join(piece.as_numpy("text_output").item() for piece in pieces).decode()
    assert [piece.as_numpy("output_ids").item() for piece in pieces] == tokens
    assert text == tokenizer.decode(tokens, skip_special_tokens=True)
    assert whole.as_numpy("text_output").item().decode() == prompt + text
    assert whole.as_numpy("output_ids").tolist() == [tokenizer.encode(prompt) + tokens]


def test_optional_outputs(server, reference):
    names = [
        "finish_reason",
        "logprobs",
        "cumulative_logprob",
        "num_input_tokens",
        "num_output_tokens",
    ]
    (result,) = server.stream(
        input_ids=np.array([PROMPTS[1]], dtype=np.int32),
        exclude_input_in_output=True,
        sampling_parameters=GREEDY | {"max_tokens": 3, "logprobs": 2},
        **{f"return_{name}": True for name in names},
    )
    reason, logprobs, total, *counts = (result.as_numpy(name).item() for name in names)
    tokens = greedy(reference, PROMPTS[1], 3)
    expected = (
        reference(torch.tensor([PROMPTS[1] + tokens])).logits[0, -4:-1].log_softmax(-1).topk(2)
    )
    steps = json.loads(logprobs)
    assert (reason, counts) == (b"length", [5, 3])
    assert [list(map(int, step)) for step in steps] == expected.indices.tolist()
    assert_close(torch.tensor([[e["logprob"] for e in s.values()] for s in steps]), expected.values)
    assert total == pytest.approx(float(expected.values[:, 0].sum()), rel=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_vllm_s_sample_client_sends_no_batch_dimension(server, stream):
    options = {"temperature": "0", "top_p": "0.95", "max_tokens": "9"}
    pieces = server.stream(
        suffix="--vllm",
        text_input=np.array([b"Hello"], dtype=object),
        stream=np.array([stream]),
        sampling_parameters=np.array([json.dumps(options).encode()], dtype=object),
        exclude_input_in_output=np.array([True]),
    )
    (whole,) = server.stream(text_input="Hello", sampling_parameters=options)
    texts = [text for piece in pieces for text in piece.as_numpy("text_output")]
    assert b"".join([b"Hello", *texts]) == whole.as_numpy("text_output").item()
    assert len(texts) == (9 if stream else 1)


def test_genai_perf_s_input_and_request_parameters(server):
    options = {"max_tokens": "5", "min_tokens": "5"}
    pieces = server.stream(
        text_input="hi", stream=True, exclude_input_in_output=True, sampling_parameters=options
    )
    assert len(pieces) == 5
    assert (
        len(
            server.stream({"parameters": ENDLESS | {"max_tokens": 3}}, text_input="hi", stream=True)
        )
        == 3
    )


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"sampling_parameters": {"temprature": 1}}, "unknown.*'temprature'.*'temperature'"),
        ({"sampling_parameters": "{"}, "not valid JSON"),
        ({"sampling_parameters": "[1]"}, "JSON object"),
        ({"sampling_parameters": "[" * 100_000}, "nested too deeply"),
        ({"sampling_parameters": " " * 300_000}, "too large"),
        ({"sampling_parameters": {"n": 129}}, "'n'.*128"),
        ({"sampling_parameters": {"stop": ["x"] * 65}}, "'stop'.*64"),
        ({"sampling_parameters": {"logit_bias": {"999": 1}}}, "logit_bias.*vocabulary"),
        ({"sampling_parameters": {"min_tokens": 9, "max_tokens": 3}}, "min_tokens"),
        ({"text_input": ""}, "empty"),
        ({"text_input": b"\xff\xfe"}, "UTF-8"),
        ({"text_input": "x" * 3_000_000}, "too long"),
        ({"messages": "[]"}, "exactly one"),
        ({"stream": True, "exclude_input_in_output": False}, "exclude_input_in_output"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_streaming_model_refuses(server, arrays, cause):
    with pytest.raises(InferenceServerException, match=cause):
        server.stream(**{"text_input": "hi"} | arrays)


def test_rows_that_differ_in_an_option_of_the_request_are_refused(server):
    texts, options = ([[b"a"], [b"b"]], [[b'{"echo": true}'], [b"{}"]])
    with pytest.raises(InferenceServerException, match="the same echo"):
        server.stream(
            text_input=np.array(texts, object), sampling_parameters=np.array(options, object)
        )


def test_http_generate_and_generate_stream(server):
    def post(route, **body):
        url = f"http://127.0.0.1:{server.endpoints.http}/v2/models/tiny--stream/{route}"
        request = urllib.request.Request(url, json.dumps(body).encode(), HTTP_KEY)
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.read().decode()

    options = GREEDY | {"temperature": 0.7, "seed": 3}
    whole = json.loads(post("generate", text_input="Hello", parameters=options | {"stream": False}))
    events = post("generate_stream", text_input="Hello", stream=True, parameters=options)
    pieces = [json.loads(line[6:]) for line in events.split("\n") if line.startswith("data: ")]
    assert len(pieces) == 24
    assert whole["text_output"] == "Hello" + "".join(piece["text_output"] for piece in pieces)


def test_overload_is_refused_and_nothing_is_lost(server):
    def ask(_):
        try:
            return len(server.unary([PROMPTS[1]] * 16, 100).as_numpy("output_ids"))
        except InferenceServerException as error:
            return error.status(), error.message().split(":")[0]

    with ThreadPoolExecutor(24) as pool:
        assert set(pool.map(ask, range(24))) == {16, ("StatusCode.UNAVAILABLE", "overloaded")}
    server.wait_until_idle()


def test_metrics_count_what_was_served(server):
    names = (
        "vllm:prompt_tokens_total",
        "vllm:generation_tokens_total",
        "vllm:time_to_first_token_seconds_count",
        "vllm:time_per_output_token_seconds_count",
        "moe_requests_total",
    )
    server.wait_until_idle()
    before = [server.metric(name) for name in names]
    server.unary([PROMPTS[0]], 7, sampling_parameters=ENDLESS)
    wait_for(
        lambda: (
            [server.metric(n) - b for n, b in zip(names, before, strict=True)] == [19, 7, 1, 1, 1]
        )
    )
    for name in ("expert_hits", "bytes_read"):
        assert server.metric(f"moe_{name}_total") > 0


def test_only_the_engine_s_process_holds_torch(server):
    others = set(server.process.children(recursive=True)) - {server.engine_process()}
    for process in (server.process, *others):
        assert not any("libtorch" in mapping.path for mapping in process.memory_maps())
