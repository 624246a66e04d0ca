"""`moe-serve MODEL` with nothing else: what it prints, where it listens, and when it fails."""

import contextlib
import os
import pty
import re
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest

from harness import BIN, run
from moe_client import Client
from moe_server.endpoints import Endpoints, free_port


@contextlib.contextmanager
def taken(port):
    """If it is not already."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            held.enter_context(socket.create_server(("127.0.0.1", port)))
        yield


def test_it_finds_ports_chats_and_keeps_triton_s_log_aside(checkpoint):
    ours, theirs = pty.openpty()
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = ["timeout", "--foreground", "300", BIN / "moe-serve", checkpoint, "--chat"]

    def shown_until(ending, after=b""):
        seen = b""
        while not (seen.endswith(ending) and after in seen):
            seen += os.read(ours, 4096)
        return re.sub(r"\x1b\[[\d;?]*\w|\r", "", seen.decode(errors="replace"))

    with taken(9000), taken(8001), subprocess.Popen(command, **terminal) as process:
        os.close(theirs)
        try:
            start = shown_until(b"> ")
            page, url = re.search(r"browser +(\S+)\n.*moe-client --url (\S+)", start).groups()
            assert re.fullmatch(r"http://127\.0\.0\.1:9\d+0", page)
            assert page != "http://127.0.0.1:9000"
            with urllib.request.urlopen(page) as served, Client(url) as client:
                assert b"<textarea" in served.read()
                assert client.generate("a", max_tokens=1).finish_reason
            os.write(ours, b"/set max_tokens 5\r")
            shown_until(b"> ")
            os.write(ours, b"Hello\r")
            answer = shown_until(b"> ", after=b"cached]")
            os.write(ours, b"/bye\r")
            assert process.wait(60) == 0
        finally:
            process.terminate()
    stages = re.findall(
        r"(Starting Triton|Loading tiny|Loaded|Serving with|is ready)",
        start.replace(str(checkpoint), "tiny"),
    )
    assert stages == ["Starting Triton", "Loading tiny", "Loaded", "Serving with", "is ready"]
    log = Path(re.search(r"its log in (\S+)", start)[1])
    assert log.stat().st_mode & 0o777 == 0o600
    for words in ("CudaDriverHelper", "Its blocks run so", "tiny: answered (length)"):
        assert words in log.read_text()
        assert words not in start + answer
    assert "cut off after 5 tokens" in answer


def test_two_servers_that_are_still_loading_choose_different_ports():
    usual = Endpoints.unused().http
    with contextlib.ExitStack() as held:
        first, second = (free_port("127.0.0.1", usual, [usual + 10], held) for _ in range(2))
    assert first == usual
    assert second >= usual + 20


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory-limit", "50MiB"], r"error: a memory_limit of 50 MiB is too small .* would do"),
        (["--triton-arg=--nonsense"], r"error: tritonserver did not start: .*--nonsense.*\.log\)"),
    ],
)
def test_a_failure_ends_in_the_one_message_that_matters(checkpoint, flags, message):
    done = run("moe-serve", checkpoint, *flags, check=False)
    *stages, last = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(message, last)
    assert all(line.startswith(("Starting Triton", "Loading ")) for line in stages)


@pytest.mark.parametrize(
    ("missing", "module", "extra"),
    [
        ("fastapi", "moe_server.cli import app as main", "server"),
        ("pytriton", "moe_server.cli import app as main", "server"),
        ("uvicorn", "moe_server.gateway.__main__ import main", "server"),
        ("matplotlib", "moe_perf.__main__ import main", "perf"),
        ("fastapi uvicorn aiohttp pytriton", "moe_perf.__main__ import main", None),
    ],
)
def test_a_missing_extra_is_named_before_any_download(missing, module, extra):
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({missing.split()})); from {module}; main()"
    )
    words = ["no/such-model"] if "cli" in module else ["--help"] if "perf" in module else []
    done = run("python", "-c", script, *words, check=False)
    assert done.returncode == bool(extra), done.stderr
    assert len(done.stderr.splitlines()) == bool(extra)
    assert not extra or f'pip install ".[{extra}]"' in done.stderr
