"""Make a matrix smaller: losslessly by packing, or by quantising when the user asks."""

from dataclasses import replace

import torch
from torch import Tensor

from moe_infinity.kernels import native
from moe_infinity.kernels.decode import reinterpret
from moe_infinity.kernels.encodings import BLOCK, FLOAT_TYPES, SCALE_GROUP, Encoding
from moe_infinity.kernels.matrix import MatrixFormat

_WEIGHTS_AT_ONCE = 1 << 18  # bounds the float32 copies that quantising makes

# The quant that a group's largest weight may be given. Clipping it a little often serves the
# other 31 better, and the lowest quant has no positive twin.
_PEAK_QUANTS = {Encoding.INT8: (-127.0,), Encoding.INT4: (-7.0, -7.5, -8.0, -8.4, -8.8)}


def encoded_size(matrix: MatrixFormat, target: Encoding) -> int | None:
    """Bytes as `target`, less packing's few exceptions; None if `target` cannot hold the matrix."""
    sources = [Encoding.BF16] if target is Encoding.PACKED else FLOAT_TYPES
    if matrix.encoding not in sources or matrix.cols % BLOCK:
        return None
    return sum(replace(matrix, encoding=target).part_sizes())


def encode(
    matrix: MatrixFormat, parts: list[Tensor], target: Encoding
) -> tuple[MatrixFormat, list[Tensor]]:
    """`matrix` as PACKED, INT8 or INT4; or as it is, where that cannot hold or shrink it."""
    if encoded_size(matrix, target) is None:
        return matrix, parts
    if target is not Encoding.PACKED:
        groups = reinterpret(parts[0], FLOAT_TYPES[matrix.encoding]).view(-1, BLOCK)
        chunks = [_quantize(chunk, target) for chunk in groups.split(_WEIGHTS_AT_ONCE // BLOCK)]
        return replace(matrix, encoding=target), [torch.cat(c) for c in zip(*chunks, strict=True)]
    packed = native.pack(parts[0], matrix.rows, matrix.cols) if native.available() else None
    return (matrix, parts) if packed is None else (replace(matrix, encoding=target), [packed])


def _quantize(weights: Tensor, target: Encoding) -> tuple[Tensor, Tensor]:
    """The data and scales whose squared error is least among a few candidates per group."""
    groups = weights.float().view(-1, SCALE_GROUP)
    top = 127 if target is Encoding.INT8 else 7
    peak = groups.gather(1, groups.abs().argmax(1, keepdim=True))

    def quants(scale: Tensor) -> Tensor:
        return (groups / scale).nan_to_num_(0).round_().clamp_(-top - 1, top)

    def refined(scale: Tensor) -> Tensor:
        q = quants(scale)
        best = (q * groups).sum(1, keepdim=True) / (q * q).sum(1, keepdim=True).clamp_(min=1)
        return best.bfloat16().float()

    candidates = torch.cat([refined(peak / quant) for quant in _PEAK_QUANTS[target]], dim=1)
    errors = [(quants(s) * s - groups).square_().sum(1) for s in candidates.split(1, dim=1)]
    scales = candidates.gather(1, torch.stack(errors, dim=1).argmin(1, keepdim=True))
    data = quants(scales).to(torch.int8).view(torch.uint8)
    if target is Encoding.INT4:
        data = data[0::2] & 15 | data[1::2] << 4
    return data.flatten(), scales.bfloat16().flatten().view(torch.uint8)
