"""A block runs natively only if that gives its own numbers."""

import pytest
import torch
from transformers.models.mixtral import modeling_mixtral as mixtral

from harness import PROMPTS, Job, assert_close, engine_for, greedy, random_prompts, wait_for
from moe_infinity import MoE
from moe_infinity.kernels import paged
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


def test_streams_keep_the_native_attention_beside_a_prefill(checkpoint, monkeypatch):
    beside, attend = [], paged.attend

    def spy(query, *rest):
        beside.append(query.shape[2])
        return attend(query, *rest)

    with engine_for(checkpoint) as engine:
        stream = Job(engine, PROMPTS[0], max_tokens=9000)
        wait_for(lambda: stream.reports)
        monkeypatch.setattr(paged, "attend", spy)
        Job(engine, random_prompts(50)[0], max_tokens=1).wait()
    assert 51 in beside
