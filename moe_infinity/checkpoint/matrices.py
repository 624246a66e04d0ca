"""A checkpoint's weights, as matrices that the kernels can read where they lie."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from moe_infinity.checkpoint.tensors import Span, StoredTensor
from moe_infinity.errors import CheckpointError
from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.encodings import FLOAT_ENCODINGS, Encoding
from moe_infinity.kernels.matrix import MatrixFormat, ceil_div


@dataclass(frozen=True, slots=True)
class DiskMatrix:
    matrix: MatrixFormat
    parts: tuple[Span, ...]
    # For a matrix of one part: in each run of so many rows, the stored one that belongs at each.
    shuffle: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def flipped(self, flip: bool = True) -> "DiskMatrix":
        """The same bytes, with inputs and outputs swapped."""
        matrix = replace(self.matrix, transposed=self.matrix.transposed != flip)
        return replace(self, matrix=matrix)

    def row_step(self) -> int | None:
        """Rows may be cut apart at multiples of this, or not at all."""
        if self.matrix.encoding in (Encoding.GPTQ, Encoding.AWQ):
            return None
        if self.shuffle:
            return len(self.shuffle)
        return self.matrix.scale_rows if self.matrix.scale_rows < self.matrix.rows else 1

    def rows(self, begin: int, end: int) -> "DiskMatrix":
        """Stored rows [begin, end), where `begin` is a multiple of `row_step`."""
        m = self.matrix
        sub = replace(m, rows=end - begin)
        skipped = replace(m, rows=begin).part_sizes()
        if m.has_one_scale or (m.encoding is Encoding.FP8 and m.scale_rows >= m.rows):
            skipped = skipped[0], 0  # one row of scales serves every piece
        if m.encoding is Encoding.NVFP4:
            skipped = *skipped[:2], 0  # and so does this one scale
        pieces = zip(self.parts, skipped, sub.part_sizes(), strict=False)
        parts = tuple(Span(p.path, p.offset + at, n) for p, at, n in pieces)
        return DiskMatrix(sub, parts, self.shuffle)

    def put_in_order(self, data: Tensor) -> None:
        """Move the rows of its first part, once that is read."""
        if self.shuffle:
            for runs in data.view(-1, len(self.shuffle), self.matrix.row_bytes).split(8):
                runs.copy_(runs[:, self.shuffle])

    def read(self) -> Tensor:
        """float32 [outputs, inputs]"""
        parts = [StoredTensor(torch.uint8, (span.size,), span).read() for span in self.parts]
        self.put_in_order(parts[0])
        return decode(self.matrix, parts)

    def split(self, most_bytes: int) -> list["DiskMatrix"]:
        """Pieces of about equal size whose outputs lie side by side."""
        step, rows = self.row_step(), self.matrix.rows
        if step is None or self.matrix.transposed or self.size <= most_bytes:
            return [self]
        step = step if step > 1 else 4
        most = max(step, most_bytes * rows // self.size // step * step)
        each = ceil_div(ceil_div(rows, ceil_div(rows, most)), step) * step
        return [self.rows(at, min(at + each, rows)) for at in range(0, rows, each)]


@dataclass(frozen=True)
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

    def matrices(self) -> tuple[DiskMatrix, ...]:
        """Those whose outputs lie side by side in it; none if the kernels cannot read it."""
        return () if self.stack is None else (self.matrix(),)

    def read(self) -> Tensor:
        """The whole tensor; in float32 if it is quantised."""
        if self.plain is not None:
            return self.plain.read()
        count = self.shape[0] if len(self.shape) == 3 else 1
        return torch.stack([self.matrix(index).read() for index in range(count)]).view(self.shape)

    @staticmethod
    def of(tensor: StoredTensor) -> "CheckpointWeight":
        shape, stack = tensor.shape, None
        if tensor.dtype in FLOAT_ENCODINGS and len(shape) in (2, 3) and tensor.span.size:
            encoding, (rows, cols) = FLOAT_ENCODINGS[tensor.dtype], shape[-2:]
            if tensor.strides is None:
                stack = DiskMatrix(MatrixFormat(encoding, rows, cols), (tensor.span,))
            elif tensor.strides == (rows * cols, 1, rows)[-len(shape) :]:
                stack = DiskMatrix(MatrixFormat(encoding, cols, rows, True), (tensor.span,))
        return CheckpointWeight(shape, tensor, stack)


@dataclass(frozen=True)
class Joined(CheckpointWeight):
    """A linear layer whose outputs are those of several matrices, side by side."""

    pieces: tuple[DiskMatrix, ...]
    inputs: tuple[int, ...] | None = None  # the layer's input that each of theirs stands for

    @classmethod
    def side_by_side(cls, pieces: Iterable[DiskMatrix], inputs: Tensor | None = None) -> Self:
        pieces = tuple(pieces)
        shape = sum(piece.matrix.outputs for piece in pieces), pieces[0].matrix.inputs
        return cls(shape, None, None, pieces, None if inputs is None else tuple(inputs.tolist()))

    def matrices(self) -> tuple[DiskMatrix, ...]:
        return self.pieces

    def read(self) -> Tensor:
        whole = torch.cat([piece.read() for piece in self.pieces])
        return whole if self.inputs is None else whole[:, torch.tensor(self.inputs).argsort()]


@dataclass(frozen=True)
class Computed(CheckpointWeight):
    """A small parameter that the checkpoint has in another form."""

    compute: Callable[[], Tensor]

    def read(self) -> Tensor:
        return self.compute().reshape(self.shape)
