"""A store or a prefix file serves the weights that it was made from, wherever they are."""

import contextlib
import os
import shutil
import threading

import pytest
import torch
from twins import WEIGHTS, copy_over, logits, stores_in, twin_of
from typer.testing import CliRunner

from harness import Job, engine_for, random_prompts, wait_for
from moe_converter import store_cli
from moe_infinity import MoE
from moe_infinity.config import Config
from moe_infinity.engine.engine import Engine
from moe_infinity.loading.load import load
from moe_infinity.storage.reader import FileReader

(LONG,) = random_prompts(300)


@pytest.fixture
def folder(packable, tmp_path):
    return shutil.copytree(packable, tmp_path / "first")


def ask(folder, **config):
    with engine_for(folder, dtype="float32", **config) as engine:
        (completion,) = Job(engine, LONG).wait()
    return completion.answer, completion.prompt.cached_tokens


def test_twins_share_neither_store_nor_prefixes(folder, tmp_path):
    twin = twin_of(folder, tmp_path / "twin")
    shared = {"offload_path": tmp_path / "stores", "prefix_cache_path": tmp_path}
    ours, its = ask(folder, **shared)[0], ask(twin)[0]
    assert ours != its
    assert ask(twin, **shared) == (its, 0)
    assert len(built := stores_in(tmp_path / "stores")) == 2
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert [ask(copy, **shared), ask(twin, **shared)] == [(ours, 256), (its, 256)]
    assert stores_in(tmp_path / "stores") == built


@pytest.mark.parametrize("how", ["copied over it", "moved to its place"])
def test_a_twin_in_the_checkpoint_s_place_is_not_taken_for_it(folder, tmp_path, how):
    twin = twin_of(folder, tmp_path / "twin")
    expected = logits(twin)
    assert not torch.equal(logits(folder, offload_path=tmp_path), expected)
    if how == "copied over it":
        copy_over(twin, folder)
    else:
        folder.rename(tmp_path / "away"), twin.rename(folder)
    assert torch.equal(logits(folder, offload_path=tmp_path), expected)


@pytest.mark.parametrize("key", ["offload_path", "prefix_cache_path", "read-only"])
def test_a_file_is_hashed_once_for_each_change_of_its_times(folder, tmp_path, monkeypatch, key):
    def hashed():
        with contextlib.closing(load(folder, Config.parse({key: tmp_path / "kept"}))) as model:
            return model.origin.bytes_checked / (folder / WEIGHTS).stat().st_size

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    is_read_only, key = key == "read-only", key.replace("read-only", "offload_path")
    assert [hashed(), hashed()] == [1, 0]
    built = stores_in(tmp_path / "kept")
    if is_read_only:  # as far as notes go, and for root too
        (users,) = tmp_path.glob("kept/*.users")
        users.unlink(), users.mkdir()
    os.utime(folder / WEIGHTS)
    assert [hashed(), hashed()] == [1, 0]
    assert stores_in(tmp_path / "kept") == built
    assert (tmp_path / "cache").exists() == is_read_only


def test_without_a_store_nothing_is_hashed_or_written(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before = set(tmp_path.rglob("*"))
    with MoE(folder) as model:
        model(torch.tensor([LONG]))
        assert model._model.origin.bytes_checked == 0
    assert set(tmp_path.rglob("*")) == before


def test_a_server_answers_while_it_hashes(folder, tmp_path, monkeypatch):
    go_on, read = threading.Event(), FileReader.read

    def held_up(reader, path, offset, buffer, needed):
        if needed == (folder / WEIGHTS).stat().st_size:
            assert go_on.wait(120)
        read(reader, path, offset, buffer, needed)

    config = {"offload_path": tmp_path / "stores", "prefix_cache_path": tmp_path}
    expected, _ = ask(folder, offload_path=tmp_path / "stores")
    built = stores_in(tmp_path / "stores")
    os.utime(folder / WEIGHTS)
    monkeypatch.setattr(FileReader, "read", held_up)
    model = load(folder, Config.parse(config, dtype="float32"), prefer_store=True)
    with contextlib.closing(Engine(model)) as engine:
        assert Job(engine, LONG).answers() == [expected]
        assert not list(tmp_path.glob("moe-prefixes/*"))
        go_on.set()
        wait_for(lambda: model.pager.next_source)
        wait_for(lambda: "moe-hash" not in [thread.name for thread in threading.enumerate()])
        Job(engine, LONG[::-1]).wait()
    assert len(list(tmp_path.glob("moe-prefixes/*.block"))) == 1
    assert stores_in(tmp_path / "stores") == built


def test_prune_tells_a_touch_from_a_rewrite(folder, tmp_path):
    def pruned():
        return CliRunner().invoke(store_cli.app, ["prune", "--offload-path", str(tmp_path)]).stdout

    twin = twin_of(folder, tmp_path / "twin")
    logits(folder, offload_path=tmp_path)
    os.utime(folder / WEIGHTS)
    assert pruned() == ""
    copy_over(twin, folder)
    assert "Removed first-" in pruned()
