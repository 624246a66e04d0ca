"""See a checkpoint's tensors as the weights that they stand for, quantised or not.

A quantised weight is several tensors: data, scales and so on. Here it gets the one name and shape
that it has in the model.
"""

import re
from collections.abc import Mapping

import torch

from moe_infinity.checkpoint.matrices import CheckpointWeight, DiskMatrix
from moe_infinity.checkpoint.quantization import Scheme
from moe_infinity.checkpoint.tensors import StoredTensor
from moe_infinity.errors import CheckpointError
from moe_infinity.kernels.encodings import FLOAT_ENCODINGS, Encoding
from moe_infinity.kernels.matrix import MatrixFormat, ceil_div

_SCALE_TYPES = FLOAT_ENCODINGS | {torch.uint8: Encoding.E8M0, torch.float8_e8m0fnu: Encoding.E8M0}
_BYTES = torch.uint8, torch.int8
# For engines that quantise activations or KV memory too.
_NOT_WEIGHTS = ".input_scale", ".input_global_scale", ".k_scale", ".v_scale", ".weight_shape"
_SHARED_SCALE = ".ngram_embedding.weight_scale"  # which no one shard takes
# If one of these is left over, its weight was not read as it was meant.
_PARTS = ".weight_zero_point", ".weight_g_idx", ".pre_quant_scale", ".weight_scale_2"

Tensors = dict[str, StoredTensor]  # those that no weight has taken yet


def find_weights(
    tensors: Mapping[str, StoredTensor], scheme: Scheme
) -> dict[str, CheckpointWeight]:
    rest, weights = dict(tensors), {}
    for name in tensors:
        try:
            if name in rest and (found := _quantised_weight(name, rest, scheme)):
                weights[found[0]] = found[1]
        except KeyError as error:
            raise CheckpointError(f"the quantised weight {name} lacks its tensor {error}") from None
        except (ValueError, IndexError, ZeroDivisionError) as error:
            raise CheckpointError(f"cannot read the quantised weight {name}: {error}") from None
    for name in rest:
        if name.endswith(_PARTS):
            raise CheckpointError(f"the quantisation is not supported: it needs {name}")
    kept = (
        name
        for name in rest
        if not (scheme.method and name.endswith((*_NOT_WEIGHTS, _SHARED_SCALE)))
    )
    return {name: CheckpointWeight.of(rest[name]) for name in kept} | weights


def _quantised_weight(
    name: str, rest: Tensors, scheme: Scheme
) -> tuple[str, CheckpointWeight] | None:
    dtype, stem = rest[name].dtype, name.rpartition(".")[0]
    if dtype is torch.float8_e4m3fn and not name.endswith("weight_scale"):
        return name, _fp8(rest.pop(name), _take_scales(name, rest), scheme)
    if name.endswith("_blocks") and dtype is torch.uint8:
        return name.removesuffix("_blocks"), _mxfp4_blocks(name.removesuffix("_blocks"), rest)
    if name.endswith(".qweight") and scheme.method:
        return f"{stem}.weight", (_awq if scheme.method == "awq" else _gptq)(stem, rest, scheme)
    if name.endswith(".weight_packed") and dtype is torch.int32:
        return f"{stem}.weight", _uint4(rest.pop(name), rest.pop(f"{stem}.weight_scale"))
    if name.endswith((".weight", ".weight_packed")) and dtype in _BYTES and scheme.method:
        return f"{stem}.weight", _fp4(
            rest.pop(name), _take_scales(f"{stem}.weight", rest), stem, rest
        )
    return None


def _take_scales(weight: str, rest: Tensors) -> StoredTensor:
    """Despite its name, `_scale_inv` multiplies too."""
    if (
        shard := re.fullmatch(r"(.*)\.shard_\d+\.weight", weight)
    ) and f"{shard[1]}.weight_scale" in rest:
        return rest[f"{shard[1]}.weight_scale"]  # of all the shards of Qwen's n-gram table
    names = f"{weight}_scale", weight.removesuffix("weight") + "scale"
    return rest.pop(next((name for name in names if name in rest), f"{weight}_scale_inv"))


def _scale_type(scales: StoredTensor) -> Encoding:
    if scales.dtype not in _SCALE_TYPES:
        raise ValueError(f"its scales are {scales.dtype}")
    return _SCALE_TYPES[scales.dtype]


