"""Real coding agents edit a file, on scripted models. `make agents` installs them and runs this."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from recorder import recording

from harness import BIN
from moe_client.apis.anthropic import MessagesBody
from moe_client.apis.openai import ChatBody
from moe_client.apis.responses import ResponsesBody
from moe_client.wire import CHAT_OPTIONS
from moe_infinity.state.paging import PAGE_SIZE
from moe_infinity.text.syntax.writing import ToolCall
from scripted import FAMILIES, save_scripted
from serving import KEY, serve

AGENTS = "codex", "claude", "opencode", "qwen"
INSTALLED = BIN.parent / "agents/node_modules/.bin"
BODIES = {"responses": ResponsesBody, "messages": MessagesBody, "completions": ChatBody}


def launch(agent, url):
    """As docs/clients.md has it, with leave to edit files: its arguments and its variables."""
    if agent == "codex":
        provider = f'{{name="local", base_url="{url}/v1", env_key="MOE_API_KEY"}}'
        settings = "-c", "model_provider=local", "-c", f"model_providers.local={provider}"
        leave = "--skip-git-repo-check", "--sandbox", "workspace-write"
        return ["exec", "-m", "local", *settings, *leave], {"MOE_API_KEY": KEY}
    if agent == "claude":
        variables = {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": KEY,
            "ANTHROPIC_MODEL": "local",
        }
        return ["--permission-mode", "acceptEdits", "-p"], variables
    if agent == "opencode":
        provider = {"npm": "@ai-sdk/openai-compatible", "models": {"local": {}}}
        provider["options"] = {"baseURL": f"{url}/v1", "apiKey": KEY}
        config = json.dumps({"provider": {"local": provider}})
        return ["run", "-m", "local/local"], {"OPENCODE_CONFIG_CONTENT": config}
    variables = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": KEY, "OPENAI_MODEL": "local"}
    return ["--approval-mode", "auto-edit"], variables


def task(agent, folder):
    """Read a file, change it, and write another. The cue for the change is in what was read."""
    paint, notes = str(folder / "paint.txt"), str(folder / "notes.txt")
    old, new, note = (f"{word}-{agent}" for word in ("crimson", "viridian", "repainted"))
    change = {"file_path": paint, "old_string": old, "new_string": new}
    written = {"file_path": notes, "content": f'{note} <b> "é"\n'}
    patch = f"*** Begin Patch\n*** Update File: paint.txt\n@@\n-{old}\n+{new}\n*** End Patch"
    commands = (
        "cat paint.txt",
        f"apply_patch <<'END'\n{patch}\nEND",
        f"""echo '{note} <b> "é"' > notes.txt""",
    )
    calls = {
        "codex": [("exec_command", {"cmd": command}) for command in commands],
        "claude": [("Read", {"file_path": paint}), ("Edit", change), ("Write", written)],
        "qwen": [("read_file", {"file_path": paint}), ("edit", change), ("write_file", written)],
        "opencode": [
            ("read", {"filePath": paint}),
            ("edit", {"filePath": paint, "oldString": old, "newString": new}),
            ("write", {"filePath": notes, "content": written["content"]}),
        ],
    }[agent]
    answers = [*(ToolCall(*call) for call in calls), f"The wall is painted, {agent}."]
    return list(zip((f"task-{agent}", old, new, note), answers, strict=True))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "agents must reach nothing else"
    return tmp_path_factory.mktemp("agents")


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, folder):
    tasks = [task(agent, folder / agent) for agent in AGENTS]
    model = save_scripted(folder / request.param, request.param, tasks, 131072)
    flags = "--served-model-name", "local", "--api-key", KEY
    with serve("local", model, *flags, openai=True) as running:
        yield running


def session(agent, served, folder, words):
    """In a fresh home and a clean environment. Gives the requests that had tools."""
    home, work = folder / "home", folder / agent
    for each in (home, work):
        shutil.rmtree(each, ignore_errors=True)
        each.mkdir()
    (work / "paint.txt").write_text(f"crimson-{agent}\n")
    path = os.pathsep.join(map(str, (INSTALLED, Path(shutil.which("node")).parent, os.defpath)))
    with recording(served.openai_port) as (url, exchanges):
        arguments, variables = launch(agent, url)
        result = subprocess.run(
            [INSTALLED / agent, *arguments, f"{words} task-{agent}"],
            cwd=work,
            env={"HOME": home, "PATH": path} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=400,
        )
    refused = [(x.path, x.response) for x in exchanges if x.request and x.status != 200]
    assert (result.returncode, refused) == (0, []), result.stderr
    assert f"The wall is painted, {agent}." in result.stdout
    assert (work / "paint.txt").read_text() == f"viridian-{agent}\n"
    assert (work / "notes.txt").read_text() == f'repainted-{agent} <b> "é"\n'
    return [each for each in exchanges if each.body.get("tools")]


def tokens_of(served, exchange):
    body = BODIES[exchange.path.partition("?")[0].rpartition("/")[2]].read(exchange.request)
    options = {name: value for name, value in body.parameters().items() if name in CHAT_OPTIONS}
    return served.post("/tokenize", {"messages": body.prompts()[0], **options})[1]["tokens"]


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_edits_a_file_and_its_preamble_is_computed_once(agent, served, folder):
    first, *later = session(agent, served, folder, "Paint the wall:")
    again, *_ = session(agent, served, folder, "Do it once more:")
    hits = [turn.cached_tokens / turn.prompt_tokens for turn in later]
    unchanged = len(os.path.commonprefix([tokens_of(served, x) for x in (first, again)]))  # noqa: RUF071
    print(agent, first.prompt_tokens, hits, again.cached_tokens, unchanged)
    assert len(hits) >= 3
    assert min(hits) >= 0.95
    assert again.cached_tokens > unchanged - 2 * PAGE_SIZE
