"""No default overflows, and no NaN goes out unannounced."""

import math

import pytest
import torch

from harness import PROMPTS, Job, assert_close, engine_for, greedy
from moe_infinity import MoE, MoEError
from moe_infinity.hf.fallback.trial import NotFlatError
from moe_perf import llama_build
from tiny import load_reference, save_byte_tokenizer, tiny_model

IDS = torch.tensor(PROMPTS[:1])
LOUD = 2.0**18
RARE = PROMPTS[0][3]  # no trial at load has this token


def loud_values(model):
    attention = model.model.layers[1].self_attn
    attention.v_proj.weight *= LOUD
    attention.o_proj.weight /= LOUD


def loud_keys(model):
    attention = model.model.layers[1].self_attn
    attention.k_proj.weight *= LOUD
    attention.q_proj.weight /= LOUD


def loud_latents(model):
    attention = model.model.layers[1].self_attn
    attention.kv_a_layernorm.weight *= LOUD
    attention.kv_b_proj.weight /= LOUD


def loud_for_one_token(model):
    """The largest weight is far inside float16's range."""
    table, attention = model.model.embed_tokens.weight, model.model.layers[0].self_attn
    table[:, 0], table[RARE, 0] = 0, 1000
    attention.v_proj.weight[0, 0], attention.o_proj.weight[:, 0] = 8000, 0


def loud_residual(model):
    """For a family whose attention has no norm before it."""
    model.model.embed_tokens.weight[RARE] *= LOUD


def save_loud(folder, family, louden, dtype=torch.bfloat16, **sizes):
    model = tiny_model(family, wide=True, **sizes)
    louden(model)
    model.to(dtype).save_pretrained(folder)
    return folder


def assert_gives_the_answer(path, is_rough=False, **config):
    """That of float32 arithmetic on the same weights. A tiny DeepSeek `is_rough`: with quiet
    weights too, its median error is 0.09."""
    with MoE(path, config, dtype="float32") as exact, MoE(path, config) as model:
        expected, output = exact(IDS).logits[0], model(IDS, use_cache=True)
    with engine_for(path, **config) as engine:
        (served,) = Job(engine, PROMPTS[0], max_tokens=1, request={"keep_logits": True}).wait()

    def error(found, right):
        return ((found - right).norm(dim=-1) / right.norm(dim=-1)).median()

    assert error(output.logits[0], expected) < (0.15 if is_rough else 0.05)
    assert error(served.last_logits, output.logits[0, -1].float()) < 0.05
    assert is_rough or served.tokens[-1] == expected[-1].argmax()
    return [layer.keys.dtype for layer in output.cache.layers]


@pytest.mark.parametrize(
    ("family", "louden", "layer"),
    [
        ("mixtral", loud_values, 1),
        ("mixtral", loud_keys, 1),
        ("deepseek_v3", loud_latents, 1),
        ("mixtral", loud_for_one_token, 0),
    ],
)
def test_only_a_layer_that_could_overflow_gives_up_float16(tmp_path, family, louden, layer):
    folder = save_loud(tmp_path / "model", family, louden)
    types = assert_gives_the_answer(
        folder, family == "deepseek_v3", quantize="int8", offload_path=tmp_path
    )
    assert types == [torch.bfloat16 if at == layer else torch.float16 for at in range(4)]


def test_attention_without_a_norm_does_not_overflow(tmp_path):
    folder = save_loud(tmp_path / "model", "flex_olmo", loud_residual)
    assert_gives_the_answer(folder, quantize="int4", offload_path=tmp_path)


def test_a_gguf_file_does_not_overflow(tmp_path):
    folder = save_loud(tmp_path / "model", "qwen3_moe", loud_for_one_token, vocab_size=272)
    file = tmp_path / "model.gguf"
    llama_build.convert([save_byte_tokenizer(folder), "--outfile", file, "--outtype", "q8_0"])
    assert assert_gives_the_answer(file) == [torch.bfloat16, *[torch.float16] * 3]


