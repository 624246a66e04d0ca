"""What a gateway tells of its requests and of itself: progress, the log, metrics and OpenAPI."""

import json
import re
import urllib.request

import jsonschema
import pytest

from harness import wait_for
from moe_client import Client
from serving import HTTP_KEY

SECRET = "swordfish"


def get(server, path, **headers):
    with urllib.request.urlopen(
        urllib.request.Request(server.gateway + path, None, headers)
    ) as page:
        return page.read().decode()


def events(server, route, body):
    request = urllib.request.Request(server.gateway + route, json.dumps(body).encode(), HTTP_KEY)
    with urllib.request.urlopen(request) as stream:
        return [json.loads(line[6:]) for line in stream if line.startswith(b"data: {")]


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "messages"])
def test_progress_comes_first_and_only_if_asked(server, route):
    text, route = f"{route} " * 9, f"/v1/{route}"
    chat = [{"role": "user", "content": text}]
    said = {"/v1/completions": {"prompt": text}, "/v1/responses": {"input": chat}}
    body = {"model": "tiny", "max_tokens": 2} | said.get(route, {"messages": chat})
    asked = events(server, route, body | {"stream": True, "return_progress": True})
    progress = asked[0]["prompt_progress"]
    assert progress.keys() == {"total", "cache", "processed", "time_ms", "time_left_ms"}
    assert progress["cache"] == progress["processed"] < len(text) <= progress["total"]
    assert "prompt_progress" not in asked[-1]
    assert "prompt_progress" not in str(events(server, route, body | {"stream": True}))
    status, whole = server.post(route, body | {"return_progress": True})
    assert (status, "prompt_progress" in str(whole)) == (200, False)


def test_the_client_s_progress_leaves_the_answer_as_it_is(server):
    options = {"max_tokens": 4, "temperature": 0}
    with Client(server.url) as client:
        first, *rest = client.stream("progress", return_progress=True, **options)
        assert (first.prompt_progress.total, first.token_ids) == (8, [])
        assert [x for x in rest if x.token_ids] == list(client.stream("progress", **options))


@pytest.mark.parametrize(
    ("route", "change", "line"),
    [
        (
            "/v1/completions",
            {},
            r"tiny: answered \(length\); 9 prompt tokens \(0 cached\), 3 new; "
            r"[\d.]+ s in all, first token in [\d.]+ s, [\d.]+ tokens/s",
        ),
        ("/v1/completions", {"top_p": SECRET}, r"tiny: refused as invalid; \d+ bytes"),
        ("/v1/completions", {"prompt": SECRET * 50}, r"tiny: refused as too long; \d+ bytes"),
        (
            "/v1/completions",
            {"model": SECRET},
            r"gateway: POST /v1/completions refused with 404 .*",
        ),
        ("/v1/completions", {"stream": SECRET}, r"gateway: .* 400 \(bad request\); \d+ bytes"),
        (f"/api%0Achat?q={SECRET}", {}, r"gateway: POST /api%0Achat refused with 404 .*"),
    ],
)
def test_each_request_gets_one_line_without_its_text(server, route, change, line):
    def lines():
        return re.findall(r"^.*(?:answered|refused|cancelled|failed).*", server.log[start:], re.M)

    server.wait_until_idle()
    start = len(server.log)
    server.post(
        route, {"model": "tiny", "prompt": SECRET, "max_tokens": 3, "ignore_eos": True} | change
    )
    get(server, "/health")  # which has none
    server.post("/v1/completions", {}, **{"x-api-key": "wrong"})
    wait_for(lambda: len(lines()) >= 2)
    ours, keyless = sorted(lines(), key=lambda each: "401" in each)
    assert re.fullmatch(line, ours)
    assert keyless == "gateway: POST /v1/completions refused with 401 (invalid_api_key); 2 bytes"
    assert SECRET not in server.log


def test_metrics_and_the_api_s_description_need_no_key(server):
    assert re.search(r'^moe_queue_depth{model="tiny--stream".*} ', get(server, "/metrics"), re.M)
    api, page = json.loads(get(server, "/openapi.json")), get(server, "/docs")
    body = api["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"][
        "application/json"
    ]
    valid = jsonschema.Draft202012Validator(
        body["schema"] | {"components": api["components"]}
    ).is_valid
    chat = {"model": "a", "messages": [{}], "stream_options": {"include_usage": True}}
    assert valid(chat | {"top_p": 0.5, "structured_outputs": {"regex": "a"}})
    assert not valid(chat | {"top_p": 2})
    assert all(f" {path}</code>" in page for path in api["paths"])
    assert "//" not in "".join(re.findall(r'(?:src|href)="(.*?)"', page))


def test_the_engine_s_state_needs_the_key(server):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        get(server, "/engine")
    status = json.loads(get(server, "/engine?model=tiny", **HTTP_KEY))
    assert list(map(len, status["experts"])) == [8] * 4
    assert min(status["memory"].values()) >= 0
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(server, "/page/..%2Fapp.py")
