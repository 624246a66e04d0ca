"""Folders as earlier releases left them, for the checkpoint in version1.zip. The archives are never
to be regenerated."""

import contextlib
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from twins import IDS, WEIGHTS, logits, stores_in, twin_of

from harness import Job, engine_for, wait_for
from moe_infinity.checkpoint.locate import find
from moe_infinity.config import Config
from moe_infinity.engine.engine import Engine
from moe_infinity.loading.load import load
from moe_infinity.storage import build, store_folder


def unpack(name, folder):
    for each in ("version1.zip", name):
        with zipfile.ZipFile(Path(__file__).parents[1] / "formats" / each) as archive:
            archive.extractall(folder)
    return folder / "checkpoint", folder / "stores"


def put_in_place(stores, checkpoint):
    """A store's name holds its checkpoint's path."""
    own = store_folder.own_path(stores, find(checkpoint), "lossless").name.partition(".")[0]
    for path in list(stores.iterdir()):
        path.rename(stores / f"{own}.{path.name.partition('.')[2]}")


@pytest.mark.parametrize("name", ["version1-folders.zip", "version1-content.zip"])
def test_a_store_stays_with_its_checkpoint_and_no_twin_takes_it(tmp_path, monkeypatch, name):
    checkpoint, stores = unpack(name, tmp_path)
    put_in_place(stores, checkpoint)
    twin, ((store, stamp),) = twin_of(checkpoint, tmp_path / "twin"), stores_in(stores).items()
    assert torch.equal(logits(twin, offload_path=stores), logits(twin))
    monkeypatch.setattr(build.Build, "_build", None)
    found = logits(checkpoint, offload_path=stores, dtype="float32")
    np.testing.assert_allclose(
        found[:, :4], np.load(tmp_path / "logits.npz")["lossless"], atol=1e-4
    )
    monkeypatch.setattr(build, "encode_into", None)  # it was proved once and for all
    os.utime(checkpoint / WEIGHTS)
    assert torch.equal(logits(checkpoint, offload_path=stores, dtype="float32"), found)
    assert (stores_in(stores)[store], len(stores_in(stores))) == (stamp, 2)


def test_a_server_takes_over_an_old_store_beside_its_answers(tmp_path):
    checkpoint, stores = unpack("version1-folders.zip", tmp_path)
    before, model = (
        stores_in(stores),
        load(checkpoint, Config(offload_path=stores), prefer_store=True),
    )
    with contextlib.closing(Engine(model)) as engine:
        assert not model.plan.stored
        wait_for(lambda: model.pager.next_source)
        assert Job(engine, IDS[0].tolist(), max_tokens=1).answers() == [
            [logits(checkpoint)[0, -1].argmax()]
        ]
    assert stores_in(stores) == before


def test_an_unfinished_store_is_known_as_ours(tmp_path):
    checkpoint, stores = unpack("version1-folders.zip", tmp_path)
    put_in_place(stores, checkpoint)
    assert [entry.file.suffix for entry in store_folder.entries(stores)] == [".partial", ".store"]
    found = logits(checkpoint, offload_path=stores, quantize="int8", dtype="float32")
    np.testing.assert_allclose(found[:, :4], np.load(tmp_path / "logits.npz")["int8"], atol=1e-4)
    assert {path.suffix for path in stores.iterdir()} == {".store", ".users", ".lock"}


def test_a_prefix_file_is_read_under_its_own_key_and_evicted_as_ours(tmp_path):
    checkpoint, _ = unpack("version1-folders.zip", tmp_path)
    sample = json.loads((tmp_path / "prefix.json").read_text())
    (old,) = tmp_path.glob("moe-prefixes/*")
    config = {"prefix_cache_path": tmp_path, "prefix_cache_size": old.stat().st_size}
    for identity, cached in ((sample["identity"], 256), (None, 0)):
        with engine_for(checkpoint, dtype="float32", **config) as engine:
            if identity:
                engine.model.flat.prefix_files.belong_to(identity)
            (completion,) = Job(engine, sample["prompt"]).wait()
        assert (completion.answer, completion.prompt.cached_tokens) == (sample["answer"], cached)
        assert old.exists() == bool(cached)