def _weight(shape: tuple[int, ...], matrix: MatrixFormat, *parts: StoredTensor) -> CheckpointWeight:
    if any(part.strides for part in parts) or len(shape) not in (2, 3):
        raise ValueError("it is not a contiguous matrix")
    weight = CheckpointWeight(shape, None, DiskMatrix(matrix, tuple(part.span for part in parts)))
    matrix.check(tuple(span.size for span in weight.matrix().parts))
    return weight


def _fp8(data: StoredTensor, scales: StoredTensor, scheme: Scheme) -> CheckpointWeight:
    """A grid that merely divides the shape may be another one with padding, so none is guessed."""
    rows, cols = data.shape[-2:]
    grid = (*scales.shape[len(data.shape) - 2 :], 1, 1)[:2]
    for block in filter(None, (scheme.fp8_block, (rows, cols), (1, cols))):
        if grid == (ceil_div(rows, block[0]), ceil_div(cols, block[1])):
            matrix = MatrixFormat(Encoding.FP8, rows, cols, False, _scale_type(scales), *block)
            return _weight(data.shape, matrix, data, scales)
    raise ValueError(
        f"scales of shape {scales.shape} do not tile {data.shape} with the config's block size, "
        f"{scheme.fp8_block}"
    )


def _mxfp4_blocks(name: str, rest: Tensors) -> CheckpointWeight:
    blocks, scales = rest.pop(name + "_blocks"), rest.pop(name + "_scales")
    *stack, rows, groups, _ = blocks.shape
    matrix = MatrixFormat(Encoding.MXFP4, rows, 32 * groups, transposed=True)
    return _weight((*stack, matrix.cols, rows), matrix, blocks, scales)


def _fp4(data: StoredTensor, scales: StoredTensor, stem: str, rest: Tensors) -> CheckpointWeight:
    *stack, rows, pairs = data.shape
    shape = *stack, rows, 2 * pairs
    if scales.dtype is not torch.float8_e4m3fn:
        if _scale_type(scales) is not Encoding.E8M0:
            raise ValueError(f"it is {data.dtype}, with scales of {scales.dtype}")
        return _weight(shape, MatrixFormat(Encoding.MXFP4, rows, 2 * pairs), data, scales)
    divisor = rest.pop(f"{stem}.weight_global_scale", None)
    matrix = MatrixFormat(Encoding.NVFP4, rows, 2 * pairs, zero_offset=int(divisor is not None))
    return _weight(shape, matrix, data, scales, divisor or rest.pop(f"{stem}.weight_scale_2"))


def _uint4(data: StoredTensor, scales: StoredTensor) -> CheckpointWeight:
    *stack, rows, words = data.shape
    group = 8 * words // scales.shape[-1]
    matrix = MatrixFormat(Encoding.UINT4, rows, 8 * words, False, _scale_type(scales), 1, group)
    return _weight((*stack, rows, matrix.cols), matrix, data, scales)


def _by_input_groups(
    encoding: Encoding, inputs: int, parts: list[StoredTensor], scheme: Scheme
) -> CheckpointWeight:
    outputs = parts[1].shape[-1]
    matrix = MatrixFormat(
        encoding,
        inputs,
        outputs,
        transposed=True,
        scale_type=_scale_type(parts[1]),
        scale_rows=scheme.group_size if scheme.group_size > 0 else inputs,
        zero_offset=int(scheme.zero_offset),
    )
    return _weight((outputs, inputs), matrix, *parts)


def _gptq(stem: str, rest: Tensors, scheme: Scheme) -> CheckpointWeight:
    parts = [rest.pop(f"{stem}.{name}") for name in ("qweight", "scales", "qzeros")]
    row_groups = rest.pop(f"{stem}.g_idx", None)
    if row_groups is not None and scheme.reordered:
        parts.append(row_groups)
    return _by_input_groups(Encoding.GPTQ, 8 * parts[0].shape[0], parts, scheme)


def _awq(stem: str, rest: Tensors, scheme: Scheme) -> CheckpointWeight:
    parts = [rest.pop(f"{stem}.{name}") for name in ("qweight", "scales", "qzeros")]
    return _by_input_groups(Encoding.AWQ, parts[0].shape[0], parts, scheme)
