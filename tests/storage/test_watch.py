"""A checkpoint in use: rewritten, it gives an error and never a mix; touched, it goes on."""

import contextlib
import os
import random
import shutil

import pytest
import torch
from twins import IDS, WEIGHTS, copy_over, logits, twin_of

from harness import PROMPTS, Job, engine_for, shrink_cache
from moe_infinity import MoE
from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.checkpoint.tensors import Span, StoredTensor
from moe_infinity.errors import CheckpointChangedError
from moe_infinity.loading import load, plan, weights
from moe_infinity.storage import build, watch
from moe_infinity.storage.source import CheckpointSource


@pytest.fixture
def folder(packable, tmp_path):
    return shutil.copytree(packable, tmp_path / "first")


@pytest.fixture
def unsampled(monkeypatch):
    """As nearly all of a real checkpoint is."""
    monkeypatch.setattr(watch.Watch, "_sample", lambda _: None)


def changed():
    return pytest.raises(CheckpointChangedError, match=f"{WEIGHTS} was modified")


@pytest.mark.parametrize("way", ["in place", "streamed", "from a store"])
@pytest.mark.parametrize("part", ["q_proj", "block_sparse_moe", "embed_tokens", "layernorm"])
def test_a_twin_copied_over_it_is_an_error(folder, tmp_path, monkeypatch, unsampled, way, part):
    twin = twin_of(folder, tmp_path / "twin", [part])
    if way == "streamed":
        monkeypatch.setattr(plan, "_MOST_DENSE_SHARE", 0)
    with shrink_cache(MoE(folder, offload_path=tmp_path if "store" in way else None), 2) as model:
        model(IDS)
        copy_over(twin, folder)
        for _ in range(2):
            with changed():
                model(IDS)


def test_the_sample_speaks_for_experts_that_have_not_been_read(folder, tmp_path):
    twin = twin_of(folder, tmp_path / "twin", ["input_linear", "gate_up_proj"])
    with engine_for(folder) as engine:
        copy_over(twin, folder)
        with changed():
            Job(engine, *PROMPTS).wait()


def test_a_store_is_not_repaired_from_a_twin(folder, tmp_path):
    twin = twin_of(folder, tmp_path / "twin")
    with MoE(folder, offload_path=tmp_path, prefetch=False) as model:
        (store,) = tmp_path.glob("*.store")
        os.truncate(store, 4096)
        copy_over(twin, folder)
        with changed(), model._model.pager.fetch([0]) as batches:
            list(batches)
    assert store.stat().st_size == 4096


@pytest.mark.parametrize(
    ("module", "step"),
    [(load, "build_skeleton"), (weights, "load_resident"), (build, "write_index")],
)
def test_a_twin_copied_over_it_while_it_loads(folder, tmp_path, monkeypatch, module, step):
    twin, real = twin_of(folder, tmp_path / "twin"), getattr(module, step)
    with monkeypatch.context() as during, changed():
        during.setattr(module, step, lambda *each: copy_over(twin, folder) or real(*each))
        MoE(folder, offload_path=tmp_path)
    assert torch.equal(logits(folder, offload_path=tmp_path), logits(twin))


@pytest.mark.parametrize("rewritten", [True, False])
def test_a_running_build(folder, tmp_path, monkeypatch, rewritten):
    twin, encode, names = twin_of(folder, tmp_path / "twin"), build.encode_into, []

    def interrupted(target, unit, origin):
        names.append(unit.name)
        if len(names) == 10:
            copy_over(twin, folder) if rewritten else os.utime(folder / WEIGHTS)
        return encode(target, unit, origin)

    monkeypatch.setattr(build, "encode_into", interrupted)
    with changed() if rewritten else contextlib.nullcontext():
        logits(folder, offload_path=tmp_path)
    assert bool(list(tmp_path.glob("*.store"))) != rewritten
    assert torch.equal(logits(folder, offload_path=tmp_path), logits(folder))


@pytest.mark.parametrize("stored", [False, True])
def test_what_leaves_the_bytes_alone_is_harmless(folder, tmp_path, stored):
    path, twin, expected = folder / WEIGHTS, twin_of(folder, tmp_path / "twin"), logits(folder)
    changes = [
        lambda: os.utime(path),
        lambda: path.chmod(0o600),
        lambda: os.link(path, tmp_path / "link"),
        lambda: path.write_bytes(path.read_bytes()),
        lambda: path.rename(tmp_path / "moved"),
        lambda: (twin / WEIGHTS).rename(path),  # the model has the old one open
        lambda: shutil.rmtree(folder),
    ]
    with shrink_cache(MoE(folder, offload_path=tmp_path if stored else None)) as model:
        table = model._model.generator.module.get_input_embeddings().weight
        whole = table + 0
        for change in changes:
            change()
            assert torch.equal(model(IDS).logits, expected)
            assert torch.equal(table + 0, whole)


@pytest.mark.parametrize("seed", range(40))
def test_all_that_was_ever_read_is_of_one_content(tmp_path, unsampled, monkeypatch, seed):
    """Random reads, touches and edits of two shards. Only an edit may be an error."""
    monkeypatch.setattr(watch, "_CHUNK", 8192)
    draw, paths = random.Random(seed), (tmp_path / "a.gguf", tmp_path / "b.gguf")
    for path in paths:
        path.write_bytes(draw.randbytes(40_000))
    read, is_edited = [], False
    with contextlib.closing(CheckpointSource(Checkpoint("", tmp_path, paths))) as source:
        try:
            for _ in range(16):
                path, at = draw.choice(paths), draw.randrange(20_000)
                match draw.choices(["row", "tensor", "touch", "edit", "hash"], [8, 8, 2, 3, 1])[0]:
                    case "row":
                        row = torch.empty(1, 100, dtype=torch.uint8)
                        source.read_rows(Span(path, 7, 20_000), [at // 100], row)
                        read.append((path, 7 + at // 100 * 100, row.numpy().tobytes()))
                    case "tensor":
                        with source.reading():
                            tensor = StoredTensor(torch.uint8, (900,), Span(path, at, 900)).read()
                        read.append((path, at, tensor.numpy().tobytes()))
                    case "touch":
                        os.utime(path)
                    case "edit":
                        is_edited, data = True, bytearray(path.read_bytes())
                        data[at : at + 2000] = draw.randbytes(2000)
                        path.write_bytes(data)
                    case "hash":
                        source.identity.learn()
                        read += [(each, 0, each.read_bytes()) for each in paths if not is_edited]
            source.check()
        except CheckpointChangedError:
            assert is_edited
        else:
            assert all(path.read_bytes()[at:].startswith(data) for path, at, data in read)
