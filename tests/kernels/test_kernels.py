"""The C core equals the torch reference, on every instruction set that this CPU has."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import assert_close
from made_up import paged as paged_experts
from made_up import run_ops
from matrices import as_bytes, place, random_matrix
from moe_infinity.kernels import native, paged
from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.encode import encode
from moe_infinity.kernels.encodings import FLOAT_TYPES, INTEGER_ENCODINGS, TRAITS, Encoding
from moe_infinity.kernels.experts import ExpertParts
from moe_infinity.kernels.heads import LatentHeads
from moe_infinity.kernels.matrix import BufferMatrix, MatrixFormat, WeightBuffer
from moe_infinity.kernels.reference import Kernels
from moe_infinity.kernels.router import route
from moe_infinity.loading.model import computing
from moe_infinity.model import ops
from moe_infinity.model.ops import Activation, Function
from moe_infinity.runtime.attention import Scoring, allowed_by
from moe_infinity.runtime.projections import Resident
from moe_infinity.runtime.reference import TorchProgram
from moe_infinity.state.paging import Paging, Sliding

ENCODINGS = [encoding for encoding in Encoding if encoding is not Encoding.E8M0]


@pytest.fixture(scope="module", params=native.instruction_sets())
def kernels(request):
    native.core().moe_use_isa(native.instruction_sets().index(request.param))
    yield native.NativeKernels()
    native.core().moe_use_isa(0)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda encoding: encoding.name)
@settings(max_examples=12)
@given(
    rows=st.sampled_from([1, 3, 4, 37, 130, 264]),
    cols=st.sampled_from([1, 7, 64, 100, 192, 1088, 1101]),
    tokens=st.sampled_from([1, 2, 3, 4, 5, 7, 13, 17, 67, 201]),
    transposed=st.booleans(),
    biased=st.booleans(),
)
def test_linear(kernels, encoding, rows, cols, tokens, transposed, biased):
    torch.manual_seed(rows * cols + tokens)
    weights = place(*(random_matrix(encoding, rows, cols, transposed) for _ in range(2)))
    x, bias = torch.randn(tokens, weights.inputs), torch.randn(weights.outputs) if biased else None
    assert_close(kernels.linear(x, weights, bias), Kernels().linear(x, weights, bias), 2e-5)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda encoding: encoding.name)
@pytest.mark.parametrize(("tokens", "cols"), [(1, 4672), (3, 64), (5, 192), (17, 1088), (200, 320)])
def test_narrowed_products_stay_near_beside_outlier_channels(kernels, encoding, tokens, cols):
    torch.manual_seed(0)
    weights = place(random_matrix(encoding, 70, cols))
    x, bias = torch.randn(tokens, weights.inputs), torch.randn(weights.outputs)
    x[:, 7::200] *= 100
    with native.narrowing(True):
        ours = kernels.linear(x, weights, bias)
    expected = Kernels().linear(x, weights, bias)
    bound = 0.025 * expected.norm()
    if TRAITS[encoding].cols == 256:  # llama.cpp rounds these activations in blocks of as many
        blocks = x.view(-1, 256)
        scales = blocks.abs().amax(dim=1, keepdim=True) / 127
        rounded = ((blocks / scales).round() * scales).view_as(x)
        bound = 1.001 * (Kernels().linear(rounded, weights, bias) - expected).norm()
    assert (ours - expected).norm() < bound
    whole = torch.randint(-127, 128, x.shape).float()  # which no narrow type rounds
    whole[:, ::16] = 127
    with native.narrowing(True):
        assert_close(kernels.linear(whole, weights), Kernels().linear(whole, weights), 2e-5)


@pytest.mark.parametrize("tokens", [1, 3, 8, 100])
@pytest.mark.parametrize("name", ["INT8", "Q8_0"])
def test_a_sensitive_matrix_gets_activations_finer_than_int8(kernels, name, tokens):
    weights = place(*(random_matrix(Encoding[name], rows, 512) for rows in (70, 9)))
    x, bias = torch.randn(tokens, weights.inputs), torch.randn(weights.outputs)
    x[:, 7::200] *= 100
    expected = Kernels().linear(x, weights, bias)
    with native.narrowing(True):
        ours = kernels.linear(x, weights.as_sensitive(), bias)
    assert (ours - expected).norm() < 2e-4 * expected.norm()


@pytest.mark.parametrize("encoding", sorted(INTEGER_ENCODINGS), ids=lambda encoding: encoding.name)
def test_neither_interleaving_nor_the_batch_changes_a_bit_of_an_integer_product(kernels, encoding):
    torch.manual_seed(0)
    matrices = [random_matrix(encoding, rows, 800) for rows in (48, 9)]
    stored, laid_out = place(*matrices), native.interleave(place(*matrices))
    assert [placed.interleaved for placed in laid_out.placed] == [True, False]
    assert not torch.equal(laid_out.buffer, stored.buffer)
    x, bias = torch.randn(7, stored.inputs), torch.randn(stored.outputs)
    assert torch.equal(Kernels().linear(x, laid_out), Kernels().linear(x, stored))
    assert torch.equal(kernels.linear(x, laid_out), kernels.linear(x, stored))
    with native.narrowing(True):
        for layouts in ((stored, laid_out), (stored.as_sensitive(), laid_out.as_sensitive())):
            expected = kernels.linear(x, layouts[0], bias)
            for weights, tokens in itertools.product(layouts, (1, 2, 3, 4, 7)):
                assert torch.equal(kernels.linear(x[:tokens], weights, bias), expected[:tokens])


@pytest.mark.parametrize("encoding", sorted(INTEGER_ENCODINGS), ids=lambda encoding: encoding.name)
def test_integer_sums_hold_the_largest_products(kernels, encoding):
    """Each token has the signs of one row of weights. And what is no number stays so."""
    torch.manual_seed(0)
    weights = place(random_matrix(encoding, 8, 256))
    rows = Kernels().linear(torch.eye(256), weights).T
    x = 127 * torch.cat([rows.sign(), torch.ones(1, 256), -torch.ones(1, 256)])
    with native.narrowing(True):
        assert_close(kernels.linear(x, weights), Kernels().linear(x, weights), 2e-5)
        x[0, 77] = torch.nan
        assert kernels.linear(x, weights).isnan().sum(dim=1).tolist() == [8] + [0] * 9


@pytest.mark.parametrize("name", ["F32", "BF16", "F16", "Q8_0", "Q4_K", "Q6_K", "IQ2_S"])
def test_a_table_s_rows_are_decoded_as_the_reference_does(kernels, name):
    matrix, (data,) = random_matrix(Encoding[name], 3, 1101)
    assert_close(native.RowDecoder(matrix)(data.view(3, -1)), decode(matrix, [data]), 1e-6)


ACTIVATIONS = [
    Activation(),
    Activation(Function.GELU_TANH),
    Activation(Function.GELU, limit_after=2, up_limit=3),
    Activation(Function.RELU, gated=False),
    Activation(Function.RELU_SQUARED, gated=False),
    Activation(interleaved=True, sharpness=1.7, limit_before=4, up_limit=4, up_offset=1),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.function.name)
@pytest.mark.parametrize(
    ("encoding", "hidden", "width", "pieces", "narrow"),
    [
        (Encoding.F16, 45, 19, 1, False),
        (Encoding.PACKED, 128, 64, 2, False),
        (Encoding.INT4, 128, 64, 2, True),
    ],
)
def test_experts_in_any_order(kernels, activation, encoding, hidden, width, pieces, narrow):
    def expert(width):
        ups = [((width << activation.gated) // pieces, hidden)] * pieces
        return place(*(random_matrix(encoding, *shape) for shape in (*ups, (hidden, width))))

    torch.manual_seed(0)
    experts, (up, down) = [expert(width) for _ in range(5)], expert(2 * width).halves
    biases = torch.randn(5, width << activation.gated), torch.randn(5, hidden)
    shared = ops.Mlp(ops.Linear(("up",), up.outputs), activation, ops.Linear(("down",), hidden))
    routing = ops.Route(0, ops.Router("router", 5, 3, shared=True))
    x, weights = torch.randn(19, hidden) / 4, {"router": torch.randn(6, hidden)}
    weights["parts"] = ExpertParts(activation, *biases)

    def run(implementation, slots, delays=None, **options):
        own = weights | {"up": Resident(implementation, up), "down": Resident(implementation, down)}
        sequence = routing, ops.Experts(0, "parts", 5, width, shared)
        with paged_experts(experts, slots=slots, delays=delays) as found, native.narrowing(narrow):
            return run_ops(sequence, x, implementation, own, found, **options)

    expected = run(Kernels(), 5, executor=TorchProgram)
    assert_close(run(kernels, 1), expected, 0.03 if narrow else 1e-5)
    assert torch.equal(run(kernels, 5, [0.004, 0, 0.004, 0.002, 0]), run(kernels, 1))


def test_an_expert_with_more_tokens_than_a_wave_holds(kernels):
    torch.manual_seed(0)
    shapes = (2048, 64), (2048, 64), (64, 2048)
    experts = [place(*(random_matrix(Encoding.BF16, *x) for x in shapes)) for _ in range(2)]
    x, routes = torch.randn(700, 64) / 8, torch.tensor([[0, 0], [1, -1], [7, 0]] * 234)[:700]
    sequence, weights = [ops.Route(0), ops.Experts(0, "parts", 2, 2048)], {"parts": ExpertParts()}
    given = {"routes": routes, "routing_weights": torch.rand(700, 2)}
    with paged_experts(experts, slots=2) as found:
        expected = run_ops(sequence, x, Kernels(), weights, found, TorchProgram, **given)
        assert_close(run_ops(sequence, x, kernels, weights, found, **given), expected, 1e-5)


@pytest.mark.parametrize("narrow", [False, True])
def test_neither_packing_nor_threads_change_a_bit(kernels, narrow):
    torch.manual_seed(0)
    values = (torch.randn(70, 1152) * torch.randn(70, 1152) ** 3).bfloat16()  # many exceptions
    plain = MatrixFormat(Encoding.BF16, 70, 1152), [as_bytes(values)]
    packed = encode(*plain, Encoding.PACKED)
    assert len(packed[1][0]) > packed[0].part_sizes()[0] + 400
    for x in (torch.randn(tokens, 1152) for tokens in (1, 2, 3, 11, 19)):
        with native.narrowing(narrow):
            with computing(1, None):
                expected = kernels.linear(x, place(plain))
            with computing(5, None), native.own_threads(True):
                assert torch.equal(kernels.linear(x, place(packed)), expected)


@pytest.mark.parametrize("encoding", [Encoding.BF16, Encoding.PACKED, Encoding.INT4, Encoding.FP8])
@pytest.mark.parametrize("begin", [0, 40], ids=["expanded", "absorbed"])
def test_latent_attention_cuts_a_matrix_for_each_head(kernels, encoding, begin):
    torch.manual_seed(0)
    weights, end = place(random_matrix(encoding, 5 * 48, 128)), begin + 19
    latents, rotary = (torch.randn(1, 1, 64, width) / 9 for width in (128, 6))
    both = Kernels().linear(latents[0, 0, :end], weights).view(1, end, 5, 48).transpose(1, 2)
    keys = torch.cat([both[..., :24], rotary[:, :, :end].expand(-1, 5, -1, -1)], dim=3)
    query, how = torch.randn(1, 5, 19, 30), Scoring(0.1 / float(keys.std()), torch.randn(5))
    expected = how.attend(query, keys, both[..., 24:], allowed_by(Paging(), begin, end, "cpu"))
    pools = (paged.Pages(x.view(4, 1, 16, -1)) for x in (latents, rotary))
    seen = torch.zeros(19, dtype=torch.int64), torch.arange(begin, end) + 1
    metadata = paged.AttentionMetadata(torch.arange(4)[None], torch.tensor([0, 19]), *seen)
    heads = LatentHeads(weights, 5, 24)
    ours = paged.attend_latent(query, heads, *pools, metadata, how.scale, how.sinks)
    assert_close(ours, expected.transpose(1, 2), 1e-5)


def test_packing_keeps_every_bit_pattern(kernels):
    torch.manual_seed(0)
    bits = torch.randn(2**20).bfloat16().view(torch.int16)
    bits[torch.randperm(2**20)[: 2**16]] = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    matrix, parts = encode(
        MatrixFormat(Encoding.BF16, 1024, 1024), [as_bytes(bits)], Encoding.PACKED
    )
    assert matrix.encoding is Encoding.PACKED
    assert torch.equal(decode(matrix, parts).flatten().view(torch.int32), bits.int() << 16)
    x, plain = (
        torch.randn(2, 1024),
        place((MatrixFormat(Encoding.BF16, 1024, 1024), [as_bytes(bits)])),
    )
    ours, expected = kernels.linear(x, place((matrix, parts))), kernels.linear(x, plain)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


def test_packing_takes_twelve_bits_or_leaves_the_matrix_alone():
    torch.manual_seed(0)
    matrix = MatrixFormat(Encoding.BF16, 256, 512)
    _, (usual,) = encode(matrix, [as_bytes(torch.randn(256, 512).bfloat16())], Encoding.PACKED)
    assert len(usual) * 8 / (256 * 512) < 12.1
    noise = [torch.randint(256, (2 * 256 * 512,), dtype=torch.uint8)]
    assert encode(matrix, noise, Encoding.PACKED)[0] == matrix


@pytest.mark.parametrize(("encoding", "error"), [(Encoding.INT8, 0.007), (Encoding.INT4, 0.09)])
def test_quantising_stays_near(encoding, error):
    torch.manual_seed(0)
    values = torch.randn(64, 256)
    values[3] = 0
    back = decode(*encode(MatrixFormat(Encoding.F32, 64, 256), [as_bytes(values)], encoding))
    assert 0 < (back - values).norm() / values.norm() < error
    assert not back[3].any()


def test_a_damaged_list_of_exceptions_stays_inside_its_matrix(kernels):
    """Under the sanitizers, a stray access here is an error."""
    torch.manual_seed(0)
    matrix, (data,) = random_matrix(Encoding.PACKED, 9, 128)
    tail = torch.randint(256, (400,), dtype=torch.uint8)
    for mask in (0xFF, 0x03):
        weights = place((matrix, [torch.cat([data[: 9 * 128 * 3 // 2], tail & mask])]))
        for tokens in (1, 5):
            assert kernels.linear(torch.randn(tokens, 128), weights).shape == (tokens, 9)


@pytest.mark.parametrize("dtype", FLOAT_TYPES.values())
@pytest.mark.parametrize(
    ("width", "shared", "window", "sunk", "softcap"),
    [
        (64, 0, 0, False, None),
        (128, 0, 300, True, 3.0),
        (22, 0, 9, True, 3.0),
        (5, 0, 300, True, None),
        (136, 8, 0, False, None),
    ],
)
@pytest.mark.parametrize(("narrow", "tolerance"), [(False, 1e-5), (True, 1e-3)])
def test_paged_attention(kernels, dtype, width, shared, window, sunk, softcap, narrow, tolerance):
    torch.manual_seed(0)
    spans, tables = [(0, 1), (699, 700), (30, 131), (0, 16)], torch.randperm(176).view(4, 44)
    shapes = [(2, width), (2, width), (1, shared)][: 2 + bool(shared)]
    pools = [paged.Pages(torch.full((176, h, 16, d), torch.nan, dtype=dtype)) for h, d in shapes]
    queries = [torch.randn(1, 6, end - begin, width + shared) for begin, end in spans]
    how, expected = Scoring(0.3, torch.randn(6) if sunk else None, softcap), []
    paging = Sliding(size=window) if window else Paging()
    for table, query, (begin, end) in zip(tables, queries, spans, strict=True):
        at, past = (
            torch.arange(end),
            [torch.randn(1, h, end, d).to(dtype).float() for h, d in shapes],
        )
        for pool, x in zip(pools, past, strict=True):
            paged.store(pool, x, table[at // 16] * 16 + at % 16)
        keys, values, *rest = (x[:, :, paging.first_seen(begin) :] for x in past)
        keys = torch.cat([keys, *(x.expand(-1, 2, -1, -1) for x in rest)], dim=3)
        expected.append(how.attend(query, keys, values, allowed_by(paging, begin, end, "cpu")))
    positions = [at for span in spans for at in range(*span)]
    starts, ends = torch.tensor(
        [(paging.first_seen(at), at + 1) for at in positions]
    ).T.contiguous()
    metadata = paged.AttentionMetadata(tables, torch.tensor([0, 1, 2, 103, 119]), starts, ends)
    with native.narrowing(narrow):
        ours = paged.attend(
            torch.cat(queries, 2), *pools[:2], metadata, 0.3, how.sinks, softcap, *pools[2:]
        )
    assert_close(ours, torch.cat(expected, dim=2).transpose(1, 2), tolerance)


@pytest.mark.parametrize("spread", [0, 1], ids=["all alike", "outliers"])
def test_narrow_attention_is_as_fine_as_float16(kernels, spread):
    """Where all are alike, its integer sums are the largest that they can be."""
    torch.manual_seed(0)
    query, keys, values = (1 + spread * torch.randn(1, h, 256, 128) for h in (4, 1, 1))
    keys[..., 5] *= 1 + 20 * spread
    values[:, :, 70] *= 1 + 20 * spread
    how, allowed = Scoring(0.1), allowed_by(Paging(), 0, 256, "cpu")
    expected = how.attend(query, keys, values, allowed).transpose(1, 2)
    halved = how.attend(*(x.half().float() for x in (query, keys, values)), allowed).transpose(1, 2)
    seen = torch.zeros(256, dtype=torch.int64), torch.arange(256) + 1
    metadata = paged.AttentionMetadata(torch.arange(16)[None], torch.tensor([0, 256]), *seen)
    pools = (paged.Pages(x.view(16, 1, 16, 128)) for x in (keys, values))
    with native.narrowing(True):
        ours = paged.attend(query, *pools, metadata, how.scale, None, None)
    assert (ours - expected).norm() < max((halved - expected).norm(), 2**-12 * expected.norm())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kv_is_rounded_as_torch_rounds(kernels, dtype):
    torch.manual_seed(0)
    x = torch.randn(4096) * 10 ** torch.linspace(-10, 6, 4096)
    x[:4] = torch.tensor([torch.inf, 65519.9, 65520, 1 + 2**-8])
    pool = paged.Pages(torch.empty(1, 1, 16, 4096, dtype=dtype))
    paged.store(pool, x.view(1, 1, 1, -1), torch.tensor([0]))
    assert torch.equal(pool.tensor[0, 0, 0], x.to(dtype))


@pytest.mark.parametrize("width", [3, 64, 77])
def test_norm(kernels, width):
    torch.manual_seed(0)
    x, weight = torch.randn(40, width), torch.randn(width)
    ours = run_ops([ops.Norm("weight", 1e-3)], x, kernels, {"weight": weight})
    assert_close(ours, torch.rms_norm(x, [width], weight, 1e-3), 1e-6)


@pytest.mark.parametrize(
    "rule",
    [
        {"bias": "bias"},
        {"normalise": False, "groups": 4, "top_groups": 2, "scale": 16},
        {
            "scoring": Function.SIGMOID,
            "groups": 3,
            "group_best": 2,
            "correction": "correction",
        },
        {"scoring": Function.SQRT_SOFTPLUS, "scale": 1.5},
    ],
)
def test_routing(kernels, rule):
    torch.manual_seed(0)
    router, x = ops.Router("weight", 24, 4, **rule), torch.randn(40, 77)
    weights = {"weight": torch.randn(25, 77) / 9, "bias": torch.linspace(-1, 1, 25)}
    weights |= {"correction": torch.arange(24) / 99, "parts": ExpertParts()}
    shapes = (16, 77), (77, 8)
    experts = [place(*(random_matrix(Encoding.F32, *x) for x in shapes)) for _ in range(24)]
    sequence = ops.Route(0, router), ops.Experts(0, "parts", 24, 8)
    with paged_experts(experts, slots=24) as found:
        with found.recorder.recording() as routes:
            ours = run_ops(sequence, x, kernels, weights, found)
        assert_close(ours, run_ops(sequence, x, Kernels(), weights, found, TorchProgram), 1e-5)
    assert routes.places(40).tolist() == route(router, weights, x)[0].tolist()


def test_wrong_shapes_never_reach_c(kernels):
    matrix, parts = random_matrix(Encoding.BF16, 4, 8)
    with pytest.raises(ValueError, match="inputs"):
        kernels.linear(torch.randn(1, 9), place((matrix, parts)))
    with pytest.raises(ValueError, match="parts of"):
        BufferMatrix(matrix, (0,), (63,))
    with pytest.raises(ValueError, match="past the end"):
        kernels.linear(
            torch.randn(1, 8), WeightBuffer(parts[0], (BufferMatrix(matrix, (2,), (64,)),))
        )
