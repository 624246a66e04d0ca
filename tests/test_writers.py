"""Every file that a command can be told to write, with a file of the user's own in its place."""

import os

import numpy as np
import pytest
from typer.testing import CliRunner

import moe_client.cli
import moe_converter.cli
import moe_perf.cli
from moe_infinity.cache.trace import TraceBook

APPS = {"client": moe_client.cli.app, "convert": moe_converter.cli.app, "perf": moe_perf.cli.app}
REPLAY = "perf replay --model {model} --requests 2 --new-tokens 1 --output out"
MODELS = {"tiny": "model.py", "tiny--stream": "model.py", "tiny--vllm": "README"}
WRITERS = {
    "client --url {url} --max-tokens 1 --file rows.txt --output out/a": ["a"],
    "convert {model} --output out/a": ["a"],
    "convert {model} --output out": [
        *(x for name, file in MODELS.items() for x in (name, f"{name}/1/{file}")),
        *(f"{name}/config.pbtxt" for name in MODELS),
        "tiny/1/model.onnx",  # Triton needs no config for it
    ],
    "perf compare --model {model} --systems ours --output out": ["compare.json", "compare.png"],
    "perf offload --routes routes.npy --output out": ["offload.json"],
    "perf figures --routes routes.npy --output out": ["offload.json", "compare.json"],
    REPLAY: ["replay.json", "replay.png", "routes.npz"],
    f"{REPLAY} --routes out/a": ["a"],
    "perf load --url {url} --concurrency 1 --new-tokens 2 --output out": [
        "load.json",
        "load.png",
        "unary.json",
        "streaming.json",
    ],
    "perf heatmap traces --output out": ["heatmap.png", "moe-perf.sha256"],
    "perf heatmap traces --output out/a": ["a"],
}
FOREIGN = {
    "text": b"my notes\n",
    "no final newline": b"my notes",
    "JSON": b'{"id": "holiday", "nights": [3, 4]}\n',
    "JSON with no final newline": b'{"id": "holiday", "nights": [3, 4]}',
    "JSON that is cut": b'{"id": 1, "text": "my dra',
    "a brace": b"{",
    "like a record": b'{"id": 1, "row": "1-0badcafe"}\n{"id": 2',
    "binary": bytes(range(255, -1, -1)),
    "empty": b"",
    "a link": b'{"id": "holiday"}',
}
EMPTY_IS_FREE = "client", "moe-perf.sha256"  # both only append


@pytest.fixture
def command(server, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.txt").write_text("one\n")
    np.save("routes.npy", np.zeros((4, 8, 2), int))
    book = TraceBook(4, 8, 9, tmp_path / "traces")
    book.add(book.blank() + 1)
    book.save()

    def run(line):
        app, *words = (word.format(url=server.url, model=checkpoint) for word in line.split())
        return CliRunner().invoke(APPS[app], words, catch_exceptions=False)

    return run


def files(folder):
    return {x: (x.is_symlink(), x.read_bytes()) for x in folder.rglob("*") if x.is_file()}


@pytest.mark.parametrize(
    ("line", "name"),
    [(line, name) for line, names in WRITERS.items() for name in names],
    ids=lambda text: "-".join(text.split()[:2]),
)
def test_a_foreign_file_is_refused_and_survives(command, tmp_path, line, name):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    for kind, data in FOREIGN.items():
        if kind == "empty" and {line.split()[0], name} & {*EMPTY_IS_FREE}:
            continue
        path.unlink(missing_ok=True)
        if kind == "a link":
            path.symlink_to(tmp_path / "elsewhere")
        path.write_bytes(data)
        before, done = files(tmp_path), command(line)
        assert files(tmp_path) == before, kind
        assert (done.exit_code, len(done.stderr.splitlines())) == (1, 1), kind
        assert os.path.join("out", name.partition("/")[0]) in done.stderr


def test_the_converter_s_staging_takes_no_one_s_name(command, tmp_path):
    (tmp_path / "out" / ".moe-convert").mkdir(parents=True)
    for name in (".moe-convert/notes", ".moe-convert.0", ".moe-convert-notes"):
        (tmp_path / "out" / name).write_text("mine")
    before = files(tmp_path)
    assert command("convert {model} --output out").exit_code == 0
    assert before.items() < files(tmp_path).items()
