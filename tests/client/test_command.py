"""`moe-client`, as a user runs it."""

import json
import os
import pty
import subprocess

import pytest

from harness import BIN, ROOT, run, wait_for
from moe_client import Client
from serving import KEY


@pytest.fixture
def client(server):
    def ask(*arguments, **options):
        return run("moe-client", "--url", server.url, "--max-tokens", 6, *arguments, **options)

    return ask


@pytest.fixture
def answer(server):
    def to(*turns, system=None, max_tokens=6):
        chat = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(turns)]
        chat = [{"role": "system", "content": system}] * bool(system) + chat
        with Client(server.url) as direct:
            return direct.generate(chat, max_tokens=max_tokens, temperature=0).text

    return to


def printed(*texts):
    return "".join(f"{text}\n" for text in texts).replace("\r\n", "\n").replace("\r", "\n")


def records(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


def test_a_question_a_pipe_and_a_narrow_terminal(client, answer):
    unread = client("one", input="notes")
    assert unread.stdout == printed(answer("one"))
    assert "left unread" in unread.stderr
    narrow = os.environ | {"PYTHONIOENCODING": "ascii"}
    expected = answer("Sum:\n\nnotes").encode("ascii", "backslashreplace").decode()
    assert "\\" in expected
    assert client("Sum:", "-", input="notes\n", env=narrow).stdout == printed(expected)
    wrong = client("--model", "other", "one", check=False, stdin=subprocess.DEVNULL)
    assert (wrong.returncode, wrong.stderr) == (
        1,
        "error: unknown model: 'other'; the server has tiny\n",
    )


def test_the_key_is_a_flag_or_a_variable(client, answer):
    assert "unauthorized" in client("--api-key", "wrong", "one", check=False).stderr
    keyless = {"env": os.environ | {"MOE_API_KEY": ""}, "input": "two"}
    assert "--api-key" in client("--file", "-", check=False, **keyless).stderr
    done = client("one", "--file", "-", "--api-key", KEY, **keyless)
    assert done.stdout == printed(answer("one"), answer("two"))


def test_a_chat(client, answer):
    first, long = answer("one"), "x" * 350
    done = client(input=f'one\n\n"""a\nb"""\n/help\n/clear\none\n{long}\n/bye\nnever\n')
    assert done.stdout == printed(first, answer("one", first, "a\nb"), first, answer(long))
    for words in ("/clear", "the oldest 2 turns are dropped", "cut off after 6 tokens"):
        assert words in done.stderr


def test_a_chat_is_set_saved_and_loaded(client, answer, tmp_path):
    (tmp_path / "mine").write_text("precious")
    (tmp_path / "plain.json").write_text('[{"role": "system", "content": "Be"}]', "utf-16")
    lines = (
        "/set system Be  brief",
        "/set parameter max_tokens 3",
        "one",
        "/save my chat",
        "/save mine",
    )
    refused = "/nonsense", "/set temprature 1", "/load mine", "/save"
    first = answer("one", system="Be  brief", max_tokens=3)
    done = client(input="\n".join([*lines, *refused, "/save my chat"]), cwd=tmp_path)
    assert done.stdout == printed(first)
    errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    causes = "in the way", "not a command", "try temperature", "not JSON", "needs a file"
    assert [cause in error for cause, error in zip(causes, errors, strict=True)] == [True] * 5
    assert (tmp_path / "mine").read_text() == "precious"
    done = client(input='/load my chat\n/usr/bin\n/load plain.json\n"""/bye"""\n', cwd=tmp_path)
    second = answer("one", first, "/usr/bin", system="Be  brief", max_tokens=3)
    assert done.stdout == printed(second, answer("/bye", system="Be", max_tokens=3))


def test_a_chat_of_version_1_loads(client, answer):
    done = client(input=f"/load {ROOT}/tests/formats/chat1.json\ntwo\n")
    assert done.stdout == printed(
        answer("Bonjour, ça va ?", "Oui.", "two", system="Be", max_tokens=4)
    )


def test_a_terminal_has_history_and_speeds(server, answer):
    ours, theirs = pty.openpty()
    command = [BIN / "moe-client", "--url", server.url, "--max-tokens", "6"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        seen = b""
        for keys in (b"one\r", b"\x1b[A\r", b"/bye\r"):
            while not seen.endswith(b"\n> ") and not seen.endswith(b"h> "):
                seen += os.read(ours, 4096)
            os.write(ours, keys)
            seen += b"|"
        assert process.wait(30) == 0
    assert seen.count(b"tokens/s") == seen.count(b"one") == 2


def test_rows_have_their_own_settings_and_fail_alone(client, answer, tmp_path):
    rows = [
        {"id": "a-1", "prompt": "River", "source": "quiz", "text": "mine"},
        {"id": "a-2", "prompt": ""},
        {"prompt": "Rain", "max_tokens": 2, "system": "French"},
        {"messages": [{"role": "user", "content": "Hi"}], "schema": {"enum": [1]}},
        {"prompt": "Hot", "temperature": -1},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)) + "\n{oops")
    flags = "--file", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"
    done = client("Name:", *flags, check=False)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "error: 3 of the rows failed")
    found = {record["id"]: record for record in records(tmp_path / "out.jsonl")}
    assert found["a-1"]["text"] == answer("Name:\n\nRiver")
    assert (found["a-1"]["source"], found["a-1"]["input_text"]) == ("quiz", "mine")
    assert found[3]["text"] == answer("Name:\n\nRain", system="French", max_tokens=2)
    assert (found[3]["completion_tokens"], found[3]["finish_reason"]) == (2, "length")
    assert found[4]["text"] == "1"
    errors = [found[key]["error"][:7] for key in ("a-2", 5, 6)]
    assert errors == ["line 2:", "line 5:", "line 6:"]
    before = (tmp_path / "out.jsonl").read_bytes()
    assert client("Name:", *flags, check=False).returncode == 1
    assert "belongs to another input" in client("Other:", *flags, check=False).stderr
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_without_an_output_answers_print_in_order(client, answer):
    lines = '{"prompt": "two", "max_tokens": 40}\n"three"\n'
    expected = printed(answer("one"), answer("two", max_tokens=40), answer("three"))
    assert client("one", "--file", "-", input=lines).stdout == expected


