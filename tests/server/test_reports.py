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
from moe_server import neighbours
from moe_server.progress import ProgressLog
from tiny import save_tiny


def test_the_ready_line_has_the_name_and_urls_that_work(server):
    line = next(line for line in server.log.splitlines() if "is ready" in line)
    assert line.endswith(f"OpenAI on {server.gateway}/v1; it serves tiny")
    with Client(f"http://{server.url}/") as client:
        assert client.models()[0].public_name == "tiny"


def test_a_busy_server_reports_and_an_idle_one_does_not(caplog):
    idle = dict.fromkeys(("steps", "running", "waiting", "new_tokens", "hits", "misses"), 0)
    idle["seconds"] = {"disk": 9, "memory": 0}
    busy = idle | {"steps": 5, "running": 2, "waiting": 1, "new_tokens": 50, "hits": 3, "misses": 1}
    progress = ProgressLog("a", idle)
    with caplog.at_level(logging.INFO, "moe_server"):
        progress.note(idle, 1e9)
        progress.note(busy | {"seconds": {"disk": 10, "memory": 2}}, 1e9 + 10)
    assert caplog.messages == [
        "a: 5.0 tokens/s, 0.0 prompt tokens/s, 2 running, 1 waiting, hit rate 75%, bound by memory"
    ]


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
