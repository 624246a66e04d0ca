"""The store and the traces, and what happens when storage fails: right tokens, or a clear error."""

import errno
import os
import resource
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import PROMPTS, Job, assert_idle, engine_for, fail_planned_reads, greedy, shrink_cache
from moe_infinity import MoE, MoEError
from moe_infinity.config import Config
from moe_infinity.loading import load, weights
from moe_infinity.storage import build, store, store_format
from tiny import save_tiny

IDS = torch.tensor([PROMPTS[0]])
BUILD = """
import logging, os, signal, sys
from moe_infinity import MoE
from moe_infinity.storage import build
logging.basicConfig(level="INFO")
if sys.argv[3:]:
    build.write_index = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
MoE(sys.argv[1], {"offload_path": sys.argv[2]}).close()
"""


@pytest.fixture(scope="module")
def exact(packable):
    with MoE(packable) as model:
        return model(IDS).logits


def through_store(checkpoint, folder):
    with MoE(checkpoint, {"offload_path": folder}) as model:
        return model(IDS).logits


def the_store(folder):
    (path,) = folder.glob("*.store")
    return path


def flip_bits(path, *offsets):
    with path.open("r+b") as file:
        for offset in offsets:
            byte = os.pread(file.fileno(), 1, offset)[0]
            os.pwrite(file.fileno(), bytes([byte ^ 0x10]), offset)


def test_the_store_is_lossless_smaller_and_built_once(packable, exact, tmp_path):
    assert torch.equal(through_store(packable, tmp_path), exact)
    built = the_store(tmp_path).stat()
    assert torch.equal(through_store(packable, tmp_path), exact)
    assert the_store(tmp_path).stat().st_mtime_ns == built.st_mtime_ns
    record = store_format.read_index(the_store(tmp_path)).records[
        "model.layers.0.block_sparse_moe.experts[0]"
    ]
    assert sum(placed.sizes[0] for placed in record.layout.placed) < 0.77 * 3 * 128 * 64 * 2


def test_models_share_a_folder_and_a_changed_checkpoint_is_noticed(packable, exact, tmp_path):
    other, sizes = (
        shutil.copytree(packable, tmp_path / "a" / packable.name),
        {"hidden_size": 128, "intermediate_size": 64},
    )
    assert torch.equal(through_store(other, tmp_path), exact)
    save_tiny(other, "granitemoe", torch.bfloat16, seed=1, **sizes)
    with MoE(other) as changed:
        assert torch.equal(through_store(other, tmp_path), changed(IDS).logits)
    assert torch.equal(through_store(packable, tmp_path), exact)
    assert len(list(tmp_path.glob("*.store"))) == 2


