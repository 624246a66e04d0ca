"""An output belongs to its input, options and model, and a server's fault costs no row."""

import collections
import json
import zipfile

import grpc
import pytest
from relay import relay_to

from harness import ROOT
from moe_client.batch import session

CHANGED = "internal error: model.safetensors has changed since it was loaded"
FAULTS = [
    CHANGED,
    "unavailable: the model is closing",
    "cancelled: the deadline passed",
    "overloaded: the queue is full",
    "Request for unknown model: 'tiny--stream' has no available versions",  # Triton's own
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.INTERNAL,
]


@pytest.fixture
def relay(server):
    with relay_to(server.url) as made:
        yield made


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"Row {at}\n" for at in range(30)))
    return tmp_path / "in.txt"


def texts(found):
    return [record["text"] for record in found]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: str(fault)[:24])
def test_a_fault_that_passes_is_tried_again(relay, source, fault):
    seen = collections.Counter()
    relay.fault = lambda prompt: seen.update([prompt]) or (seen[prompt] == 1 and fault)
    status, said, found = relay.client(source)
    assert (status, len(texts(found)), len(relay.sent)) == (0, 30, 30), said


def test_a_fault_that_lasts_stops_the_run_and_fails_no_row(relay, source):
    relay.fault = lambda _: len(relay.sent) > 22 and CHANGED
    status, said, found = relay.client(source, "--retry-for", 0.5)
    assert (status, CHANGED in said, "the same command" in said) == (1, True, True)
    assert 0 < len(texts(found)) < 30
    relay.fault = lambda _: None
    status, _, found = relay.client(source)
    assert (status, len(texts(found))) == (0, 30)


def test_an_overload_is_waited_out_but_not_for_ever(relay, source, monkeypatch):
    monkeypatch.setattr(session, "OVERLOAD_SECONDS", 0.3)
    relay.fault = lambda prompt: prompt != "a" and "overloaded: the queue is full"
    status, said, found = relay.client(source)
    assert (status, "the queue is full" in said, found) == (1, True, [])


def test_rows_that_always_fault_hold_up_no_others(relay, source):
    """There are more of them than the client sends at once."""
    good = {"Row 0", "Row 28", "Row 29"}
    relay.fault = lambda prompt: "Row" in prompt and prompt not in good and "internal error: NaN"
    status, said, found = relay.client(source)
    assert (status, [record["id"] for record in found]) == (1, [1, 29, 30])
    assert "line 2: internal error: NaN" in said
    relay.fault = lambda _: None
    assert len(texts(relay.client(source)[2])) == len(relay.sent) == 30


@pytest.mark.parametrize(
    "other",
    [
        {"checkpoint": "/elsewhere/tiny"},
        {"config": '{"revision": "v2"}'},
        {"config": '{"quantize": "int4"}'},
    ],
    ids=str,
)
@pytest.mark.parametrize("flags", [(), ("--model", "tiny")], ids=len)
def test_another_model_does_not_resume(relay, tmp_path, other, flags):
    (source := tmp_path / "in.txt").write_text("one\n")
    _, _, before = relay.client(source)
    source.write_text("one\ntwo\n")
    relay.parameters = other
    status, said, found = relay.client(source, *flags)
    assert (status, "another model" in said, found) == (1, True, before)
    relay.parameters = {"config": '{"memory_limit": 1000000000}'}
    assert len(texts(relay.client(source, *flags)[2])) == 2


def test_a_server_that_comes_back_with_another_model_ends_the_run(relay, source):
    def restart(prompt):
        if prompt.startswith("Row") and not relay.parameters:
            relay.parameters = {"checkpoint": "/elsewhere/tiny"}
            return grpc.StatusCode.UNAVAILABLE
        return None

    source.write_text("Row 1\n")
    relay.fault = restart
    status, said, found = relay.client(source)
    assert (status, "another model" in said, found) == (1, True, [])


