"""See a checkpoint's tensors as the weights that they stand for, quantised or not.

A quantised weight is several tensors: data, scales and so on. Here it gets the one name and shape
that it has in the model, and is cut into matrices that the kernels can read where they lie.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from moe_infinity.checkpoint.tensors import Span, StoredTensor
from moe_infinity.errors import CheckpointError
from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.matrix import (
    FLOAT_ENCODINGS,
    FLOAT_TYPES,
    Encoding,
    MatrixFormat,
    ceil_div,
)

_SCALE_TYPES = FLOAT_ENCODINGS | {torch.uint8: Encoding.E8M0, torch.float8_e8m0fnu: Encoding.E8M0}


@dataclass(frozen=True, slots=True)
class DiskMatrix:
    matrix: MatrixFormat
    parts: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def flipped(self, flip: bool = True) -> "DiskMatrix":
        """The same bytes, with inputs and outputs swapped."""
        matrix = replace(self.matrix, transposed=self.matrix.transposed != flip)
        return DiskMatrix(matrix, self.parts)

    def row_step(self) -> int | None:
        """Rows may be cut apart at multiples of this, or not at all."""
        if self.matrix.encoding is Encoding.GPTQ:
            return None
        return self.matrix.scale_rows if self.matrix.scale_rows < self.matrix.rows else 1

    def rows(self, begin: int, end: int) -> "DiskMatrix":
        """Stored rows [begin, end), where `begin` is a multiple of `row_step`."""
        m = self.matrix
        sub = replace(m, rows=end - begin)
        skipped = replace(m, rows=begin).part_sizes()
        if m.encoding is Encoding.FP8 and m.scale_rows >= m.rows:
            skipped = skipped[0], 0  # one row of scales serves every piece
        pieces = zip(self.parts, skipped, sub.part_sizes(), strict=True)
        return DiskMatrix(sub, tuple(Span(p.path, p.offset + at, n) for p, at, n in pieces))

    def split(self, most_bytes: int) -> list["DiskMatrix"]:
        """Pieces of about equal size whose outputs lie side by side."""
        step, rows = self.row_step(), self.matrix.rows
        if step is None or self.matrix.transposed or self.size <= most_bytes:
            return [self]
        step = step if step > 1 else 4
        most = max(step, most_bytes * rows // self.size // step * step)
        each = ceil_div(ceil_div(rows, ceil_div(rows, most)), step) * step
        return [self.rows(at, min(at + each, rows)) for at in range(0, rows, each)]


@dataclass(frozen=True, slots=True)
class CheckpointWeight:
    """One parameter as the checkpoint has it."""

    shape: tuple[int, ...]
    plain: StoredTensor | None  # None if it is quantised
    # The layout of shape[-2:] read as [outputs, inputs], with the spans of the whole stack.
    stack: DiskMatrix | None

    def matrix(self, index: int = 0) -> DiskMatrix:
        """The matrix itself, or one of a stack of them."""
        if self.stack is None:
            raise CheckpointError(f"{self.plain} is not a matrix of a type that the kernels read")
        count = self.shape[0] if len(self.shape) == 3 else 1
        return replace(self.stack, parts=tuple(p.piece(index, count) for p in self.stack.parts))

    def read(self) -> torch.Tensor:
        """The whole tensor; in float32 if it is quantised."""
        if self.plain is not None:
            return self.plain.read()
        decoded = [
            decode(m.matrix, [StoredTensor(torch.uint8, (p.size,), p).read() for p in m.parts])
            for m in map(self.matrix, range(self.shape[0] if len(self.shape) == 3 else 1))
        ]
        return torch.stack(decoded).view(self.shape)


def read_quantization(folder: Path) -> Any:
    """config.json's `quantization_config`, if it has one."""
    try:
        return json.loads((folder / "config.json").read_bytes()).get("quantization_config")
    except (ValueError, AttributeError) as error:
        raise CheckpointError(f"cannot use {folder / 'config.json'}: {error}") from None


def find_weights(
    tensors: Mapping[str, StoredTensor], quantization: Mapping[str, Any] | None
) -> dict[str, CheckpointWeight]:
    options = dict(quantization or {})
    _check_method(options)
    rest, weights = dict(tensors), {}
    for name, tensor in tensors.items():
        try:
            if tensor.dtype is torch.float8_e4m3fn:
                weights[name] = _fp8(name, rest, options)
            elif name.endswith("_blocks") and tensor.dtype is torch.uint8:
                weights[name.removesuffix("_blocks")] = _mxfp4(name.removesuffix("_blocks"), rest)
            elif name.endswith(".qweight") and options:
                stem = name.removesuffix("qweight")
                weights[stem + "weight"] = _gptq(stem, rest, options)
        except KeyError as error:
            raise CheckpointError(f"the quantised weight {name} lacks its tensor {error}") from None
        except (ValueError, IndexError, ZeroDivisionError) as error:
            raise CheckpointError(f"cannot read the quantised weight {name}: {error}") from None
    return {name: _plain(tensor) for name, tensor in rest.items()} | weights


