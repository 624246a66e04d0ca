"""The Triton-language kernels equal the reference: on a GPU, or else in Triton's interpreter."""

import itertools

import pytest
import torch
from kernel_cases import Context, aligned, multiply, random_experts, scan
from torch_kernels import TorchKernels

from harness import assert_close
from matrices import random_matrix
from moe_infinity.kernels.device.launches import TritonKernels
from moe_infinity.kernels.encodings import TRAITS, Encoding
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.native import narrowing
from moe_infinity.kernels.reference import Kernels
from moe_infinity.model import ops

WHERE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDED = 1e-2


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def on_device(*values):
    return [x.to(WHERE) if torch.is_tensor(x) else x for x in values]


def check_product(experts, counts, tokens, is_narrow):
    x = torch.randn(sum(counts), experts[0].inputs)
    with narrowing(is_narrow):
        ours = multiply(TritonKernels(), x.to(WHERE), experts, counts, tokens)
        rounded_alike = multiply(TorchKernels(), x, experts, counts, tokens)
    assert_close(ours.cpu(), rounded_alike, 1e-3)
    expected = torch.cat([*map(Kernels().linear, x.split(counts), experts)])
    assert_close(ours.cpu(), expected, ROUNDED if is_narrow else 1e-5)


@pytest.mark.parametrize("encoding", TRAITS, ids=lambda encoding: encoding.name)
@pytest.mark.parametrize(
    ("tokens", "counts", "is_narrow"),
    [(1, [1, 1], False), (32, [19, 2], False), (32, [3, 33], True), (128, [130], True)],
    ids=["one token", "float32", "a few", "many"],
)
def test_products(encoding, tokens, counts, is_narrow):
    cases = [(37, 150, False, False), (37, 150, True, False), (72, 128, tokens == 32, True)]
    if encoding >= Encoding.Q8_0:
        cases = [(9, 768, False, tokens != 32), (9, 256, True, True)][: 1 + (tokens == 1)]
    for rows, cols, transposed, is_aligned in cases:
        experts = random_experts(encoding, rows, cols, len(counts), transposed, is_aligned)
        check_product(experts, counts, tokens, is_narrow)


def test_experts_of_different_encodings_in_one_call():
    kinds = Encoding.PACKED, Encoding.BF16, Encoding.PACKED
    check_product([aligned(random_matrix(kind, 9, 64)) for kind in kinds], [2, 3, 1], 32, False)


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize("encoding", [Encoding.BF16, Encoding.PACKED, Encoding.Q8_0], ids=str)
def test_latent_heads_forwards_and_backwards(encoding, tokens):
    weights, kernels = aligned(random_matrix(encoding, 3 * (8 + 12), 64)), TritonKernels()
    whole = Kernels().linear(torch.eye(64), weights).T.view(3, 20, 64)
    moved = WeightBuffer(weights.buffer.to(WHERE), weights.placed)
    tables = kernels.latent_heads(moved, 3, 8)
    for table, matrices in zip(tables, (whole[:, :8], whole[:, 8:].mT), strict=True):
        x = torch.randn(3, tokens, table.inputs)
        ours = kernels.multiply(x.flatten(0, 1).to(WHERE), table, moved.buffer)
        assert_close(ours.cpu(), (x @ matrices).flatten(0, 1), 1e-5)


ATTENTIONS = {
    "plain": {},
    "a window and sinks": {"window": 7, "sinks": True},
    "a cap": {"softcap": 2.0},
    "latent": {"latent": True},
    "chosen": {"chosen": 1},
    "chosen for each head": {"chosen": 2},
}