def test_a_kill_at_any_byte_loses_no_whole_record(relay, tmp_path):
    (source := tmp_path / "in.txt").write_text("one\ntwo\n")
    expected = relay.client(source)[2]
    whole = (output := tmp_path / "in.txt.out").read_bytes()
    first = whole.index(b"\n") + 1
    for size in (60, first - 1, first, first + 3, first + 20, first + 60, len(whole) - 1):
        output.write_bytes(whole[:size])
        relay.sent.clear()
        assert relay.client(source)[::2] == (0, expected)
        assert len(relay.sent) == 2 - whole[: size + 1].count(b"\n")
    for cut, flags in ((whole + b'{"id": "trip"}', ()), (whole[:60], ("--seed", 1))):
        output.write_bytes(cut)
        assert (relay.client(source, *flags)[0], output.read_bytes()) == (1, cut)


def sample(version, name, folder, lines=None):
    """Its input, and the first lines of its output."""
    with zipfile.ZipFile(ROOT / "tests" / "formats" / f"batches{version}.zip") as archive:
        kept = b"".join(archive.read(f"{name}.out").splitlines(keepends=True)[:lines])
        (folder / name).write_bytes(archive.read(name))
    (folder / f"{name}.out").write_bytes(kept)
    return folder / name, kept


@pytest.mark.parametrize(
    ("version", "name", "flags", "rows"),
    [
        (1, "lines.txt", ["Say:", "--system", "Be brief", "--seed", 5, "--temperature", 0.5], 4),
        (1, "reviews.csv", ["--column", "review"], 4),
        (1, "towns.csv", ["--column", "town", "--settings", "temperature,seed"], 3),
        (1, "rows.jsonl", [], 5),
        (1, "openai.jsonl", [], 3),
        (2, "reviews.csv", ["--column", "review"], 4),
        (2, "rows.jsonl", [], 5),
        (2, "openai.jsonl", [], 3),
    ],
)
def test_stored_outputs_resume(relay, tmp_path, version, name, flags, rows):
    relay.parameters = {"checkpoint": "/models/tiny"}  # the one that wrote them
    source, kept = sample(version, name, tmp_path, rows - 1)
    (output := tmp_path / f"{name}.out").write_bytes(kept + b'{"id": "')
    for _ in range(2):
        _, said, found = relay.client(source, *flags)
        assert (len(found), len(relay.sent)) == (rows, 1), said
        assert output.read_bytes().startswith(kept)
    assert "other options" in relay.client(source, *flags, "--seed", 6)[1]
    relay.parameters = {}
    assert "another model" in relay.client(source, *flags)[1]


@pytest.mark.parametrize(
    ("name", "again", "failed"), [("faults.jsonl", 3, 2), ("openai-faults.jsonl", 1, 1)]
)
def test_faults_that_version_1_recorded_are_tried_again(relay, tmp_path, name, again, failed):
    source, before = sample(1, name, tmp_path)
    (output := tmp_path / f"{name}.out").chmod(0o640)
    (link := tmp_path / "link").symlink_to(output)
    _, said, found = relay.client(source, output=link)
    assert (len(found), len(relay.sent)) == (before.count(b"\n"), again)
    assert said.endswith(f"error: {failed} of the rows failed\n")
    assert "internal error" not in json.dumps(found)
    others = [line for line in before.splitlines() if b"internal error" not in line]
    assert output.read_bytes().splitlines()[: len(others)] == others
    assert (output.stat().st_mode & 0o777, set(tmp_path.iterdir())) == (
        0o640,
        {source, output, link},
    )


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("towns.csv", ["--column", "town"], "--settings Seed,temperature"),
        ("terms.csv", ["--column", "term"], "row 2 is not what it was"),
        ("twins.csv", ["--column", "Text"], "took the columns Text and text for one"),
        ("quotes.tsv", [], "line 2: its quotes"),
        ("quotes.tsv", ["--no-quotes"], "row 1 is not what it was"),
    ],
)
def test_tables_that_version_1_misread_are_not_mixed(relay, tmp_path, name, flags, cause):
    source, before = sample(1, name, tmp_path, 2)
    status, said, _ = relay.client(source, *flags)
    assert (status, relay.sent, (tmp_path / f"{name}.out").read_bytes()) == (1, [], before)
    assert cause in said


def test_a_later_version_is_refused_by_name(relay, tmp_path):
    source, kept = sample(2, "rows.jsonl", tmp_path)
    (tmp_path / "rows.jsonl.out").write_bytes(kept.replace(b"-v2", b"-v3"))
    assert "has version 3; upgrade" in relay.client(source)[1]
