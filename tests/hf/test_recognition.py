"""A block runs natively only if that gives its own numbers."""

import functools

import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek_v4
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek_v32
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen4_exp

from harness import PROMPTS, Job, assert_close, engine_for, greedy, random_prompts
from moe_infinity import MoE
from tiny import load_reference, save_tiny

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


def clamped_rotation(reference):
    return lambda q, k, *rest: reference(q.clamp(-20, 20), k, *rest)


def norm_with_other_epsilon(reference):
    return lambda self, x: self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-5)


def squared_weights(reference):
    def forward(self, x):
        logits, weights, routes = reference(self, x)
        return logits, weights.square(), routes

    return forward


@pytest.mark.parametrize(
    ("owner", "name", "change", "block"),
    [
        (mixtral, "apply_rotary_pos_emb", clamped_rotation, "MixtralAttention"),
        (mixtral.MixtralRMSNorm, "forward", norm_with_other_epsilon, "MixtralRMSNorm"),
        (mixtral.MixtralTopKRouter, "forward", squared_weights, "MixtralSparseMoeBlock"),
    ],
)
def test_changed_arithmetic_keeps_its_own_code(checkpoint, monkeypatch, owner, name, change, block):
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    with MoE(checkpoint) as model:
        assert "native" not in model.stats()["blocks"][block]
        assert_close(model(IDS).logits, load_reference(checkpoint)(IDS).logits)


@pytest.mark.parametrize(
    ("family", "code", "choice"),
    [
        ("deepseek_v32", deepseek_v32, "select_indexer_tokens"),
        ("deepseek_v4", deepseek_v4, "select_compression_indices"),
        ("qwen4_exp_text", qwen4_exp, "select_compression_indices"),
    ],
)
def test_an_indexer_that_scores_otherwise_keeps_its_own_code(
    family, code, choice, tmp_path, monkeypatch
):
    """Its budget is beyond the trial's length, as in real models."""
    usual, (prompt,) = getattr(code, choice), random_prompts(120)
    monkeypatch.setattr(code, choice, lambda scores, *x, **k: usual(-scores, *x, **k))
    budget = {"indexer_budget": 40} if "qwen" in family else {}
    reference, ids = load_reference(save_tiny(tmp_path, family, **budget)), torch.tensor([prompt])
    with MoE(tmp_path) as model:
        assert model._model.flat.runner.program is None
        assert_close(model(ids).logits, reference(ids).logits)


def test_a_sharded_table_of_ngrams_stays_on_disk(tmp_path):
    with MoE(save_tiny(tmp_path, "qwen4_exp_text")) as model:
        tables = model._model.plan.inventory.tables
    assert len(tables["model.layers.1.ple.ple_embedding.ngram_embedding"]) == 2


def test_a_scan_that_restarts_at_each_chunk_is_carried(tmp_path):
    reference = load_reference(save_tiny(tmp_path, "jamba", max_position_embeddings=4096))
    prompts = random_prompts(2050, *range(100, 200, 20))
    with engine_for(tmp_path) as engine:
        assert engine.stats()["blocks"]["JambaMambaMixer"] == {"stock, token by token": 2}
        assert Job(engine, *prompts, max_tokens=3).answers() == [
            greedy(reference, p, 3) for p in prompts
        ]


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_moe",
        "qwen3_next",
        "qwen3_5_moe_text",
        "gpt_oss",
        "glm4_moe",
        "granitemoe",
        "granitemoehybrid",
        "minimax_m2",
        "gemma4-26b",
        "llama4_text",
        "nemotron-latent",
        "kimi_linear",
        "deepseek_v32",
        "glm-shared-indexer",
        "deepseek_v4",
        "qwen4_exp_text",
    ],
)
def test_the_usual_families_run_natively_throughout(family, tmp_path):
    with MoE(save_tiny(tmp_path, family)) as model:
        assert model._model.flat.runner.program
        assert all(list(ways) == ["native"] for ways in model.stats()["blocks"].values())


def test_a_faint_cap_on_logits_keeps_the_model_s_own_forward(checkpoint, monkeypatch):
    forward = mixtral.MixtralForCausalLM.forward

    @functools.wraps(forward)
    def capped(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = (output.logits / 3000).tanh() * 3000
        return output

    monkeypatch.setattr(mixtral.MixtralForCausalLM, "forward", capped)
    with MoE(checkpoint) as model:
        assert model._model.flat.runner.program is None
        assert model.stats()["blocks"]["MixtralAttention"] == {"native": 4}


def test_layers_with_something_between_them_stay_apart(checkpoint, monkeypatch):
    def halving(layer, *args, **kwargs):
        return torch.nn.Module.__call__(layer, *args, **kwargs).mul_(0.5)

    monkeypatch.setattr(mixtral.MixtralDecoderLayer, "__call__", halving)
    with MoE(checkpoint) as model:
        assert_close(model(IDS).logits, load_reference(checkpoint)(IDS).logits)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v2", {"q_lora_rank": None}),
        ("deepseek_v3", {}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("glm4_moe_lite", {}),
    ],
)
def test_latent_layers_run_natively(family, options, tmp_path):
    reference = load_reference(save_tiny(tmp_path, family, **options))
    with engine_for(tmp_path) as engine:
        blocks = engine.stats()["blocks"]
        assert [ways for name, ways in blocks.items() if "Attention" in name] == [{"native": 4}]
        assert Job(engine, *PROMPTS).answers() == [greedy(reference, prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("family", ["deepseek_v3", "axk1"])  # only the first is described
def test_latent_attention_never_expands_the_past_in_full(tmp_path, family):
    reference = load_reference(
        save_tiny(tmp_path, family, num_attention_heads=6, num_key_value_heads=6)
    )
    (prompt,) = random_prompts(400)
    expected = greedy(reference, prompt)
    with engine_for(tmp_path) as engine:
        for module in engine.model.generator.module.modules():
            if hasattr(module, "expand_kv"):
                module.expand_kv.reference = None
        assert Job(engine, prompt[:300], max_tokens=1).wait()
        assert Job(engine, prompt, PROMPTS[1]).answers()[0] == expected


def test_a_layer_with_no_description_leaves_its_neighbours_native(checkpoint, monkeypatch):
    def forward(layer, *args, **kwargs):
        return real(layer, *args, **kwargs) * (1.5 if layer.self_attn.layer_idx == 1 else 1)

    real = mixtral.MixtralDecoderLayer.forward
    monkeypatch.setattr(mixtral.MixtralDecoderLayer, "forward", forward)
    with engine_for(checkpoint, slots=3) as engine:
        assert engine.stats()["blocks"]["MixtralAttention"] == {"native": 3, "paged attention": 1}
        assert engine.batching == "continuous batching"
        assert Job(engine, *PROMPTS).answers() == [
            greedy(load_reference(checkpoint), p) for p in PROMPTS
        ]