@pytest.mark.parametrize("kind", ATTENTIONS)
@pytest.mark.parametrize(
    ("dtype", "is_narrow"),
    [(torch.float32, False), (torch.float16, False), (torch.float16, True), (torch.bfloat16, True)],
    ids=str,
)
def test_attention(monkeypatch, dtype, is_narrow, kind):
    monkeypatch.setattr("moe_infinity.kernels.device.interface._BUSY", 6)  # a few splits
    how, spans = ATTENTIONS[kind], [(99, 100), (0, 1), (30, 55), (0, 3)]
    is_latent, results = how.get("latent", False), []
    heads = 1 if is_latent else 2
    queries = torch.randn(30, 3 * heads, 22 + 10 * is_latent)
    sinks = torch.arange(3.0 * heads) if "sinks" in how else None
    chosen = (
        torch.rand(how["chosen"], 30, 100).index_fill(2, torch.tensor(0), 1) > 0.5
        if "chosen" in how
        else None
    )
    for kernels, where in ((TritonKernels(), WHERE), (TorchKernels(), "cpu")):
        torch.manual_seed(1)
        context = Context(spans, heads, 22, 10, dtype, where, how.get("window", 0), is_latent)
        kernels.store(*context.new_entries(), context.kv, context.seen)
        own = [x if x is None else x.to(where) for x in (queries, sinks, chosen)]
        with narrowing(is_narrow):
            y = kernels.attend(
                own[0], context.kv, context.seen, 0.3, own[1], how.get("softcap"), own[2]
            )
        results.append(y.cpu())
    assert_close(*results, ROUNDED if is_narrow else 1e-5)


def test_queries_past_the_range_of_float16():
    context, kernels = Context([(4, 5)], 1, 16, 16, torch.float16, WHERE), TritonKernels()
    kernels.store(*context.new_entries(), context.kv, context.seen)
    query = torch.randn(1, 1, 16).to(WHERE)
    with narrowing(True):
        loud, usual = (kernels.attend(x * query, context.kv, context.seen, 1 / x) for x in (1e6, 1))
    assert_close(loud, usual, ROUNDED)


@pytest.mark.parametrize("pairing", ops.Pairing, ids=lambda pairing: pairing.name)
def test_norm_and_rope(pairing):
    x, (cos, sin) = torch.randn(3, 7, 40)[:, 1:6, 4:26], torch.randn(2, 3, 1, 6)
    for weight, trailing in itertools.product((None, torch.randn(22)), (False, True)):
        rope, norm = ops.Rope("", pairing, trailing=trailing), weight is not None and (weight, 0.1)
        own_norm = (weight.to(WHERE), 0.1) if norm else None
        ours = TritonKernels().rotate(x.to(WHERE), own_norm, rope, *on_device(cos, sin))
        assert_close(ours.cpu(), TorchKernels().rotate(x, norm or None, rope, cos, sin), 1e-5)


@pytest.mark.parametrize("rule", ops.Rule, ids=lambda rule: rule.name)
def test_convolution_and_scan(rule):
    ours = scan(TritonKernels(), WHERE, rule)
    torch.manual_seed(0)
    for found, expected in zip(ours, scan(TorchKernels(), "cpu", rule), strict=True):
        assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("scoring", [ops.Function.SOFTMAX, ops.Function.SIGMOID], ids=str)
def test_choosing_experts(scoring):
    for correction, normalise in itertools.product((None, torch.randn(11)), (False, True)):
        rule = ops.Router("", 11, 3, scoring=scoring, normalise=normalise, scale=2.5)
        logits = torch.randn(5, 12)[:, :11]
        routes, weights = TritonKernels().choose(rule, *on_device(logits, correction))
        expected = TorchKernels().choose(rule, logits, correction)
        assert routes.tolist() == expected[0].tolist()
        assert_close(weights.cpu(), expected[1], 1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_not_numbers_still_choose_experts():
    logits = torch.full((1, 11), torch.nan).to(WHERE)
    (routes,) = TritonKernels().choose(ops.Router("", 11, 3), logits, None)[0].tolist()
    assert len({*routes} & {*range(11)}) == 3


def test_mixing_leaves_out_what_is_not_done():
    results, done = torch.randn(2, 3, 600), torch.tensor([1, 0, 1, 0, 0, 0])
    results.view(6, -1)[done == 0] = torch.nan
    for weights, rest in ((torch.randn(2, 4), torch.randn(2, 600)), (None, None)):
        ours = TritonKernels().mix(*on_device(results, weights, done, rest))
        assert_close(ours.cpu(), TorchKernels().mix(results, weights, done, rest), 1e-5)


def test_moving_through_pinned_memory():
    x, kernels = torch.randint(-(1 << 62), 1 << 62, (3, 100)).to(WHERE), TritonKernels()
    pinned, back = torch.zeros(3, 100, dtype=x.dtype, pin_memory=x.is_cuda), torch.zeros_like(x)
    kernels.move(x, pinned)
    kernels.move(pinned, back)
    assert back.tolist() == pinned.tolist() == x.tolist()
