"""Hub names, against a stand-in for the hub on loopback."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading

import gguf
import numpy as np

from harness import run


class Hub(http.server.BaseHTTPRequestHandler):
    """Enough of the hub's API for one open repository at revision v2, and one gated."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        if not files:
            return self.reply(503, b"", {})
        if "/org/gated" in path:
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        if "/org/open" not in path:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if "/v3" in path:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        oid = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        commit = hashlib.sha1(repr(oid).encode()).hexdigest()
        if "/resolve/" in path:
            name = path.rpartition("/")[2]
            headers = {"ETag": oid[name], "X-Repo-Commit": commit}
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.reply(206, files[name][int(part[1]) : int(part[2]) + 1], headers)
            self.server.sent |= {name} if self.command == "GET" else set()
            return self.reply(200, files[name], headers)
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": oid[n]} for n in files]
        info = {"id": "org/open", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.reply(200, json.dumps(tree if "/tree/" in path else info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


LOCATE = """
import sys
from moe_infinity import MoEError
from moe_infinity.checkpoint.locate import locate
for name, _, revision in (argument.partition("@") for argument in sys.argv[1:]):
    try:
        print(locate(name, revision).files[0].name)
    except MoEError as error:
        print(error)
"""


LOAD = """
import sys
from moe_infinity import MoE, MoEError
for name, limit in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        MoE(name, {"memory_limit": limit}).close()
    except MoEError as error:
        print(error)
"""


OBTAIN = """
import shutil, sys
from moe_infinity import MoEError
from moe_infinity.config import Config
from moe_infinity.loading.preflight import obtain
for line in sys.stdin:
    shutil.disk_usage = lambda _: shutil._ntuple_diskusage(0, 0, int(line))
    try:
        print(obtain("org/open", Config()).files[0].resolve().name, flush=True)
    except MoEError as error:
        print(error, flush=True)
"""


@contextlib.contextmanager
def hub_with(files, home):
    """The server, and the environment that points at it."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files, hub.sent = files, set()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        where = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home)}
        yield hub, os.environ | where
        hub.shutdown()


def test_the_hub_gives_only_what_is_needed_and_is_not_needed_twice(checkpoint, tmp_path):
    needed = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    spare = dict.fromkeys(["pytorch_model.bin", "onnx/config.json", "run.py", "a-Q2_K.gguf"], b"x")
    needed |= {f"a-Q8_0-0000{part}-of-00002.gguf": bytes(part) for part in (1, 2)}
    names = "org/open@v2", "org/open:Q8_0@v2", "org/open@v3", "org/gated@v2", "org/absent@v2"
    with hub_with(needed | spare, tmp_path) as (hub, environment):
        lines = run("python", "-c", LOCATE, *names, env=environment).stdout.splitlines()
    found = ["model.safetensors", "a-Q8_0-00001-of-00002.gguf"]
    expected = *found, "no such revision", "gated repository", "no checkpoint named"
    assert all(part in line for part, line in zip(expected, lines, strict=True)), lines
    assert hub.sent == set(needed)
    for offline in ({}, {"HF_HUB_OFFLINE": "1"}):  # the hub is gone now
        assert (
            run("python", "-c", LOCATE, *names[:2], env=environment | offline).stdout.split()
            == found
        )


def test_what_cannot_run_is_refused_before_it_is_downloaded(checkpoint, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "rwkv6")
    writer.add_tensor("token_embd.weight", np.zeros((4, 4), np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    files["a-F32.gguf"] = (tmp_path / "a.gguf").read_bytes()
    files["tokenizer.json"] = b'{"model": {"type": "FromTheFuture"}}'
    with hub_with(files, tmp_path) as (hub, environment):
        asked = "org/open", "10MiB", "org/open:F32", "4GiB", "org/open", "4GiB"
        output = run("python", "-c", LOAD, *asked, env=environment).stdout
        served = run("moe-serve", "--model", "org/open:F32", env=environment, check=False)
    assert "memory_limit of 10 MiB is too small" in output
    assert "architecture 'rwkv6' is not supported" in output
    assert "org/open could not take or give text" in output
    assert "'rwkv6'" in served.stderr
    assert not hub.sent & {"model.safetensors", "a-F32.gguf"}


def test_a_cached_model_outlasts_its_publisher_s_edits_on_a_full_disk(checkpoint, tmp_path):
    first = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    edited = first | {"README.md": b"Now with a licence"}
    retrained = edited | {"model.safetensors": first["model.safetensors"][:-1] + b"x"}
    old, new = (hashlib.sha1(x["model.safetensors"]).hexdigest() for x in (first, retrained))
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        hub_with(first, tmp_path) as (hub, environment),
        subprocess.Popen([sys.executable, "-c", OBTAIN], env=environment, **options) as process,
    ):

        def obtained(files, free):
            """With no files, the hub is down."""
            hub.files = files
            print(free, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        assert obtained(first, 1 << 40) == old
        assert [obtained(edited, 1000), obtained({}, 1000)] == [old, old]
        assert "make room" in obtained(retrained, 1000)
        assert obtained({}, 1000) == old
        assert [obtained(retrained, 1 << 40), obtained({}, 1000)] == [new, new]
