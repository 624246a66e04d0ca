"""The last layer's experts run only for the tokens whose logits are wanted."""

import pytest
import torch

from harness import Job, assert_close, engine_for, greedy, random_prompts
from moe_infinity import MoE
from moe_infinity.layers.experts import Experts
from tiny import load_stock, save_tiny

LONG, SHORT = random_prompts(80, 9)
IDS = torch.tensor([LONG])


@pytest.fixture
def rows(monkeypatch):
    """How many each layer's experts have computed."""
    seen, compute = [], Experts._compute

    def counting(self, x, *rest):
        seen.append(len(x))
        return compute(self, x, *rest)

    monkeypatch.setattr(Experts, "_compute", counting)
    return seen


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "gpt_oss", "deepseek_v2", "jamba"])
def test_only_wanted_rows_are_computed(family, tmp_path, rows):
    stock = load_stock(save_tiny(tmp_path, family))
    with MoE(tmp_path) as model:
        assert_close(model(IDS, logits_to_keep=3).logits, stock(IDS).logits[:, -3:])
        assert rows[-1] == 3
        assert set(rows[:-1]) == {len(LONG)}
        assert greedy(model, LONG) == greedy(stock, LONG)


def test_experts_before_a_mixer_compute_every_row(tmp_path, rows):
    stock = load_stock(save_tiny(tmp_path, "qwen3_moe", mlp_only_layers=[3]))
    with MoE(tmp_path) as model:
        assert_close(model(IDS, logits_to_keep=1).logits, stock(IDS).logits[:, -1:])
    assert rows == [len(LONG)] * 3


def test_a_hook_sees_every_token_s_hidden_state(tmp_path):
    stock, seen = load_stock(save_tiny(tmp_path, "jamba")), []
    with MoE(tmp_path) as model:
        for each in (model._model.generator.module, stock):
            each.model.final_layernorm.register_forward_hook(lambda *call: seen.append(call[-1]))
        model(IDS, logits_to_keep=1)
        stock(IDS)
    assert_close(*seen)


def test_prompts_that_share_a_step_keep_their_own_rows(checkpoint, stock, rows):
    with engine_for(checkpoint, slots=3) as engine:
        assert Job(engine, LONG, SHORT).answers() == [greedy(stock, p) for p in (LONG, SHORT)]
    assert rows[:4] == [len(LONG) + len(SHORT)] * 3 + [2]
