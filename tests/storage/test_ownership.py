"""Every file that the library writes: who may read it, and whose it may replace."""

import os
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest
from twins import WEIGHTS, logits
from typer.testing import CliRunner

from harness import Job, engine_for, random_prompts
from moe_converter import store_cli
from moe_infinity import MoE, MoEError
from moe_infinity.storage import build
from moe_infinity.storage.access import Readers

LONG, OTHER = random_prompts(300, 300)
MINE = b"my notes"


@pytest.fixture
def public(packable):
    """pytest's own folders are private."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        shutil.copytree(packable, Path(name, "models/a"))
        for path in (Path(name), *Path(name).rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
        yield Path(name)
    os.umask(umask)


def write_everything(checkpoint, kept, prompt=LONG, **config):
    paths = {"offload_path": kept, "trace_path": kept / "traces", "prefix_cache_path": kept}
    with engine_for(checkpoint, **paths | config) as engine:
        return Job(engine, prompt).answers()


def leave_unfinished(checkpoint, kept, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(build, "write_index", interrupt)
        with pytest.raises(KeyboardInterrupt):
            MoE(checkpoint, offload_path=kept, quantize="int8")


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("closed", "mode", "expected"),
    [(f"models/a/{WEIGHTS}", 0o600, 0o600), ("models", 0o700, 0o600), ("models", 0o750, 0o640)],
)
def test_no_file_is_more_readable_than_its_source(public, monkeypatch, closed, mode, expected):
    checkpoint, before, after = public / "models/a", public / "before", public / "after"
    leave_unfinished(checkpoint, before, monkeypatch)
    write_everything(checkpoint, before)
    assert modes(before) == {0o644}
    (public / closed).chmod(mode)
    leave_unfinished(checkpoint, after, monkeypatch)
    for kept in (before, after):
        write_everything(checkpoint, kept)
        suffixes = {path.suffix for path in kept.iterdir()}
        assert suffixes == {".store", ".partial", ".journal", ".users", ".lock", ""}
        assert (modes(kept), modes(kept / "moe-prefixes")) == ({expected}, {0o600})


def test_a_group_is_let_in_only_if_it_is_the_source_s(tmp_path):
    ours = tmp_path.stat().st_gid
    for group, bits in ((ours, 0o040), (ours + 1, 0)):
        with Readers(group=group).create(tmp_path / str(group), 0o644) as file:
            assert os.fstat(file.fileno()).st_mode & 0o077 & ~bits == 0


def command(*words, kept):
    return CliRunner().invoke(store_cli.app, [*map(str, words), "--offload-path", str(kept)])


@pytest.fixture(scope="module")
def store_name(packable, tmp_path_factory):
    logits(packable, offload_path=(kept := tmp_path_factory.mktemp("kept")))
    return next(kept.glob("*.store")).name


@pytest.mark.parametrize("suffix", [".store", ".partial", ".journal", ".lock", ".users"])
def test_a_file_in_a_store_s_way_is_named_and_kept(packable, store_name, tmp_path, suffix):
    (mine := (tmp_path / store_name).with_suffix(suffix)).write_bytes(MINE)
    if suffix == ".users":  # a store can do without
        logits(packable, offload_path=tmp_path)
    else:
        with pytest.raises(MoEError, match=f"{mine} is in the way"):
            logits(packable, offload_path=tmp_path)
    assert mine.read_bytes() == MINE


def test_nothing_of_anyone_else_s_is_replaced_or_removed(packable, store_name, tmp_path):
    checkpoint, kept = shutil.copytree(packable, tmp_path / "a"), tmp_path / "kept"
    write_everything(checkpoint, kept)
    (store,), (block,) = kept.glob("*.store"), kept.glob("moe-prefixes/*.block")
    names = ["traces.partial", "traces.lock", store_name, "b-0123456789ab.int8.partial"]
    names += [store.with_suffix(".journal").name, store.with_suffix(".partial").name]
    names += [f"moe-prefixes/{x}" for x in ("notes", "a.block", "digests.json", "0" * 64 + ".end")]
    for name in names:
        (kept / name).write_bytes(MINE)
        os.utime(kept / name, (0, 0))
    write_everything(checkpoint, kept, OTHER, prefix_cache_size=block.stat().st_size)
    assert not block.exists()
    shutil.rmtree(checkpoint)
    assert len(command("list", kept=kept).stdout.splitlines()) == 1
    assert command("remove", store_name, kept=kept).exit_code != 0
    assert store.name in command("prune", kept=kept).stdout
    assert not store.exists()
    assert [(kept / name).read_bytes() for name in names] == [MINE] * len(names)


def test_traces_replace_only_traces(checkpoint, tmp_path):
    np.savez(tmp_path / "mine.npz", version=1, traces=np.ones((1, 2, 4, 8)), labels=[1])
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("mine.npz", "also holds 'labels'"), ("pipe", "not a regular file")):
        with pytest.raises(MoEError, match=cause):
            MoE(checkpoint, trace_path=tmp_path / name)
    (tmp_path / "link").symlink_to("real")
    logits(checkpoint, trace_path=tmp_path / "link")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "real").is_file()) == (True, True)


def test_removing_a_model_s_stores_spares_those_of_its_neighbour(packable, tmp_path):
    folder = shutil.copytree(packable, tmp_path / "a")
    data = (folder / WEIGHTS).read_bytes()
    (folder / "other.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 0x80]))
    for name in (WEIGHTS, "other.safetensors"):
        logits(folder / name, offload_path=tmp_path)
    assert command("remove", folder / WEIGHTS, kept=tmp_path).stdout.count("Removed") == 1
    assert len(list(tmp_path.glob("*.store"))) == 1