@pytest.mark.parametrize("damage", ["records", "header", "index", "truncated", "emptied"])
def test_a_damaged_store_is_repaired(packable, exact, tmp_path, damage):
    through_store(packable, tmp_path)
    path = the_store(tmp_path)
    good, end = path.read_bytes(), path.stat().st_size
    if damage in ("truncated", "emptied"):
        os.truncate(path, end // 2 * (damage == "truncated"))
    else:
        offsets = [record.offset + 9 for record in store_format.read_index(path).records.values()]
        flip_bits(path, *{"records": offsets, "header": [17], "index": [end - 50]}[damage])
    with MoE(packable, {"offload_path": tmp_path}) as model:
        assert torch.equal(model(IDS).logits, exact)
        model(torch.arange(259)[None])  # every expert
    assert path.read_bytes() == good


def test_a_store_damaged_while_in_use(packable, exact, tmp_path):
    with shrink_cache(MoE(packable, {"offload_path": tmp_path})) as model:
        model(IDS)
        records = store_format.read_index(the_store(tmp_path)).records.values()
        flip_bits(the_store(tmp_path), *(record.offset for record in records))
        assert torch.equal(model(IDS).logits, exact)
        os.truncate(the_store(tmp_path), 4096)
        assert torch.equal(model(IDS).logits, exact)


def test_a_newer_store_is_refused_and_kept(packable, tmp_path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(store_format, "VERSION", 2)
        through_store(packable, tmp_path)
    before = the_store(tmp_path).read_bytes()
    with pytest.raises(MoEError, match="version 2 store"):
        through_store(packable, tmp_path)
    assert the_store(tmp_path).read_bytes() == before


def test_a_killed_build_and_then_two_at_once(packable, exact, tmp_path):
    command = [sys.executable, "-c", BUILD, packable, tmp_path]
    assert subprocess.run([*command, "kill"], timeout=120).returncode == -9
    assert not list(tmp_path.glob("*.store"))
    racers = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    logs = [racer.communicate(timeout=120)[1] for racer in racers]
    assert [racer.returncode for racer in racers] == [0, 0]
    assert sum("Building the store" in log for log in logs) == 1
    assert not list(tmp_path.glob("*.partial"))
    assert torch.equal(through_store(packable, tmp_path), exact)


def test_a_disk_that_fills_up_leaves_no_store(packable, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(MoEError, match=f"cannot write the store in {tmp_path}"):
            through_store(packable, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock", ".users"}


def test_a_server_s_default_store_needs_room(packable, checkpoint, tmp_path, monkeypatch):
    def stored(folder, **config):
        model = load.load(folder, Config.parse(config), prefer_store=True)
        model.close()
        return model.statistics.build is not None

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
        assert not stored(packable)
        with pytest.raises(MoEError, match="the store needs about"):
            stored(packable, offload_path=tmp_path)
    assert not stored(checkpoint)  # float32 would not shrink
    assert not stored(packable, offload_path=None)
    assert stored(packable)


def test_a_read_only_folder_serves_a_store_but_cannot_take_one(
    packable, exact, tmp_path, monkeypatch
):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    through_store(packable, tmp_path / "built")
    monkeypatch.setattr(build, "FileLock", read_only)  # the first thing that a build creates
    assert torch.equal(through_store(packable, tmp_path / "built"), exact)
    with pytest.raises(MoEError, match="Read-only file system"):
        through_store(packable, tmp_path / "empty")
    with pytest.raises(MoEError, match="checkpoint's own folder"):
        through_store(packable, packable)


@pytest.mark.parametrize("fault", ["open refuses O_DIRECT", "short reads"])
def test_awkward_file_systems(packable, exact, monkeypatch, fault):
    real_open, real_read = os.open, os.preadv

    def no_direct(path, flags, *rest, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *rest, **options)

    if fault == "short reads":  # tests/cache/simulation.c has those of the C core
        fail_planned_reads(monkeypatch)
        monkeypatch.setattr(os, "preadv", lambda *arguments: min(real_read(*arguments), 5000))
    else:
        monkeypatch.setattr(os, "open", no_direct)
    with MoE(packable) as model:
        assert torch.equal(model(IDS).logits, exact)


@pytest.mark.parametrize(
    ("change", "cause"), [("truncate", "truncated|modified"), ("edit", "modified")]
)
def test_a_checkpoint_changed_while_in_use_is_named(checkpoint, tmp_path, change, cause):
    path = shutil.copytree(checkpoint, tmp_path / "copy") / "model.safetensors"
    with MoE(path) as model:
        os.truncate(path, 200_000) if change == "truncate" else flip_bits(path, 300_000)
        with pytest.raises(OSError, match=f"{path} (is|was) ({cause})"):
            model(IDS)
        assert_idle(model)


def test_a_checkpoint_replaced_while_in_use_changes_nothing(packable, exact, tmp_path):
    path = shutil.copytree(packable, tmp_path / "copy") / "model.safetensors"
    with MoE(path) as model:
        path.unlink()
        path.write_bytes(b"another model")
        assert torch.equal(model(IDS).logits, exact)


def test_a_bad_sector_fails_only_the_requests_that_need_it(checkpoint, reference, monkeypatch):
    prompts, real_read = [[token] for token in range(3, 15)], os.preadv
    fail_planned_reads(monkeypatch)
    with engine_for(checkpoint, slots=4) as engine:
        sector = (
            engine.model.plan.inventory.expert_layers[2].units[5].matrices[0].parts[0].offset + 4500
        )

        def failing(descriptor, buffers, offset):
            if offset <= sector < offset + len(buffers[0]):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real_read(descriptor, buffers, offset)

        def outcome(job):
            try:
                return job.answers()[0]
            except OSError as error:
                return str(error)

        with monkeypatch.context() as faulty:
            faulty.setattr(os, "preadv", failing)
            alone = [outcome(Job(engine, prompt, max_tokens=2)) for prompt in prompts]
            with engine.model.lock:  # so that they all arrive in one step
                jobs = [Job(engine, prompt, max_tokens=2) for prompt in prompts]
            assert list(map(outcome, jobs)) == alone
        error = f"cannot read {checkpoint}/model.safetensors: Input/output error"
        expected = [greedy(reference, prompt, 2) for prompt in prompts]
        assert 0 < alone.count(error) < len(prompts)
        assert all(found in (right, error) for found, right in zip(alone, expected, strict=True))
        assert Job(engine, *prompts, max_tokens=2).answers() == expected
        assert engine.stats()["kv_bytes"] == 0
        assert_idle(engine.model)


def test_version_1_files_still_open(tmp_path, monkeypatch):
    """The archive was written by the first release. It is never to be regenerated."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "formats" / "version1.zip") as archive:
        archive.extractall(tmp_path)
    expected = np.load(tmp_path / "logits.npz")
    monkeypatch.setattr(build.Build, "_build", None)
    monkeypatch.setattr(store.Store, "_repair", None)
    for quantize in (None, "int8", "int4"):
        path = tmp_path / f"{quantize or 'lossless'}.store"
        monkeypatch.setattr(weights.Context, "store_paths", lambda _, path=path: [path])
        config = {"offload_path": tmp_path, "quantize": quantize, "dtype": "float32"}
        with MoE(
            tmp_path / "checkpoint", config | {"trace_path": tmp_path / "traces.npz"}
        ) as model:
            assert model.stats()["traces"] > 0
            np.testing.assert_allclose(model(IDS[:, :4]).logits, expected[path.stem], atol=1e-4)