def test_a_float16_checkpoint_overflows_only_if_that_type_is_asked_for(tmp_path):
    folder = save_loud(tmp_path, "mixtral", loud_for_one_token, torch.float16)
    assert assert_gives_the_answer(folder) == [torch.bfloat16, *[torch.float16] * 3]
    with MoE(folder, dtype="float16") as model, pytest.raises(MoEError, match="dtype: bfloat16"):
        model(IDS)


def test_logits_past_float16_are_announced(tmp_path):
    def loud_logits(model):
        model.model.norm.weight *= 1000
        model.lm_head.weight *= 1000

    with MoE(save_loud(tmp_path, "llama", loud_logits, torch.float16)) as model:
        assert len(greedy(model, PROMPTS[0])) == 8
        with pytest.raises(MoEError, match="too large for float16"):
            model(IDS)


def save_damaged(folder, family, dtype=torch.float32, **sizes):
    """Only a prompt with the rare token meets the NaN."""
    model = tiny_model(family, tie_word_embeddings=False, **sizes)
    model.get_input_embeddings().weight[RARE, 5] = math.nan
    model.to(dtype).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    with torch.no_grad(), MoE(save_damaged(tmp_path_factory.mktemp("nan"), "mixtral")) as model:
        yield model


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"num_beams": 2}, {"cache_implementation": "static"}],
    ids=str,
)
def test_generate_announces_a_nan(damaged, options):
    with pytest.raises(MoEError, match="not finite"):
        damaged.generate(IDS[:, :5], max_new_tokens=2, **options)
    assert len(greedy(damaged, PROMPTS[1])) == 8


@pytest.mark.parametrize(
    "options", [{}, {"labels": IDS, "return_dict": False}], ids=["flat", "loss"]
)
def test_a_forward_pass_announces_a_nan(damaged, options):
    with pytest.raises(MoEError, match="not finite"):
        damaged(IDS, **options)


def test_remove_invalid_values_is_honoured(damaged):
    assert damaged.generate(IDS, max_new_tokens=1, remove_invalid_values=True).shape == (1, 20)


@pytest.mark.parametrize(
    "params", [{}, {"temperature": 1}, {"max_tokens": 0, "prompt_logprobs": 1}], ids=str
)
def test_a_nan_fails_its_own_request_and_no_other(damaged, params):
    folder = damaged._model.checkpoint.folder
    with engine_for(folder) as engine:
        bad, good = Job(engine, PROMPTS[0], **params), Job(engine, PROMPTS[1])
        with pytest.raises(MoEError, match="not finite"):
            bad.wait()
        assert good.answers() == [greedy(load_reference(folder), PROMPTS[1])]
        assert Job(engine, PROMPTS[2]).answers() == [greedy(load_reference(folder), PROMPTS[2])]


def test_a_nan_spares_the_other_rows_of_a_padded_batch(damaged, monkeypatch):
    def refuse(*_):
        raise NotFlatError("the test says so")

    monkeypatch.setattr("moe_infinity.loading.assemble.flatten", refuse)
    with engine_for(folder := damaged._model.checkpoint.folder) as engine:
        assert engine.batching.startswith("padded batches of up to 64")
        with engine.model.lock:
            bad, good = Job(engine, PROMPTS[0]), Job(engine, PROMPTS[1])
        with pytest.raises(MoEError, match="not finite"):
            bad.wait()
        assert good.answers() == [greedy(load_reference(folder), PROMPTS[1])]


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_narrow_activations_do_not_swallow_a_nan(tmp_path, quantize, value):
    """Rounding to int8 could turn one into an ordinary number."""
    model, config = tiny_model("mixtral", wide=True), {"offload_path": tmp_path / "store"}
    model.to(torch.bfloat16).save_pretrained(tmp_path / "model")
    with MoE(tmp_path / "model", config, quantize=quantize) as ours:
        module, clean = ours._model.generator.module, ours(IDS).logits
        for name, weight in module.named_parameters():
            if "norm" in name:
                before, weight[3] = weight[3].clone(), value
                for ids in (IDS[:, :1], IDS):
                    with pytest.raises(MoEError, match="not finite"):
                        ours(ids)
                weight[3] = before
        assert_close(ours(IDS).logits, clean)
