"""A block runs natively only if that gives its own numbers."""

import functools

import pytest
import torch
from transformers.models.mixtral import modeling_mixtral as mixtral

from harness import PROMPTS, Job, assert_close, engine_for, greedy, random_prompts, shrink_cache
from moe_infinity import MoE
from moe_infinity.cache.slots import ExpertCache
from moe_infinity.hf import native_stack
from moe_infinity.hf.native_model import NativeModel
from tiny import load_stock, save_tiny

IDS = torch.tensor([PROMPTS[0]])


def test_stats_and_the_log_say_what_runs_natively(checkpoint, caplog):
    with caplog.at_level("INFO"), MoE(checkpoint) as model:
        assert model.stats()["blocks"] == {
            "MixtralAttention": {"native": 4},
            "MixtralSparseMoeBlock": {"native": 4},
            "MixtralExperts": {"native": 4},
            "MixtralRMSNorm": {"native": 9},
        }
    assert "MixtralAttention: 4 native" in caplog.text


def clamped_rotation(stock):
    return lambda q, k, *rest: stock(q.clamp(-20, 20), k, *rest)


def norm_with_other_epsilon(stock):
    return lambda self, x: self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-5)


def squared_shares(stock):
    def forward(self, x):
        logits, shares, routes = stock(self, x)
        return logits, shares.square(), routes

    return forward


@pytest.mark.parametrize(
    ("owner", "name", "change", "block"),
    [
        (mixtral, "apply_rotary_pos_emb", clamped_rotation, "MixtralAttention"),
        (mixtral.MixtralRMSNorm, "forward", norm_with_other_epsilon, "MixtralRMSNorm"),
        (mixtral.MixtralTopKRouter, "forward", squared_shares, "MixtralSparseMoeBlock"),
    ],
)
def test_changed_arithmetic_keeps_its_own_code(checkpoint, monkeypatch, owner, name, change, block):
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    with MoE(checkpoint) as model:
        assert "native" not in model.stats()["blocks"][block]
        assert_close(model(IDS).logits, load_stock(checkpoint)(IDS).logits)


def test_a_scan_that_restarts_at_each_chunk_is_carried(tmp_path):
    stock = load_stock(save_tiny(tmp_path, "jamba", max_position_embeddings=4096))
    prompts = random_prompts(2050, *range(100, 200, 20))
    with engine_for(tmp_path) as engine:
        assert engine.stats()["blocks"]["JambaMambaMixer"] == {"stock, token by token": 2}
        assert Job(engine, *prompts, max_tokens=3).answers() == [
            greedy(stock, p, 3) for p in prompts
        ]


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "gpt_oss", "glm4_moe", "granitemoe"]
)
def test_the_usual_families_run_natively_throughout(family, tmp_path):
    with MoE(save_tiny(tmp_path, family)) as model:
        blocks = model.stats()["blocks"]
    assert all(list(ways) == ["native"] for name, ways in blocks.items() if "Gated" not in name)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "glm4_moe", "qwen3_next"])
def test_layers_in_one_call_give_the_bits_and_counts_of_one_by_one(family, tmp_path, monkeypatch):
    folder, fetches, fetch = save_tiny(tmp_path, family), [], ExpertCache.fetch
    monkeypatch.setattr(ExpertCache, "fetch", lambda *args: fetches.append(1) or fetch(*args))

    def run(most_tokens):
        monkeypatch.setattr(native_stack, "MOST_STACKED_TOKENS", most_tokens)
        with MoE(folder, {"prefetch": False}) as model:
            logits = [model(ids).logits for ids in (IDS[:, :2], IDS)]  # some experts are absent
            fetches.clear()
            logits.append(model(IDS).logits)
            fetched = len(fetches)
            logits += [shrink_cache(model, 5)(IDS).logits for _ in range(2)]
            return torch.cat(logits, 1), model.stats()["hits"] + model.stats()["misses"], fetched

    at_once, one_by_one = run(64), run(0)
    assert at_once[0].equal(one_by_one[0])
    assert at_once[1] == one_by_one[1]
    assert at_once[2] == 0 < one_by_one[2]


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "qwen3_next", "deepseek_v2"])
def test_a_plain_model_decodes_without_its_own_forward(family, tmp_path):
    stock = load_stock(save_tiny(tmp_path, family))
    expected = greedy(stock, PROMPTS[0][:1])
    with MoE(tmp_path) as model:
        model._model.generator.module.model.forward = None
        assert greedy(model, PROMPTS[0][:1]) == expected


def test_a_faint_cap_on_logits_keeps_the_model_s_own_forward(checkpoint, monkeypatch):
    forward = mixtral.MixtralForCausalLM.forward

    @functools.wraps(forward)
    def capped(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = (output.logits / 3000).tanh() * 3000
        return output

    monkeypatch.setattr(mixtral.MixtralForCausalLM, "forward", capped)
    with MoE(checkpoint) as model:
        assert not isinstance(model._model.flat.runner.model.shortcut, NativeModel)


def test_layers_with_something_between_them_stay_apart(checkpoint, monkeypatch):
    def halving(layer, *args, **kwargs):
        return torch.nn.Module.__call__(layer, *args, **kwargs).mul_(0.5)

    monkeypatch.setattr(mixtral.MixtralDecoderLayer, "__call__", halving)
    with MoE(checkpoint) as model:
        assert_close(model(IDS).logits, load_stock(checkpoint)(IDS).logits)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v2", {"q_lora_rank": None}),
        ("deepseek_v3", {}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("glm4_moe_lite", {}),
    ],
)
def test_latent_layers_decode_natively_after_a_stock_prefill(family, options, tmp_path):
    stock = load_stock(save_tiny(tmp_path, family, **options))
    with engine_for(tmp_path) as engine:
        blocks = engine.stats()["blocks"]
        assert [ways for name, ways in blocks.items() if "Attention" in name] == [{"native": 4}]
        assert Job(engine, *PROMPTS).answers() == [greedy(stock, prompt) for prompt in PROMPTS]


def test_latent_attention_never_expands_the_past_in_full(tmp_path, monkeypatch):
    stock = load_stock(
        save_tiny(tmp_path, "deepseek_v3", num_attention_heads=6, num_key_value_heads=6)
    )
    (prompt,) = random_prompts(400)
    expected = greedy(stock, prompt)
    with engine_for(tmp_path) as engine:
        for module in engine.model.generator.module.modules():
            if hasattr(module, "expand_kv"):
                module.expand_kv.stock = None
        assert Job(engine, prompt[:300], max_tokens=1).wait()
        assert Job(engine, prompt, PROMPTS[1]).answers()[0] == expected
