"""Disk, host and device together give transformers' output: on the stand-in, and on a GPU."""

import errno
import itertools
from pathlib import Path

import pytest
import torch

from harness import (
    PROMPTS,
    Job,
    assert_close,
    engine_for,
    fail_planned_reads,
    greedy,
    wait_for,
)
from moe_infinity import MoE, MoEError
from moe_infinity.gpu.split import Speeds, keep_on_host
from moe_infinity.kernels.device.launches import TritonKernels
from moe_perf import llama_build
from moe_perf.peak import peak_bytes
from tiny import load_reference, save_byte_tokenizer, save_tiny

IDS = torch.tensor(PROMPTS[:1])
GGUF_FAMILIES = {
    "qwen3_next": {
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "deepseek_v3": {"qk_nope_head_dim": 32, "v_head_dim": 32},
}
SPLITS = "copy all", "copy none", "split"


def assert_no_slot_is_held(model):
    for cache in model.pager.levels:
        wait_for(lambda cache=cache: cache.census()["pinned"] + cache.census()["loading"] == 0)
        assert sum(cache.census().values()) == cache.capacity


@pytest.mark.parametrize("speeds", SPLITS)
@pytest.mark.parametrize("slots", [(1, 1), (3, 2), (12, 40)], ids=str)
def test_any_split_at_any_cache_size(device, cramp, checkpoint, reference, slots, speeds):
    cramp(*slots, speeds)
    with MoE(checkpoint) as model:
        assert_close(model(IDS).logits, reference(IDS).logits)
        assert greedy(model, PROMPTS[0]) == greedy(reference, PROMPTS[0])
        assert_no_slot_is_held(model._model)
        stats = model.stats()
    tier = stats["device"]
    if speeds == "copy all" and slots[0] > 1:  # a token's experts find slots
        assert not tier["computed_on_host"] or slots[0] < 12
    elif slots[1] > 2:
        assert tier["computed_on_host"]
    needed = tier["hits"] + tier["copied_on_demand"] + tier["computed_on_host"]
    assert stats["hits"] + stats["misses"] == needed
    if slots == (12, 40):
        assert min(tier["copied_ahead"], tier["hits"]) > 0


FAMILIES = "granitemoe qwen2_moe qwen3_next deepseek_v3 gpt_oss llama4_text dbrx"
FAMILIES += " deepseek_v4 gemma4_text switch_transformers llama bloom gpt2 t5"


@pytest.mark.parametrize("family", FAMILIES.split())
def test_families_in_the_engine(device, cramp, tmp_path, family):
    cramp()
    reference = load_reference(save_tiny(tmp_path, family))
    with engine_for(tmp_path) as engine:
        assert Job(engine, *PROMPTS, max_tokens=6).answers() == [
            greedy(reference, p, 6) for p in PROMPTS
        ]
        flat = family in ("granitemoe", "qwen2_moe", "deepseek_v3", "gpt_oss", "llama", "gpt2")
        assert engine.batching == "continuous batching" or not flat


def test_ids_on_either_device(device, checkpoint, reference):
    options = {"max_new_tokens": 4, "num_beams": 2, "attention_mask": torch.ones_like(IDS)}
    with MoE(checkpoint) as model:
        assert min(vars(model._model.pager.speeds).values()) >= 0 < model._model.pager.speeds.copy
        for ids in (IDS, IDS.to(device)):
            output = model.generate(ids, **options)
            assert output.device == model(ids).logits.device == ids.device
            assert output.tolist() == reference.generate(IDS, **options).tolist()


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_store(device, cramp, packable, tmp_path, quantize, monkeypatch):
    cramp()
    config = {"offload_path": tmp_path, "quantize": quantize, "dtype": "float32"}
    with MoE(packable, config) as model:
        ours = model(IDS).logits
    monkeypatch.undo()
    with MoE(packable, config | {"device": "cpu"}) as model:
        assert_close(ours, model(IDS).logits)


@pytest.fixture(scope="module")
def gguf_files(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("gguf"), []
    for family, sizes in GGUF_FAMILIES.items():
        save_byte_tokenizer(save_tiny(root / family, family, wide=True, vocab_size=272, **sizes))
        jobs.append([root / family, "--outfile", root / f"{family}.gguf", "--outtype", "q8_0"])
    llama_build.convert(*jobs)
    return root


@pytest.mark.ci_only
@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_gguf_file(device, cramp, gguf_files, family, monkeypatch):
    cramp()
    with MoE(gguf_files / f"{family}.gguf", {"dtype": "float32"}) as model:
        ours = model(IDS).logits
        assert model.stats()["device"]["bytes_copied"]
    monkeypatch.undo()
    with MoE(gguf_files / f"{family}.gguf", {"dtype": "float32", "device": "cpu"}) as model:
        assert_close(ours, model(IDS).logits)


def test_dense_weights_stream_when_the_device_is_small(fake, tmp_path):
    reference = load_reference(
        save_tiny(tmp_path, "llama", hidden_size=256, intermediate_size=1024)
    )
    fake.size = 1 << 20
    with pytest.raises(MoEError, match="more of the GPU's memory; raise device_memory_ratio"):
        MoE(tmp_path, device="cuda")
    fake.size = 16 << 20
    with MoE(tmp_path) as model:
        assert greedy(model, PROMPTS[1], 3) == greedy(reference, PROMPTS[1], 3)
        plan, cache = model._model.plan, model._model.pager.cache
        assert 0 < cache.capacity < plan.unit_count
        reserved = model.stats()["budget"]["kv_and_activations"]
        assert plan.dense_bytes + len(cache.memory()) + reserved <= 0.9 * fake.size
        with pytest.raises(MoEError, match="of the GPU's memory"):
            model(IDS.repeat(64, 20))


def test_a_cache_that_cannot_be_pinned_is_only_slower(fake, cramp, checkpoint, reference, caplog):
    cramp()
    fake.can_pin = False
    with MoE(checkpoint) as model:
        assert greedy(model, PROMPTS[0]) == greedy(reference, PROMPTS[0])
    assert "cannot be pinned" in caplog.text


@pytest.mark.parametrize("speeds", SPLITS)
def test_the_two_caches_add_up(device, cramp, checkpoint, reference, speeds):
    """Neither holds the 32 experts."""
    cramp(20, 20, speeds)
    with MoE(checkpoint, prefetch=False) as model:
        for prompt in PROMPTS * 2:
            assert greedy(model, prompt) == greedy(reference, prompt)
        assert 20 < model.stats()["misses"] <= 32


def test_loading_takes_no_memory_for_the_experts(device, tmp_path):
    save_tiny(
        tmp_path,
        "mixtral",
        torch.bfloat16,
        hidden_size=128,
        intermediate_size=2048,
        num_local_experts=32,
    )
    with MoE(tmp_path, prefetch=False):
        pass
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts afresh
    before = peak_bytes()
    with MoE(tmp_path, prefetch=False):
        assert peak_bytes() - before < 300 << 20  # they are 192 MiB, which a real host pins


def test_the_stand_in_notices_a_missing_fence(fake, cramp, checkpoint, monkeypatch):
    cramp(speeds="copy all")
    monkeypatch.setattr(fake, "hold_copies", lambda: None)
    with MoE(checkpoint) as model:
        model(IDS)
    assert set(fake.faults) == {"a slot was reused under a kernel"}
    fake.faults.clear()


@pytest.mark.parametrize("speeds", SPLITS)
def test_a_read_error_crosses_both_tiers(device, cramp, checkpoint, reference, monkeypatch, speeds):
    def broken(*_):
        raise OSError(errno.EIO, "Input/output error")

    cramp(speeds=speeds)
    fail_planned_reads(monkeypatch)
    with MoE(checkpoint) as model:
        with monkeypatch.context() as patch:
            patch.setattr("moe_infinity.storage.reader.FileReader.read", broken)
            with pytest.raises(OSError, match="Input/output error"):
                model(IDS)
            assert_no_slot_is_held(model._model)
        assert_close(model(IDS).logits, reference(IDS).logits)


def test_the_whole_path_on_the_real_kernels(fake, cramp, tmp_path, monkeypatch):
    """In the interpreter, which is too slow for the trials at load."""
    cramp()
    reference = load_reference(save_tiny(tmp_path, "gpt_oss", num_hidden_layers=2))
    monkeypatch.setattr("moe_infinity.kernels.device.interface._BUSY", 1)  # fewer programs
    monkeypatch.setattr("moe_infinity.kernels.device.interface._MOST_EXACT_VECTORS", 2)
    with engine_for(tmp_path) as engine:
        fake.arithmetic = TritonKernels()
        assert Job(engine, *PROMPTS[:2], max_tokens=4).answers() == [
            greedy(reference, p, 4) for p in PROMPTS[:2]
        ]
        assert engine.model.flat.runner.program._recordings[2]


def test_the_split_finishes_as_early_as_any():
    def seconds(kept):
        computing = sum(speeds.first_row + (rows[key] - 1) * speeds.further_row for key in kept)
        return max(computing, (len(rows) - len(kept)) * speeds.copy)

    torch.manual_seed(0)
    for _ in range(200):
        rows = dict(enumerate(torch.randint(1, 40, (6,)).tolist()))
        speeds = Speeds(*(torch.rand(3) * torch.tensor([1, 1, 0.05])).tolist())
        splits = (kept for size in range(7) for kept in itertools.combinations(rows, size))
        assert seconds(keep_on_host(rows, speeds)) == pytest.approx(min(map(seconds, splits)))
