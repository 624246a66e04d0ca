"""moe-convert, moe-serve and moe-client, as a user runs them."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import tritonclient.grpc as triton
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from harness import BIN, GRANITE, PROMPTS, ROOT, greedy, run, wait_for
from moe_client import AsyncClient, Client, ClientError
from moe_converter.repository import convert
from moe_infinity import MoEError
from moe_infinity.config import Config
from moe_server import installation
from moe_server.endpoints import Endpoints
from moe_server.launcher import Server
from serving import GRPC_KEY, KEY, serve

ENDLESS = {"max_tokens": 20000, "ignore_eos": True}


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def parse(path):
    return text_format.Parse(path.read_text(), model_config_pb2.ModelConfig())


def test_the_committed_repository_is_what_the_converter_writes(tmp_path):
    run("moe-convert", "--model", GRANITE, "--output", tmp_path)
    assert tree(tmp_path) == tree(ROOT / "model_repository")


def test_flags_override_the_file_and_reach_the_repository(checkpoint, tmp_path):
    (tmp_path / "c.json").write_text('{"memory_limit": "2GiB", "max_batch_size": 4}')
    flags = "--config", "c.json", "--max-batch-size", 8, "--device", 1, "--no-prefetch"
    run("moe-convert", "--model", os.path.relpath(checkpoint, tmp_path), *flags, cwd=tmp_path)
    unary, stream, _ = (parse(p) for p in sorted(tmp_path.glob("model_repository/*/config.pbtxt")))
    expected = (
        '{"memory_limit": 2147483648, "device": "cuda:1", "prefetch": false, "max_batch_size": 8}'
    )
    assert stream.parameters["config"].string_value == expected
    assert stream.parameters["checkpoint"].string_value == str(checkpoint)
    assert (unary.name, unary.max_batch_size, stream.max_batch_size) == ("tiny", 8, 8)
    assert (stream.instance_group[0].kind, stream.instance_group[0].gpus) == (1, [1])  # KIND_GPU


def test_names_stay_text_and_inside_the_output(checkpoint, reference, tmp_path):
    folder = shutil.copytree(
        checkpoint, tmp_path / '..a "b" {{ 1/0 }}\\é\n} $(touch made)'.replace("/", "%")
    )
    output = tmp_path / "my models é; $(touch made)"
    name = convert(str(folder), Config(), output)
    assert sorted(path.name for path in output.iterdir()) == [
        name,
        name + "--stream",
        name + "--vllm",
    ]
    with serve(name, "--model-repository", output, cwd=tmp_path) as served:
        ids = served.unary([PROMPTS[1]], 3).as_numpy("output_ids")
        assert ids[0, -3:].tolist() == greedy(reference, PROMPTS[1], 3)
    assert not (tmp_path / "made").exists()


def test_a_conversion_that_fails_or_is_killed_leaves_the_old_one(checkpoint, tmp_path):
    convert(str(checkpoint), Config(), tmp_path)
    before = tree(tmp_path)
    script = "import os, sys; from moe_converter.cli import app; os.fsync = lambda _: {}; app()"
    for fault, status in (
        ("open('/dev/full', 'wb', 0).write(b'x')", 1),
        ("os.kill(os.getpid(), 9)", -9),
    ):
        flags = "--model", checkpoint, "--output", tmp_path, "--max-batch-size", 2
        done = run("python", "-c", script.format(fault), *flags, check=False)
        assert done.returncode == status
        assert status < 0 or "No space left" in done.stderr
        assert {name: text for name, text in tree(tmp_path).items() if name[0] != "."} == before
    with serve("tiny", "--model-repository", tmp_path) as served:
        assert served.unary([PROMPTS[1]], 1).as_numpy("output_ids").shape == (1, 6)
    convert(str(checkpoint), Config(), tmp_path)
    assert tree(tmp_path) == before


def test_only_an_unedited_model_of_the_same_checkpoint_is_replaced(checkpoint, tmp_path):
    twin, output = shutil.copytree(checkpoint, tmp_path / "twin" / "tiny"), tmp_path / "models"
    convert(str(checkpoint), Config(offload_path='é"\\', device=1, memory_limit="1GiB"), output)
    (output / "tiny" / "notes").write_text("mine")
    convert(str(checkpoint), Config(max_batch_size=3), output)
    assert parse(output / "tiny" / "config.pbtxt").max_batch_size == 3
    before = tree(output)
    assert before["tiny/notes"] == "mine"
    with pytest.raises(MoEError, match=r"another checkpoint.*remove tiny and tiny--stream and"):
        convert(str(twin), Config(max_batch_size=3), output)
    edits = [(name, text + "# mine\n") for name, text in before.items() if "notes" not in name]
    edits += [
        (x, before[x].replace("size: 3", "size: 2")) for x in before if "size: 3" in before[x]
    ]
    for name, text in edits:
        (output / name).write_text(text)
        with pytest.raises(MoEError, match="To replace it"):
            convert(str(checkpoint), Config(), output)
        assert tree(output) == before | {name: text}
        (output / name).write_text(before[name])


def test_a_repository_of_version_1_is_known_as_ours(tmp_path):
    with zipfile.ZipFile(ROOT / "tests" / "formats" / "repository1.zip") as archive:
        archive.extractall(tmp_path)
    name = convert(GRANITE, Config(max_batch_size=3), tmp_path)
    assert parse(tmp_path / name / "config.pbtxt").max_batch_size == 3


@pytest.mark.parametrize("renames", range(6))
def test_a_replacement_that_was_cut_short_can_be_repeated(checkpoint, tmp_path, renames):
    convert(str(checkpoint), Config(max_batch_size=2), tmp_path / "whole")
    convert(str(checkpoint), Config(), tmp_path / "cut")
    calls = iter([Path.replace] * renames)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", lambda *paths: next(calls)(*paths))
        with pytest.raises(StopIteration):
            convert(str(checkpoint), Config(max_batch_size=2), tmp_path / "cut")
    convert(str(checkpoint), Config(max_batch_size=2), tmp_path / "cut")
    assert tree(tmp_path / "cut") == tree(tmp_path / "whole")


def test_mistakes_get_one_line(checkpoint, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        mistakes = {
            "does not exist": ["moe-convert", "--model", "./nowhere"],
            "max_batch_size": ["moe-convert", "--model", checkpoint, "--max-batch-size", 0],
            "into the checkpoint": [
                "moe-convert",
                "--model",
                checkpoint,
                "--output",
                checkpoint.parent,
            ],
            "either a MODEL or": ["moe-serve"],
            "not a model repository": ["moe-serve", "--model-repository", tmp_path],
            f"port {port}": ["moe-serve", "--model", checkpoint, "--http-port", port],
        }
        for cause, command in mistakes.items():
            done = run(*command, check=False, cwd=tmp_path, timeout=60)
            assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
            assert cause in done.stderr
    assert (
        f"cannot reach a server at 127.0.0.1:{port}"
        in run("moe-client", "--url", f"127.0.0.1:{port}", "hi", check=False).stderr
    )


def test_numpy_2_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(installation.importlib.metadata, "version", lambda _: "2.1.0")
    with pytest.raises(MoEError, match=r"NumPy 2\.1\.0.*numpy<2"):
        installation.find_triton(tmp_path)


@contextlib.contextmanager
def under_load(served):
    """Endless requests on both models; on leaving, each must have been failed."""
    with ThreadPoolExecutor(4) as pool, Client(served.url) as client:
        calls = [pool.submit(client.generate, PROMPTS[0], **ENDLESS) for _ in range(2)]
        calls += [
            pool.submit(served.unary, [PROMPTS[1]], 20000, sampling_parameters={"ignore_eos": True})
            for _ in range(2)
        ]
        wait_for(lambda: served.metric("moe_batch_size") == 4)
        yield
        for call in calls:
            assert isinstance(
                call.exception(timeout=15), ClientError | triton.InferenceServerException
            )


def shared_memory(prefix):
    return list(Path("/dev/shm").glob(f"{prefix}*"))


@pytest.mark.parametrize("event", ["SIGTERM", "SIGINT", "backend killed", "killed while stopping"])
def test_the_end_under_load_fails_every_request_and_leaves_nothing(checkpoint, event):
    with serve("tiny", "--model", checkpoint, openai=True) as served:
        family, prefix = served.process.children(recursive=True), served.shared_memory_prefix
        assert shared_memory(prefix)
        with under_load(served):
            if event == "backend killed":
                served.engine_process().kill()
            elif event == "killed while stopping":
                engine = served.engine_process()
                engine.suspend()
                served.process.terminate()
                wait_for(lambda: "Signal (15)" in served.log)
                engine.kill()
            else:
                served.process.send_signal(signal.Signals[event])
        assert served.process.wait(15) == (event == "backend killed")
        assert ("backend process died" in served.log) == (event == "backend killed")
    wait_for(lambda: all_ended(family), 5)
    assert not shared_memory(prefix)


def all_ended(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(is_alive, processes))


def test_nothing_outlives_kill_9_and_the_next_start_clears_up(checkpoint, tmp_path):
    own = {"env": os.environ | {"TMPDIR": str(tmp_path)}}
    with serve("tiny", "--model", checkpoint, **own) as served:
        family, prefix = served.process.children(recursive=True), served.shared_memory_prefix
        with under_load(served):
            served.process.kill()
            wait_for(lambda: all_ended(family), 10)
    left = list(tmp_path.glob("moe-serve-*"))
    assert left
    assert shared_memory(prefix)
    ports = [f"--{kind}-port={port}" for kind, port in vars(Endpoints.unused()).items()][1:]
    loading = psutil.Popen([BIN / "moe-serve", "--model", checkpoint, *ports], **own)
    try:
        wait_for(lambda: len(loading.children(recursive=True)) >= 3)
        family = loading.children(recursive=True)
        for process in family:  # as a backend that is still starting can hang
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
    finally:
        loading.kill()
    wait_for(lambda: all_ended(family), 10)
    assert not shared_memory(prefix)
    assert not any(folder.exists() for folder in left)


def test_a_backend_that_triton_has_reaped_is_missed(server, monkeypatch, tmp_path):
    """A current Triton leaves no zombie. This one would, so the engine is hidden."""
    (process,), engine = server.process.children(), server.engine_process()
    launcher, children = Server(process, server.endpoints, tmp_path, KEY), process.children()
    monkeypatch.setattr(launcher, "kill", lambda: None)
    for _ in range(12):
        launcher._check_backends()
    monkeypatch.setattr(process, "children", lambda: [x for x in children if x != engine])
    with pytest.raises(MoEError, match="backend process died"):
        [launcher._check_backends() for _ in range(12)]


def test_a_burst_of_refusals_does_not_delay_the_end(checkpoint):
    async def burst(url):
        async with AsyncClient(url) as client:
            calls = (client.generate(PROMPTS[0], temperature=-1) for _ in range(200))
            return await asyncio.gather(*calls, return_exceptions=True)

    with serve("tiny", "--model", checkpoint) as served:
        assert all("temperature" in str(error) for error in asyncio.run(burst(served.url)))
        served.process.terminate()
        assert served.process.wait(60) == 0
        assert "Exit timeout" not in served.log


def test_unload_and_reload_under_load(checkpoint, reference):
    explicit = "--triton-arg=--model-control-mode=explicit", "--triton-arg=--load-model=*"
    with (
        serve("tiny", "--model", checkpoint, *explicit) as served,
        triton.InferenceServerClient(served.url) as client,
    ):
        engine, regions = served.engine_process(), len(shared_memory(served.shared_memory_prefix))
        with under_load(served):
            client.unload_model("tiny--stream")
        wait_for(lambda: not engine.is_running())
        with pytest.raises(triton.InferenceServerException, match="unavailable"):
            served.unary([PROMPTS[1]], 1)
        client.load_model("tiny--stream")
        assert served.unary([PROMPTS[1]], 3).as_numpy("output_ids")[0, -3:].tolist() == greedy(
            reference, PROMPTS[1], 3
        )
        assert len(shared_memory(served.shared_memory_prefix)) == regions


def test_the_plain_name_loads_and_unloads_the_whole_checkpoint(checkpoint, tmp_path):
    broken = shutil.copytree(checkpoint, tmp_path / "broken")
    convert(str(checkpoint), Config(), tmp_path / "models")
    convert(str(broken), Config(memory_limit="50MiB"), tmp_path / "models")
    flags = "--triton-arg=--model-control-mode=explicit", "--triton-arg=--load-model=tiny"
    with (
        serve(
            "tiny", "--model-repository", tmp_path / "models", "--api-key", KEY, *flags
        ) as served,
        triton.InferenceServerClient(served.url) as client,
    ):
        whole, engine = ["tiny", "tiny--stream", "tiny--vllm"], served.engine_process()
        assert served.endpoints.ready_models(KEY) == whole
        client.unload_model("tiny", GRPC_KEY)
        wait_for(lambda: not engine.is_running() and not served.endpoints.ready_models(KEY), 60)
        client.load_model("tiny", GRPC_KEY)
        assert served.endpoints.ready_models(KEY) == whole
        assert served.unary([PROMPTS[1]], 1).as_numpy("output_ids").shape == (1, 6)
        with pytest.raises(triton.InferenceServerException, match="too small"):
            client.load_model("broken", GRPC_KEY)
        assert not client.is_model_ready("broken")
        assert served.process.poll() is None


def test_both_clients(server, reference):
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}

    async def ask():
        async with AsyncClient(server.url, "tiny") as client:
            pieces = [piece async for piece in client.stream("héllo", **options)]
            return pieces, await asyncio.gather(*(client.generate(p, **options) for p in PROMPTS))

    pieces, answers = asyncio.run(ask())
    assert [answer.token_ids for answer in answers] == [
        greedy(reference, prompt) for prompt in PROMPTS
    ]
    with Client(server.url) as client:
        whole = client.generate("héllo", **options)
        assert list(client.stream("héllo", **options)) == pieces
        assert (whole.text, whole.prompt_tokens, whole.finish_reason) == (
            "".join(p.text for p in pieces),
            6,
            "length",
        )
        stop = next(letter for letter in whole.text[1:] if letter.isascii())
        assert client.generate("héllo", **options, stop=stop).text == whole.text.partition(stop)[0]
        with pytest.raises(ClientError, match=r"invalid request.*top_p"):
            client.generate("a", top_p=2)


def test_the_client_needs_no_torch():
    script = "import sys, moe_client.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
