"""Choosing a token."""

from collections import Counter

import pytest
import torch
from transformers import TopPLogitsWarper

from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.sampling import Sampler, nucleus
from moe_infinity.errors import MoEError


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.85}, [0.526, 0.316, 0.158, 0]),
        ({"min_p": 0.5}, [0.625, 0.375, 0, 0]),
        ({"presence_penalty": 0.693}, [0.333, 0.4, 0.2, 0.067]),  # halves token 0
        ({"frequency_penalty": 0.693}, [0.2, 0.48, 0.24, 0.08]),  # twice
    ],
    ids=str,
)
def test_sampling_distribution(options, expected):
    sampler = Sampler(SamplingParams(seed=0, **options), 0, [])
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    draws = Counter(sampler.sample(logits, [1, 0, 0], prompt_length=1) for _ in range(3000))
    assert [draws[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("top_p", [1e-9, 0.1, 0.5, 0.95, 0.999])
@pytest.mark.parametrize("spread", [0.01, 1, 30])
def test_top_p_keeps_the_tokens_that_a_whole_sort_keeps(top_p, spread):
    torch.manual_seed(0)
    scores = torch.randn(1, 5000).mul(spread).index_fill(1, torch.arange(9), -torch.inf)
    scores -= scores.max()
    expected = TopPLogitsWarper(top_p)(None, scores.double()).float()
    assert torch.equal(nucleus(scores, top_p), expected)


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(MoEError, match="not finite"):
        Sampler(SamplingParams(temperature=0), 0, []).sample(torch.tensor([1, torch.nan]), [0], 1)
