"""Random matrices in every encoding."""

import functools

import numpy as np
import torch

from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.encode import encode
from moe_infinity.kernels.encodings import FLOAT_TYPES, TRAITS, Encoding
from moe_infinity.kernels.matrix import BufferMatrix, MatrixFormat, WeightBuffer, ceil_div


def as_bytes(tensor):
    return tensor.contiguous().flatten().view(torch.uint8)


def _noise(size):
    return torch.randint(256, (size,), dtype=torch.uint8)


def _random_blocks(encoding, rows, cols, transposed):
    cols = ceil_div(cols, TRAITS[encoding].cols) * TRAITS[encoding].cols
    options = {
        Encoding.UINT4: (Encoding.BF16, 1, 32) if rows % 2 else (Encoding.F16, 1, cols),
        Encoding.NVFP4: (Encoding.F32, 1, 1, rows % 2),
        Encoding.AWQ: (Encoding.F16, 16),
    }
    matrix = MatrixFormat(encoding, rows, cols, transposed, *options.get(encoding, ()))
    data, *rest = map(_noise, matrix.part_sizes())
    if encoding is Encoding.NVFP4:
        return matrix, [data, rest[0] % 32 + 32, as_bytes(torch.tensor(0.7))]
    if encoding is Encoding.GGML_NVFP4:
        return matrix, [
            _tame_blocks(encoding, len(data)),
            *[as_bytes(torch.tensor(0.7))] * (rows % 2),
        ]
    if rest:
        scales = torch.rand(len(rest[0]) // 2).to(FLOAT_TYPES[matrix.scale_type])
        return matrix, [data, as_bytes(scales), *rest[1:]]
    return matrix, [_tame_blocks(encoding, len(data))]


@functools.cache
def _block_pool(encoding):
    """Blocks of noise whose scales happen to be of a usual size."""
    traits = TRAITS[encoding]
    blocks = torch.randint(
        256, (6000, traits.size), generator=torch.Generator().manual_seed(0)
    ).byte()
    if encoding is Encoding.GGML_NVFP4:
        blocks[:, :4] = torch.where(blocks[:, :4] < 9, 127, blocks[:, :4] % 48)
    with np.errstate(all="ignore"):
        sizes = decode(MatrixFormat(encoding, 6000, traits.cols), [blocks]).abs().amax(dim=1)
    return blocks[(sizes > 0.2) & (sizes < 4)]


def _tame_blocks(encoding, size):
    pool = _block_pool(encoding)
    return pool[torch.randint(len(pool), (size // pool.shape[1],))].flatten()


def random_matrix(encoding, rows, cols, transposed=False):
    """A matrix and its parts. The shape is rounded up to one that the encoding can hold."""
    if encoding in FLOAT_TYPES:
        values = torch.randn(rows, cols).to(FLOAT_TYPES[encoding])
        return MatrixFormat(encoding, rows, cols, transposed), [as_bytes(values)]
    if encoding is Encoding.FP8 and rows == 130:  # as GGUF may have it, with no scale
        matrix = MatrixFormat(encoding, rows, cols, transposed, Encoding.F32, rows, cols)
        return matrix, [as_bytes(torch.randn(rows, cols).to(torch.float8_e4m3fn))]
    if encoding is Encoding.FP8:
        block = (16, 128) if rows % 2 else (3, 10)
        matrix = MatrixFormat(encoding, rows, cols, transposed, Encoding.BF16, *block)
        scales = torch.rand(matrix.part_sizes()[1] // 2).bfloat16()
        return matrix, [
            as_bytes((torch.randn(rows, cols) * 9).to(torch.float8_e4m3fn)),
            as_bytes(scales),
        ]
    if encoding is Encoding.MXFP4:
        matrix = MatrixFormat(encoding, rows, ceil_div(cols, 32) * 32, transposed)
        data, scales = map(_noise, matrix.part_sizes())
        return matrix, [data, scales % 6 + 122]
    if encoding is Encoding.GPTQ:
        shuffled, (rows, cols) = rows % 2, (ceil_div(n, 8) * 8 for n in (rows, cols))
        matrix = MatrixFormat(encoding, rows, cols, transposed, Encoding.F16, 16, zero_offset=1)
        data, scales, zeros, _ = matrix.part_sizes()
        groups = as_bytes((torch.randperm(rows) // 16).int())
        parts = [_noise(data), as_bytes(torch.rand(scales // 2).half()), _noise(zeros)]
        return matrix, parts + [groups] * shuffled
    if encoding > Encoding.E8M0:
        return _random_blocks(encoding, rows, cols, transposed)
    values = torch.randn(rows, ceil_div(cols, 64) * 64)
    values[torch.rand_like(values) < 0.01] *= 1e-9  # exceptions, when packed
    plain = MatrixFormat(Encoding.BF16, *values.shape, transposed)
    return encode(plain, [as_bytes(values.bfloat16())], encoding)


def place(*matrices):
    """In one buffer with nothing to spare, at odd offsets, as a checkpoint may have them."""
    pieces, placed = [torch.zeros(1, dtype=torch.uint8)], []
    for matrix, parts in matrices:
        offsets = []
        for part in parts:
            offsets.append(sum(map(len, pieces)))
            pieces.append(part)
        placed.append(BufferMatrix(matrix, tuple(offsets), tuple(map(len, parts))))
    return WeightBuffer(torch.cat(pieces), tuple(placed))
