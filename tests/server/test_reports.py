"""What a server says of itself, and how its models share the machine."""

import logging
import shutil

import pytest

from harness import GRANITE, run
from moe_client import Client
from moe_converter.repository import convert
from moe_infinity import MoE
from moe_infinity.checkpoint.locate import from_hub_url
from moe_infinity.config import Config
from moe_infinity.engine.request import Prefill
from moe_server import neighbours
from moe_server.activity import Activity, Period
from moe_server.advice import Circumstances, advise
from tiny import save_tiny


def test_the_ready_message_has_the_name_and_urls_that_work(server):
    assert "is ready, and serves tiny\n" in server.log
    assert f"in a browser     {server.gateway}\n" in server.log
    assert f"moe-client --url {server.url}\n" in server.log
    with Client(f"http://{server.url}/") as client:
        assert client.models()[0].public_name == "tiny"


def test_a_busy_server_reports_and_an_idle_one_does_not(caplog):
    names = "steps", "running", "waiting", "new_tokens", "prefill_tokens", "hits", "misses"
    idle = dict.fromkeys((*names, "bytes_read"), 0)
    idle["seconds"] = {"disk": 9, "memory": 0, "compute": 0}
    busy = idle | {"steps": 5, "running": 2, "waiting": 1, "new_tokens": 50, "hits": 3, "misses": 1}
    busy["seconds"] = {"disk": 10, "memory": 2, "compute": 0}
    reading = busy | {"prefill_tokens": 600, "seconds": {"disk": 11, "memory": 2, "compute": 9}}
    activity = Activity("a", idle, 0)
    with caplog.at_level(logging.INFO, "moe_server"):
        activity.look(idle, [], 100)
        assert activity.recent() is None
        activity.look(busy, [], 110)
        activity.look(reading, [Prefill(9600, 0, 600, 10, 150)], 120)
    assert caplog.messages == [
        "a: 5.0 tokens/s, 2 running, 1 waiting, hit rate 75%, bound by memory",
        "a: prefill at 600 of 9600 tokens (2 min left), 60.0 prompt tokens/s, 2 running, "
        "1 waiting, bound by compute",
    ]


@pytest.mark.parametrize(
    ("spent", "circumstances", "words"),
    [
        (
            (3, 7, 0),
            {"spare_bytes": 2 << 30},
            "disk takes 30% of the time: raise --memory-limit by 2048",
        ),
        ((3, 7, 0), {"spare_bytes": 9 << 30}, "raise --memory-limit by 4096"),
        ((3, 7, 0), {}, "all experts need 4096 MiB more"),
        ((3, 7, 0), {"absent_bytes": 0}, "every expert fits"),
        ((3, 7, 0), {"kv_bytes": 1 << 30}, "shorter conversations"),
        ((1, 9, 0), {"is_quantised": False}, "memory takes 90% of the time: a 4-bit file"),
        ((1, 9, 0), {"is_batch_full": True}, "--max-batch-size"),
        (
            (1, 1, 8),
            {"idle_cores": 6},
            "Arithmetic takes 80% of the time: raise --num-threads by 6",
        ),
        ((1, 1, 8), {"has_c_core": False}, "install a C compiler"),
        ((0, 0, 0), {}, "Send a request"),
    ],
)
def test_the_advice_follows_what_holds_the_model_back(spent, circumstances, words):
    period = Period(10, {}, dict(zip(("disk", "memory", "compute"), spent, strict=True)))
    given = {"absent_bytes": 4 << 30, "spare_bytes": 0, "kv_bytes": 0, "cache_bytes": 1 << 30}
    assert words in advise(period, Circumstances(**given | circumstances))


def test_models_without_a_limit_divide_what_the_others_leave(checkpoint, tmp_path, monkeypatch):
    for name, limit in (("a", None), ("b", None), ("c", "2GB")):
        folder = shutil.copytree(checkpoint, tmp_path / name)
        convert(str(folder), Config(memory_limit=limit, offload_path='é"'), tmp_path / "models")
    monkeypatch.setattr(neighbours, "available_bytes", lambda: 10**10)
    shared = neighbours.with_its_share(Config(), tmp_path / "models" / "a--stream")
    assert shared.host_memory_ratio == pytest.approx(0.9 * 0.8 / 2)


def test_the_log_of_a_dense_model_under_too_large_a_limit(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "moe_infinity"):
        MoE(save_tiny(tmp_path, "llama"), memory_limit="900TB").close()
    assert "every weight is in memory" in caplog.text
    assert "experts" not in caplog.text
    assert "this machine has only" in caplog.text


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://huggingface.co/a/b/", ("a/b", None)),
        ("hf.co/a/b:Q4_K_M", ("a/b:Q4_K_M", None)),
        ("https://huggingface.co/a/b/tree/v2?x=1", ("a/b", "v2")),
        ("https://huggingface.co/a/b/blob/main/q/b-Q8_0.gguf", ("a/b:b-Q8_0.gguf", None)),
        ("a/b", ("a/b", None)),
    ],
)
def test_hub_addresses(url, expected):
    assert from_hub_url(url) == expected


def test_the_model_as_an_argument_and_the_version(tmp_path):
    done = run("moe-convert", f"https://huggingface.co/{GRANITE}", "--output", tmp_path)
    assert done.stdout.startswith(f"Wrote {GRANITE.replace('/', '--')} and")
    assert run("moe-serve", "--version").stdout.startswith("moe-infinity-triton 0.")
