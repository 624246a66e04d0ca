"""Attention over chosen positions equals torch's, whether it masks them or gathers them."""

import pytest
import torch

from harness import assert_close
from moe_infinity.kernels import native, paged
from moe_infinity.kernels.heads import LatentHeads
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.runtime.attention import Scoring

RANK, ROTARY, SIZE, CONTEXT = 64, 8, 24, 1500


@pytest.fixture(params=native.instruction_sets())
def _each_instruction_set(request):
    native.core().moe_use_isa(native.instruction_sets().index(request.param))
    yield
    native.core().moe_use_isa(0)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize(
    ("heads", "tokens", "share"),
    [(64, 1, 0.4), (4, 1, 0.01), (64, 20, 0.2), (4, 20, 0.2), (4, 140, 0.5)],
    ids=["gathered in parts", "empty parts", "gathered by token", "masked", "expanded"],
)
@pytest.mark.parametrize(("narrow", "tolerance"), [(False, 1e-5), (True, 2e-3)])
def test_latent_attention_sees_only_what_is_chosen(heads, tokens, share, narrow, tolerance):
    torch.manual_seed(0)
    expansion, table = torch.randn(heads * 2 * SIZE, RANK) / 8, torch.randperm(94)
    past, at = (
        [torch.randn(1, 1, CONTEXT, x).half().float() for x in (RANK, ROTARY)],
        torch.arange(CONTEXT),
    )
    pools = [paged.Pages(torch.full((94, 1, 16, x.shape[3]), torch.nan).half()) for x in past]
    for pool, x in zip(pools, past, strict=True):
        paged.store(pool, x, table[at // 16] * 16 + at % 16)
    query, ends = torch.randn(1, heads, tokens, SIZE + ROTARY), at[-tokens:] + 1
    chosen = (torch.rand(tokens, CONTEXT) < share) & (at < ends[:, None]) & (at // 128 != 1)
    keys, values = (past[0] @ expansion.view(heads, -1, RANK).mT).chunk(2, dim=3)
    keys = torch.cat([keys, past[1].expand(-1, heads, -1, -1)], dim=3)
    expected = Scoring(0.2).attend(query, keys, values, chosen).transpose(1, 2)
    seen = paged.AttentionMetadata(table[None], torch.tensor([0, tokens]), 0 * ends, ends)
    matrices = LatentHeads(WeightBuffer.of(expansion), heads, SIZE)
    with native.narrowing(narrow):
        ours = paged.attend_latent(query, matrices, *pools, seen, 0.2, chosen=chosen)
    assert_close(ours, expected, tolerance)
