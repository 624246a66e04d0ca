"""Stores are built beside the model, resumed, spread over disks, found again, and freed."""

import contextlib
import shutil
import threading

import pytest
import torch
from typer.testing import CliRunner

from harness import PROMPTS, Job, wait_for
from moe_converter import cli, store_cli
from moe_infinity import MoE
from moe_infinity.config import Config
from moe_infinity.engine.engine import Engine
from moe_infinity.loading import inventory
from moe_infinity.loading.load import load
from moe_infinity.storage import build, store
from moe_infinity.storage.reader import FileReader
from tiny import save_tiny

IDS = torch.tensor([PROMPTS[0]])


def logits(checkpoint, **config):
    with MoE(checkpoint, config) as model:
        return model(IDS).logits


def test_a_store_whose_layers_are_cut_otherwise_is_built_again(tmp_path, monkeypatch):
    """Earlier releases did not cut DeepSeek-V4's grouped projections by group."""
    folder = save_tiny(tmp_path / "model", "deepseek_v4", torch.bfloat16, wide=True)
    expected = logits(folder, offload_path=tmp_path / "new")
    with monkeypatch.context() as earlier:
        earlier.setattr(inventory, "_groups", lambda *_: ())
        logits(folder, offload_path=tmp_path / "old")
    (old,), (new,) = (tmp_path.glob(f"{name}/*.store") for name in ("old", "new"))
    assert old.read_bytes() != new.read_bytes()
    assert torch.equal(logits(folder, offload_path=tmp_path / "old"), expected)
    assert old.read_bytes() == new.read_bytes()


def test_a_server_answers_before_its_store_is_built_and_then_switches(
    packable, tmp_path, monkeypatch
):
    go_on, encode = threading.Event(), build.encode_into
    monkeypatch.setattr(build, "encode_into", lambda *each: go_on.wait(60) and encode(*each))
    model = load(packable, Config(offload_path=tmp_path), prefer_store=True)
    with contextlib.closing(Engine(model)) as engine:

        def ask():
            (completion,) = Job(engine, PROMPTS[1], request={"keep_logits": True}).wait()
            return completion.last_logits, engine.stats()["budget"]["slot_size"]

        first, plain = ask()
        assert engine.stats()["store_built"] == 0
        go_on.set()
        wait_for(lambda: model.pager.next_source)
        second, packed = ask()
        assert torch.equal(first, second)
        assert (packed < plain, engine.stats()["store_built"]) == (True, 1)


def test_an_interrupted_build_goes_on_where_it_was(packable, tmp_path, monkeypatch):
    names, encode = [], build.encode_into

    def counted(target, unit, origin):
        names.append(unit.name)
        if len(names) == 20:
            raise KeyboardInterrupt
        return encode(target, unit, origin)

    logits(packable, offload_path=tmp_path / "whole")
    monkeypatch.setattr(build, "encode_into", counted)
    monkeypatch.setattr(build, "_MOST_DIRTY_BYTES", 100_000)
    with pytest.raises(KeyboardInterrupt):
        logits(packable, offload_path=tmp_path)
    logits(packable, offload_path=tmp_path)
    assert len(names) - len(set(names)) < 8
    (resumed,), (whole,) = tmp_path.glob("*.store"), tmp_path.glob("whole/*.store")
    assert resumed.read_bytes() == whole.read_bytes()
    assert not list(tmp_path.glob("*.journal"))


def test_disks_give_by_their_speed_and_change_no_bit(packable, tmp_path, monkeypatch):
    folders, given, read = [tmp_path / "fast", tmp_path / "slow"], {}, FileReader.read

    def counted(reader, path, offset, buffer, needed):
        given[path.parent] = given.get(path.parent, 0) + needed
        read(reader, path, offset, buffer, needed)

    expected = logits(packable)
    monkeypatch.setattr(store, "disk_bandwidth", lambda path, **_: 3 - 2 * ("slow" in path.parts))
    monkeypatch.setattr(FileReader, "read", counted)
    assert torch.equal(logits(packable, offload_path=folders), expected)
    assert 2 < given[folders[0]] / given[folders[1]] < 4.5
    (slow,) = folders[1].glob("*.store")
    with slow.open("r+b") as file:
        file.seek(4096)
        file.write(bytes(300_000))
    assert torch.equal(logits(packable, offload_path=folders), expected)


def test_a_moved_checkpoint_keeps_its_store_and_a_gone_one_s_is_pruned(packable, tmp_path):
    def command(*words, app=store_cli.app):
        result = CliRunner().invoke(app, [*map(str, words), "--offload-path", str(tmp_path / "s")])
        assert result.exit_code == 0, result.output
        return result.stdout

    folder = shutil.copytree(packable, tmp_path / "old")
    command("build", folder)
    folder = folder.rename(tmp_path / "new")
    assert "which is built" in command(folder, "--dry-run", app=cli.app)
    command("build", folder)
    command("build", folder, "--quantize", "int8")
    assert [line.split()[-1] for line in command("list").splitlines()] == [str(folder)] * 2
    assert command("prune") == ""
    assert "int8" in command("remove", next(tmp_path.glob("s/*.int8.store")).name)
    shutil.rmtree(folder)
    assert "its checkpoint is gone" in command("list")
    assert "Removed old-" in command("prune")
    assert {path.suffix for path in tmp_path.glob("s/*")} <= {".lock"}