def _check_method(options: Mapping[str, Any]) -> None:
    method = options.get("quant_method")
    if method == "gptq":
        form = options.get("checkpoint_format", "gptq")
        if options.get("bits") == 4 and form in ("gptq", "gptq_v2"):
            return
        method = f"{options.get('bits')}-bit {form}"
    if options and method not in ("fp8", "mxfp4"):
        raise CheckpointError(
            f"the quantisation {method!r} is not supported; use an FP8, MXFP4 or 4-bit GPTQ "
            "release, or the unquantised one with `quantize`"
        )


def _plain(tensor: StoredTensor) -> CheckpointWeight:
    shape, stack = tensor.shape, None
    if tensor.dtype in FLOAT_ENCODINGS and len(shape) in (2, 3) and tensor.span.size:
        encoding, (rows, cols) = FLOAT_ENCODINGS[tensor.dtype], shape[-2:]
        if tensor.strides is None:
            stack = DiskMatrix(MatrixFormat(encoding, rows, cols), (tensor.span,))
        elif tensor.strides == (rows * cols, 1, rows)[-len(shape) :]:
            stack = DiskMatrix(MatrixFormat(encoding, cols, rows, transposed=True), (tensor.span,))
    return CheckpointWeight(shape, tensor, stack)


def _quantised(
    shape: tuple[int, ...], matrix: MatrixFormat, parts: list[StoredTensor]
) -> CheckpointWeight:
    if any(part.strides for part in parts) or len(shape) not in (2, 3):
        raise ValueError("it is not a contiguous matrix")
    weight = CheckpointWeight(shape, None, DiskMatrix(matrix, tuple(part.span for part in parts)))
    matrix.check(tuple(span.size for span in weight.matrix().parts))
    return weight


def _fp8(name: str, rest: dict[str, StoredTensor], options: Mapping[str, Any]) -> CheckpointWeight:
    data = rest.pop(name)
    # Despite its name, `_scale_inv` multiplies too.
    scales = rest.pop(name + "_scale", None) or rest.pop(name + "_scale_inv")
    rows, cols = data.shape[-2:]
    grid = (*scales.shape[len(data.shape) - 2 :], 1, 1)[:2]
    block = options.get("weight_block_size")
    if not block or grid != (ceil_div(rows, block[0]), ceil_div(cols, block[1])):
        if rows % grid[0] or cols % grid[1]:
            raise ValueError(f"scales of shape {scales.shape} do not tile {data.shape}")
        block = rows // grid[0], cols // grid[1]
    if scales.dtype not in _SCALE_TYPES:
        raise ValueError(f"its scales are {scales.dtype}")
    matrix = MatrixFormat(Encoding.FP8, rows, cols, False, _SCALE_TYPES[scales.dtype], *block)
    return _quantised(data.shape, matrix, [data, scales])


def _mxfp4(name: str, rest: dict[str, StoredTensor]) -> CheckpointWeight:
    blocks, scales = rest.pop(name + "_blocks"), rest.pop(name + "_scales")
    *stack, rows, groups, _ = blocks.shape
    matrix = MatrixFormat(Encoding.MXFP4, rows, 32 * groups, transposed=True)
    return _quantised((*stack, matrix.cols, rows), matrix, [blocks, scales])


def _gptq(stem: str, rest: dict[str, StoredTensor], options: Mapping[str, Any]) -> CheckpointWeight:
    parts = [rest.pop(stem + name) for name in ("qweight", "scales", "qzeros")]
    row_groups = rest.pop(stem + "g_idx", None)
    if row_groups is not None and options.get("desc_act", True):
        parts.append(row_groups)
    (words, outputs), scale_type = parts[0].shape, _SCALE_TYPES.get(parts[1].dtype)
    if scale_type not in FLOAT_TYPES:
        raise ValueError(f"its scales are {parts[1].dtype}")
    inputs, group_size = 8 * words, options.get("group_size", -1)
    matrix = MatrixFormat(
        Encoding.GPTQ,
        inputs,
        outputs,
        transposed=True,
        scale_type=scale_type,
        scale_rows=group_size if group_size > 0 else inputs,
        zero_offset=int(options.get("checkpoint_format", "gptq") == "gptq"),
    )
    return _quantised((outputs, inputs), matrix, parts)
