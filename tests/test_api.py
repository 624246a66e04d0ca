"""`MoE`, against transformers."""

import contextlib
import copy
import gc
import json
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache

import moe_infinity
from harness import (
    PROMPTS,
    Job,
    assert_close,
    assert_idle,
    engine_for,
    greedy,
    open_files,
    shrink_cache,
    wait_for,
)
from moe_infinity import MoE, MoEError
from moe_infinity.hf.fallback.padding import pad
from moe_infinity.kernels import native
from tiny import VOCABULARY, load_reference

IDS = torch.tensor([PROMPTS[0]])


@pytest.fixture(scope="module")
def model(checkpoint):
    with shrink_cache(MoE(checkpoint), 5) as loaded:
        yield loaded


@pytest.mark.parametrize("slots", [1, 2, 7, 32])
@pytest.mark.parametrize("prefetch", [False, True])
def test_logits_are_the_same_to_the_bit_at_any_cache_size(checkpoint, model, slots, prefetch):
    with shrink_cache(MoE(checkpoint, {"prefetch": prefetch}), slots) as other:
        assert torch.equal(other(IDS).logits, model(IDS).logits)
        assert prefetch or other.stats()["prefetches"] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"prompt_lookup_num_tokens": 3},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"cache_implementation": "static"},
        {"max_new_tokens": 300, "min_new_tokens": 300},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generate_takes_transformers_arguments(model, reference, options):
    outputs = []
    for each in (model, reference):
        torch.manual_seed(1)
        outputs.append(each.generate(IDS, **{"max_new_tokens": 10} | options))
    assert torch.equal(*outputs)


def test_padded_batch_and_streamer(model, reference):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append("end")

    batch, streamer = pad(PROMPTS, reference), Streamer()
    output = model.generate(**batch, max_new_tokens=5, streamer=streamer)
    assert torch.equal(output, reference.generate(**batch, max_new_tokens=5))
    assert torch.equal(torch.stack(streamer[1:-1], dim=1), output[:, -5:])
    assert streamer[-1] == "end"


@pytest.mark.parametrize(
    ("mask", "positions"),
    [
        ([[1, 1, 1, 1], [0, 1, 1, 1]], [[0, 1, 2, 3], [1, 0, 1, 2]]),
        ([[1, 1, 1, 1], [1, 1, 1, 1]], [[0, 1, 2, 3]]),
        ([[1, 1, 1, 1], [1, 1, 1, 1]], [[0, 1, 2, 3], [0, 1, 20, 30]]),
        ([[1, 1, 1, 1], [1, 0, 1, 1]], [[0, 1, 2, 3], [1, 0, 1, 2]]),
    ],
    ids=["left padding", "shared positions", "a jump", "a hole"],
)
def test_forward_honours_masks_and_positions(model, reference, mask, positions):
    given = {"attention_mask": torch.tensor(mask), "position_ids": torch.tensor(positions)}
    ids = torch.tensor([[5, 6, 7, 8], [9, 10, 11, 12]])
    ours, theirs = (each(ids, logits_to_keep=1, **given).logits for each in (model, reference))
    assert_close(ours, theirs)


def test_a_copied_cache_is_its_own(model, reference):
    cache = DynamicCache(config=reference.config)
    model(IDS[:, :-1], cache=cache)
    for last in (7, 9):
        prompt = [*PROMPTS[0][:-1], last]
        assert greedy(model, prompt, cache=copy.deepcopy(cache)) == greedy(reference, prompt)
    assert cache.get_seq_length() == IDS.shape[1] - 1


def test_forward_gives_loss_and_hidden_states(model, reference):
    ours, expected = (
        each(IDS, labels=IDS, output_hidden_states=True) for each in (model, reference)
    )
    assert_close(ours.loss, expected.loss)
    assert_close(torch.stack(ours.hidden_states), torch.stack(expected.hidden_states))


@pytest.mark.parametrize("dtype", [None, "float16", "float32"])
def test_dtype_is_that_of_logits_and_kv(packable, dtype):
    """And a narrow type costs no more than it costs transformers."""

    def generate(model):
        return model.generate(
            IDS, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
        )

    kind, exact = getattr(torch, dtype or "bfloat16"), load_reference(packable)(IDS).logits[:, -1]
    with MoE(packable, {"dtype": dtype}) as model:
        ours = generate(model)
        assert model(IDS).logits.dtype == ours.cache.layers[0].keys.dtype == kind
    reference = generate(load_reference(packable).to(kind))
    errors = [float((output.logits[0] - exact).abs().max()) for output in (ours, reference)]
    assert errors[0] <= max(errors[1], 1e-4)


def test_integer_weights_get_float16_kv_unless_dtype_is_set(packable, tmp_path):
    for dtype, kv in ((None, torch.float16), ("bfloat16", torch.bfloat16)):
        with MoE(packable, {"quantize": "int8", "offload_path": tmp_path, "dtype": dtype}) as model:
            output = model(IDS, use_cache=True)
        assert (output.logits.dtype, output.cache.layers[0].keys.dtype) == (torch.bfloat16, kv)