def test_openai_s_batches_are_answered_in_their_format(client, answer, tmp_path):
    asks = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Tree"}]},
        "/v1/completions": {"prompt": "Two"},
        "/v1/embeddings": {},
    }
    common = {"model": "tiny", "max_tokens": 6, "temperature": 0}
    rows = [{"custom_id": url, "url": url, "body": common | body} for url, body in asks.items()]
    for _ in range(2):
        client("--file", "-", "--output", tmp_path / "o", input=json.dumps(rows), check=False)
    chat, plain, refused = sorted(records(tmp_path / "o"), key=lambda record: record["id"])
    assert chat["response"]["body"]["choices"][0]["message"]["content"] == answer("Tree")
    assert (plain["custom_id"], plain["error"]) == ("/v1/completions", None)
    assert plain["response"]["body"]["usage"]["completion_tokens"] == 6
    assert (refused["response"], refused["error"]["code"]) == (None, "unknown_url")


def test_killed_three_times_each_row_is_there_once(server, client, answer, tmp_path):
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("".join(f"Row {at}\n" for at in range(400)))
    flags = "--file", source, "--output", output
    output.touch()
    for _ in range(3):
        size = output.stat().st_size
        command = [BIN / "moe-client", "--url", server.url, "--max-tokens", "6", *flags]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            wait_for(lambda size=size: output.stat().st_size > size + 500)
            process.kill()
        os.truncate(output, output.stat().st_size - 9)
    assert len(records(output)) < 400
    assert "400/400 rows" in client(*flags).stderr
    found = sorted(records(output), key=lambda record: record["id"])
    assert [record["id"] for record in found] == list(range(1, 401))
    assert found[399]["text"] == answer("Row 399")
    source.write_text("precious")
    assert "not a record" in client("--file", output, "--output", source, check=False).stderr
    assert source.read_text() == "precious"
