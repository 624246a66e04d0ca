"""Who gets in: every port of the real server, with and without its key, and from web pages."""

import http.client
import json
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from moe_client import Client, ClientError
from moe_infinity.errors import ConfigError
from moe_server.access import Access
from serving import HTTP_KEY, KEY

GENERATE = "/v2/models/tiny--stream/generate"


def status_of(port, method, path, body=None, address="127.0.0.1", **headers):
    connection = http.client.HTTPConnection(address, port, timeout=60)
    try:
        connection.request(method, path, body and json.dumps(body), headers)
        return connection.getresponse().status
    finally:
        connection.close()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Host": "other.test"}, 403),
        ({"Host": "other.test:80", "Origin": "http://other.test:80"}, 403),
        ({"Host": "127.0.0.1.other.test"}, 403),
        ({"Host": "localhost:7", "Origin": "http://localhost:7"}, 200),
        ({"Host": "[::1]:7"}, 200),
        ({"Host": "Proxy.test:443"}, 200),
        ({"Origin": "http://chat.test"}, 200),
    ],
)
def test_a_strange_page_is_refused_on_every_http_port(server, headers, status):
    ports = server.endpoints
    requests = [
        (server.openai_port, "POST", "/v1/completions", {"model": "tiny", "prompt": "a"}),
        (server.openai_port, "GET", "/health"),
        (ports.http, "POST", GENERATE, {"text_input": "a"}),
        (ports.metrics, "GET", "/metrics"),
    ]
    headers = headers | HTTP_KEY | {"Content-Type": "text/plain"}
    assert [status_of(*each, **headers) for each in requests] == [status] * 4


def test_the_host_is_free_on_other_addresses_until_one_is_named():
    headers = {"host": "gpu-box:9000"}
    assert Access().refusal("192.0.2.1", headers) is None
    assert "--allowed-host" in Access(hosts=["openai"]).refusal("192.0.2.1", headers)
    assert "--allowed-host" in Access().refusal("::ffff:127.0.0.1", headers)
    assert "--allowed-origin" in Access().refusal("192.0.2.1", headers | {"origin": "http://a"})
    assert Access(origins=["*"]).refusal("192.0.2.1", headers | {"origin": "http://a"}) is None


def test_only_listed_origins_may_call_from_a_page(server):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        request = urllib.request.Request(
            f"{server.gateway}/v1/messages", None, headers, method="OPTIONS"
        )
        with urllib.request.urlopen(request, timeout=10) as response:
            return response.headers["access-control-allow-origin"]

    assert preflight("http://chat.test") == "http://chat.test"
    with pytest.raises(urllib.error.HTTPError, match="400"):
        preflight("http://other.test")


def test_triton_s_http_port_needs_the_key_for_all_but_health(server):
    """Also at the address behind the relay, which the machine's other users can look up."""
    (triton,) = server.process.children()
    (behind,) = (x.partition("=")[2] for x in triton.cmdline() if "--http-address" in x)
    routes = [
        f"POST {GENERATE}",
        f"POST {GENERATE}_stream",
        "POST /v2/models/tiny/infer",
        "POST /v2/repository/index",
        "POST /v2/repository/models/tiny/load",
        "POST /v2/repository/models/tiny/unload",
        "POST /v2/systemsharedmemory/region/a/register",
        "POST /v2/logging",
        "POST /v2/trace/setting",
        "GET /v2/models/tiny--stream/config",
        "GET /v2/models/stats",
        "GET /v2",
    ]
    for address in ("127.0.0.1", behind):
        for route in routes:
            ask = server.endpoints.http, *route.split(), {"text_input": "a"}, address
            assert status_of(*ask) == status_of(*ask, **{"x-api-key": "guess"}) == 403, route
        assert status_of(server.endpoints.http, "GET", "/v2/health/ready", None, address) == 200


def test_every_grpc_method_needs_the_key_but_those_of_health(server):
    def is_restricted(stub, method):
        request = getattr(service_pb2, method.input_type.name)()
        try:
            if method.client_streaming:
                list(getattr(stub, method.name)(iter([request]), 60))
            else:
                getattr(stub, method.name)(request, 60)
        except grpc.RpcError as error:
            return "restricted" in error.details()
        return False

    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
    with grpc.insecure_channel(server.url) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        free = {method.name for method in methods if not is_restricted(stub, method)}
    assert free == {"ServerLive", "ServerReady", "ModelReady"}


def test_the_client_takes_the_key(server, monkeypatch):
    monkeypatch.delenv("MOE_API_KEY")
    with Client(server.url, api_key=KEY) as client:
        assert client.generate("a", max_tokens=1).finish_reason
    for key in (None, "guess"):
        refused = pytest.raises(ClientError, match=r"^unauthorized: .*MOE_API_KEY")
        with Client(server.url, api_key=key) as client, refused:
            client.generate("a")


def test_no_command_line_of_triton_s_shows_the_key(server):
    family = server.process.children(recursive=True)
    words = [word for process in family for word in process.cmdline()]
    assert any("restricted" in word for word in words)
    assert not any(KEY in word for word in words)


def test_other_users_cannot_read_the_prompts_in_shared_memory(server):
    regions = Path("/dev/shm").glob(f"{server.shared_memory_prefix}*")
    assert [region.stat().st_mode & 0o777 for region in regions] == [0o600] * 2


@pytest.mark.parametrize("key", ["cl\u00e9", "a\nb", "a "])
def test_a_key_that_no_header_can_carry_is_refused(key):
    with pytest.raises(ConfigError, match="printable ASCII"):
        Access(key)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_a_salt_keeps_a_guess_from_being_confirmed(server, route):
    def cached_tokens(salt):
        text = f"{route}: my password, which nobody else may learn from the cache, is sesame"
        said = {
            "input" if "responses" in route else "messages": [{"role": "user", "content": text}]
        }
        body = {"model": "tiny", "max_tokens": 1, "cache_salt": salt} | said
        usage = server.post(route, body)[1]["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    assert [cached_tokens(salt) > 0 for salt in ("a", "b", None, "a")] == [False] * 3 + [True]