def test_stats_count_every_expert_that_was_needed(checkpoint):
    with MoE(checkpoint, {"prefetch": False}) as model:
        for _ in range(2):
            model(torch.tensor([[5]]))
        stats = model.stats()
    assert (stats["hits"], stats["misses"]) == (8, 8)  # 4 layers, 2 experts each
    assert 8 * 3 * 44 * 53 * 4 <= stats["bytes_read"] <= 8 * stats["budget"]["slot_size"]
    assert stats["bottleneck"] in ("disk", "memory")
    assert json.loads(json.dumps(stats))["kernels"].startswith("C core")


def test_without_the_c_core_torch_does_the_work_and_says_so_once(
    checkpoint, reference, monkeypatch, caplog
):
    def missing():
        raise OSError("not built")

    monkeypatch.setattr(native, "core", missing)
    monkeypatch.setattr(native, "available", native.functools.cache(native.available.__wrapped__))
    with (
        caplog.at_level(logging.WARNING),
        MoE(checkpoint) as model,
        engine_for(checkpoint) as engine,
    ):
        assert greedy(model, PROMPTS[0]) == greedy(reference, PROMPTS[0])
        assert Job(engine, *PROMPTS).answers() == [greedy(reference, prompt) for prompt in PROMPTS]
        assert model.stats()["kernels"] == "torch reference"
    assert caplog.text.count("slow torch kernels") == 1


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (torch.tensor([[5, VOCABULARY]]), "259 is outside the vocabulary"),
        (torch.zeros(1, 0, dtype=torch.long), "empty"),
        (torch.tensor([5, 6]), "rows, tokens"),
        ("hello", "tensor of integers"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_usable(model, reference, ids, cause):
    with pytest.raises(ValueError, match=cause):
        model.generate(ids, max_new_tokens=2)
    assert greedy(model, PROMPTS[1]) == greedy(reference, PROMPTS[1])
    assert_idle(model)


def test_limits_that_were_set_bind_generate(checkpoint):
    with MoE(checkpoint, {"max_batch_size": 1, "max_input_len": 19, "max_output_len": 3}) as model:
        assert model.generate(IDS, max_new_tokens=3, min_new_tokens=3).shape == (1, 22)
        past = {
            "batch_size": (IDS.repeat(2, 1), 1),
            "input_len": (IDS.repeat(1, 2), 1),
            "output_len": (IDS, 4),
        }
        for limit, (ids, new) in past.items():
            with pytest.raises(MoEError, match=f"max_{limit}"):
                model.generate(ids, max_new_tokens=new)


def test_two_models_and_many_threads(checkpoint, packable, model, reference):
    with ThreadPoolExecutor(4) as pool:
        second, third = pool.map(MoE, [checkpoint, packable])
        jobs = [(each, prompt) for each in (model, second) for prompt in PROMPTS * 2]
        answers = list(pool.map(lambda job: greedy(*job), jobs))
    assert answers == [greedy(reference, prompt) for _, prompt in jobs]
    assert torch.get_default_dtype() is torch.float32
    second.close()
    third.close()


@pytest.mark.parametrize("how", ["closed", "forgotten"])
def test_nothing_is_left_behind(packable, tmp_path, how):
    def ours():
        names = [thread.name for thread in threading.enumerate()]
        for path in Path("/proc/self/task").glob("*/comm"):  # the C core's
            with contextlib.suppress(OSError):  # it has just ended
                names.append(path.read_text())
        return sum(name.startswith("moe-") for name in names)

    gc.collect()
    before = ours(), open_files()
    model = moe_infinity.LLM(packable, {"offload_path": tmp_path})
    model(IDS)
    assert ours() > before[0]
    if how == "closed":
        model.close()
        model.close()
        with pytest.raises(RuntimeError, match="closed"):
            model(IDS)
    else:
        del model
        gc.collect()
    wait_for(lambda: (ours(), open_files()) == before, 5)


def test_a_limit_that_is_too_small_says_what_would_do(checkpoint):
    with pytest.raises(ValueError, match="memory_limit of 10 MiB is too small") as caught:
        MoE(checkpoint, {"memory_limit": "10MiB"})
    enough = re.search(r"(\d+ MiB) would do", str(caught.value))[1]
    with MoE(checkpoint, {"memory_limit": enough}) as model:
        assert len(greedy(model, PROMPTS[0])) == 8
        with pytest.raises(ValueError, match=r"30000 tokens with the logits.*would do"):
            model(torch.full((1, 30000), 5))


def test_a_fused_router_still_gives_its_logits_when_asked(model, reference):
    def second_step(system):
        cache = system(torch.tensor([PROMPTS[1]]), use_cache=True).cache
        return system(torch.tensor([[5]]), cache=cache, output_router_logits=True).router_logits

    assert_close(torch.stack(second_step(model)), torch.stack(second_step(reference)))
