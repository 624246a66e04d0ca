"""The C core equals the torch reference, on every instruction set that this CPU has."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import assert_close
from matrices import as_bytes, place, random_matrix
from moe_infinity.kernels import native, paged
from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.encode import encode
from moe_infinity.kernels.matrix import (
    FLOAT_TYPES,
    BufferMatrix,
    Encoding,
    MatrixFormat,
    WeightBuffer,
)
from moe_infinity.kernels.reference import Kernels
from moe_infinity.layers.attention import Scoring

ENCODINGS = [encoding for encoding in Encoding if encoding is not Encoding.E8M0]


@pytest.fixture(scope="module", params=native.instruction_sets())
def kernels(request):
    native.core().use_isa(native.instruction_sets().index(request.param))
    yield native.NativeKernels()
    native.core().use_isa(0)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda encoding: encoding.name)
@settings(max_examples=25)
@given(
    rows=st.sampled_from([1, 3, 4, 37, 130, 264]),
    cols=st.sampled_from([1, 7, 64, 100, 192, 1088, 1101]),
    tokens=st.sampled_from([1, 2, 3, 4, 5, 7, 13, 17, 67, 131]),
    transposed=st.booleans(),
    biased=st.booleans(),
)
def test_linear(kernels, encoding, rows, cols, tokens, transposed, biased):
    torch.manual_seed(rows * cols + tokens)
    weights = place(*(random_matrix(encoding, rows, cols, transposed) for _ in range(2)))
    x, bias = torch.randn(tokens, weights.inputs), torch.randn(weights.outputs) if biased else None
    assert_close(kernels.linear(x, weights, bias), Kernels().linear(x, weights, bias), 1e-5)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    ("encoding", "hidden", "width"), [(Encoding.F16, 45, 19), (Encoding.PACKED, 128, 64)]
)
def test_experts_whatever_order_they_arrive_in(kernels, encoding, hidden, width, split):
    torch.manual_seed(0)
    shapes = [(width, hidden)] * 2 if split else [(2 * width, hidden)]
    experts = {
        expert: place(*(random_matrix(encoding, *shape) for shape in (*shapes, (hidden, width))))
        for expert in range(5)
    }
    x, (shares, routes) = torch.randn(9, hidden), torch.rand(9, 5).topk(3)

    def run(implementation, *arrivals):
        outputs = torch.full((9, 3, hidden), torch.nan)
        for batch in arrivals:
            last = shares if batch is arrivals[-1] else None
            mixed = implementation.experts(x, routes, {e: experts[e] for e in batch}, outputs, last)
        return mixed

    assert_close(run(kernels, range(5)), run(Kernels(), range(5)), 1e-5)
    assert torch.equal(run(kernels, [4, 1], [3], [2, 0]), run(kernels, range(5)))


def test_a_token_is_the_same_to_the_bit_batched_or_alone_packed_or_plain(kernels):
    torch.manual_seed(0)
    values = (torch.randn(70, 1152) * torch.randn(70, 1152) ** 3).bfloat16()  # many exceptions
    plain = MatrixFormat(Encoding.BF16, 70, 1152), [as_bytes(values)]
    packed, x = encode(*plain, Encoding.PACKED), torch.randn(19, 1152)
    assert len(packed[1][0]) > packed[0].part_sizes()[0] + 400
    expected = kernels.linear(x, place(plain))
    for size in (1, 2, 3, 11, 19):
        assert torch.equal(
            torch.cat([kernels.linear(r, place(packed)) for r in x.split(size)]), expected
        )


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
@pytest.mark.parametrize(("width", "window", "sunk"), [(64, 0, False), (22, 9, True), (5, 0, True)])
def test_paged_attention(kernels, dtype, width, window, sunk):
    torch.manual_seed(0)
    lengths, tables = [1, 37, 16], torch.randperm(9).view(3, 3)
    pools = [paged.Pages(torch.full((9, 2, 16, width), torch.nan, dtype=dtype)) for _ in "kv"]
    query, sinks = torch.randn(1, 6, 3, width), torch.randn(6) if sunk else None
    expected = []
    for row, length in enumerate(lengths):
        positions, both = torch.arange(length), torch.randn(2, 1, 2, length, width)
        for pool, x in zip(pools, both, strict=True):
            paged.store(pool, x, tables[row, positions // 16] * 16 + positions % 16)
        seen, own = positions[None] >= length - (window or length), query[:, :, row : row + 1]
        expected.append(Scoring(0.3, sinks).attend(own, *both.to(dtype).float(), seen))
    ends = torch.tensor(lengths)
    decoding = paged.Decoding(tables, (ends - (window or ends)).clamp(min=0), ends)
    ours = paged.attend(query, *pools, decoding, 0.3, sinks)
    assert_close(ours, torch.cat(expected, dim=2).transpose(1, 2), 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kv_is_rounded_as_torch_rounds(dtype):
    torch.manual_seed(0)
    x = torch.randn(4096) * 10 ** torch.linspace(-10, 6, 4096)
    x[:4] = torch.tensor([torch.inf, 65519.9, 65520, 1 + 2**-8])
    pool = paged.Pages(torch.empty(1, 1, 1, 4096, dtype=dtype))
    paged.store(pool, x.view(1, 1, 1, -1), torch.tensor([0]))
    assert torch.equal(pool.tensor.flatten(), x.to(dtype))


@pytest.mark.parametrize("width", [3, 64, 77])
def test_norm_and_ranking(kernels, width):
    torch.manual_seed(0)
    x, weight, router = torch.randn(40, width), torch.randn(width), torch.randn(13, width)
    assert_close(native.rms_norm(x, weight, 1e-3), torch.rms_norm(x, [width], weight, 1e-3), 1e-6)
    assert kernels.rank(x, router, 4, 3) == Kernels().rank(x, router, 4, 3)
    (routes, shares), best = native.route(x, router, 4), (x @ router.T).topk(4)
    assert torch.equal(routes, best.indices)
    assert_close(shares, best.values.softmax(-1), 1e-5)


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
