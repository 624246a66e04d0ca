"""Every encoding, decoded in plain torch: the definition that the C core is tested against."""

import importlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moe_infinity.kernels.encodings import BLOCK, FLOAT_TYPES, GROUP, SCALE_GROUP, TRAITS, Encoding
from moe_infinity.kernels.matrix import MatrixFormat, ceil_div

# Where weight i of a packed block sits among its 64 low bytes: see csrc/kernels/pack.c.
PACKED_POSITIONS = [i // 4 % 4 * 16 + i // 32 * 8 + i % 4 * 2 + i // 16 % 2 for i in range(BLOCK)]
FP4_VALUES = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def decode(matrix: MatrixFormat, parts: Sequence[Tensor]) -> Tensor:
    """float32 [outputs, inputs] from a matrix's uint8 parts."""
    stored = _DECODERS[matrix.encoding](matrix, *parts).float()
    stored = stored.reshape(matrix.rows, matrix.cols)
    return stored.T if matrix.transposed else stored


def reinterpret(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes as `dtype`. A checkpoint's tensors need not be aligned."""
    return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype)


def _floats(data: Tensor, encoding: Encoding) -> Tensor:
    if encoding is Encoding.E8M0:
        return torch.exp2(data.float() - 127)
    return reinterpret(data, FLOAT_TYPES[encoding]).float()


def _nibbles(data: Tensor) -> Tensor:
    """Each byte's low nibble, then its high one."""
    return torch.stack([data & 15, data >> 4], dim=-1).flatten()


def _plain(m: MatrixFormat, data: Tensor) -> Tensor:
    return _floats(data, m.encoding)


def _packed(m: MatrixFormat, data: Tensor) -> Tensor:
    groups = ceil_div(m.rows, GROUP)
    fixed = [m.rows * m.cols * 3 // 2, 16, 4 * (groups + 1)]
    blocks, table, starts, exceptions = data.split([*fixed, len(data) - sum(fixed)])
    low, entries = blocks.view(-1, BLOCK * 3 // 2).split(BLOCK, dim=1)
    high = table[torch.cat([entries & 15, entries >> 4], dim=1).int()]
    pairs = torch.stack([low, high], dim=-1)[:, PACKED_POSITIONS].view(m.rows, m.cols, 2)
    if len(exceptions):
        entry = reinterpret(exceptions, torch.int32).long() & 0xFFFFFFFF
        group = torch.repeat_interleave(reinterpret(starts, torch.int32).diff())
        pairs[group * GROUP + (entry >> 8 & 3), entry >> 10, 1] = (entry & 255).byte()
    return pairs.view(torch.bfloat16)


def _int8(m: MatrixFormat, data: Tensor, scales: Tensor) -> Tensor:
    return data.view(torch.int8).view(-1, SCALE_GROUP) * _floats(scales, Encoding.BF16)[:, None]


def _int4(m: MatrixFormat, data: Tensor, scales: Tensor) -> Tensor:
    both = data.view(torch.int8).view(-1, SCALE_GROUP)
    return _int8(m, torch.cat([both << 4 >> 4, both >> 4], dim=1), scales)


def _fp8(m: MatrixFormat, data: Tensor, scales: Tensor | None = None) -> Tensor:
    if scales is None:
        return data.view(torch.float8_e4m3fn)
    grid = _floats(scales, m.scale_type).view(ceil_div(m.rows, m.scale_rows), -1)
    grid = grid.repeat_interleave(m.scale_rows, 0).repeat_interleave(m.scale_cols, 1)
    return data.view(torch.float8_e4m3fn).view(m.rows, m.cols).float() * grid[: m.rows, : m.cols]


def _mxfp4(m: MatrixFormat, data: Tensor, scales: Tensor) -> Tensor:
    values = torch.tensor(FP4_VALUES, device=data.device)[_nibbles(data).int()]
    return values.view(-1, SCALE_GROUP) * _floats(scales, Encoding.E8M0)[:, None]


def _gptq(
    m: MatrixFormat, data: Tensor, scales: Tensor, zeros: Tensor, row_groups: Tensor | None = None
) -> Tensor:
    quants = _nibbles(data).view(-1, m.cols, 8).transpose(1, 2).reshape(m.rows, m.cols)
    zero = (_nibbles(zeros).view(-1, m.cols) + m.zero_offset) & 15
    if row_groups is None:
        group = torch.arange(m.rows, device=data.device) // m.scale_rows
    else:
        group = reinterpret(row_groups, torch.int32)
    return (quants.float() - zero[group]) * _floats(scales, m.scale_type).view(-1, m.cols)[group]


def _uint4(m: MatrixFormat, data: Tensor, scales: Tensor) -> Tensor:
    quants = _nibbles(data).view(-1, m.scale_cols).float()
    return (quants - 8) * _floats(scales, m.scale_type)[:, None]


def _nvfp4(m: MatrixFormat, data: Tensor, scales: Tensor, whole: Tensor) -> Tensor:
    values = torch.tensor(FP4_VALUES, device=data.device)[_nibbles(data).int()].view(-1, 16)
    each, whole = scales.view(torch.float8_e4m3fn).float()[:, None], _floats(whole, Encoding.F32)
    return values * (each / whole if m.zero_offset else each * whole)


def _awq(m: MatrixFormat, data: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    quants, zero = (_nibbles(x).view(-1, 2, 4).mT.reshape(-1, m.cols) for x in (data, zeros))
    group = torch.arange(m.rows, device=data.device) // m.scale_rows
    return (quants.float() - zero[group]) * _floats(scales, m.scale_type).view(-1, m.cols)[group]


def _few_bits(m: MatrixFormat, data: Tensor) -> Tensor:
    """The gguf package has no dequantiser for Q1_0 or Q2_0."""
    scales, quants = data.view(-1, 18).split([2, 16], dim=1)
    bits = 1 if m.encoding is Encoding.Q1_0 else 2
    quants = quants[..., None] >> torch.arange(0, 8, bits, device=data.device) & (1 << bits) - 1
    values: Tensor = (quants.float() * (3 - bits) - 1).flatten(1)
    return values * _floats(scales.flatten(), Encoding.F16)[:, None]


def _ggml(m: MatrixFormat, data: Tensor, scale: Tensor | None = None) -> Tensor:
    gguf = importlib.import_module("gguf")
    kind = gguf.GGMLQuantizationType(TRAITS[m.encoding].ggml_type)
    values = gguf.dequantize(data.cpu().numpy().reshape(m.rows, -1), kind)
    return torch.from_numpy(values).to(data.device) * (
        1 if scale is None else _floats(scale, Encoding.F32)
    )


_DECODERS: dict[Encoding, Callable[..., Tensor]] = {
    **{encoding: _ggml for encoding, traits in TRAITS.items() if traits.ggml_type},
    **dict.fromkeys(FLOAT_TYPES, _plain),
    **dict.fromkeys((Encoding.Q1_0, Encoding.Q2_0), _few_bits),
    Encoding.UINT4: _uint4,
    Encoding.NVFP4: _nvfp4,
    Encoding.AWQ: _awq,
    Encoding.PACKED: _packed,
    Encoding.INT8: _int8,
    Encoding.INT4: _int4,
    Encoding.FP8: _fp8,
    Encoding.MXFP4: _mxfp4,
    Encoding.GPTQ: _gptq,
}
