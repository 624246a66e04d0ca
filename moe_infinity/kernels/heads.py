"""Products in which each head has a matrix of its own, cut from the rows of one layer."""

from collections.abc import Sequence

from torch import Tensor

from moe_infinity.kernels import abi
from moe_infinity.kernels.matrix import BufferMatrix, WeightBuffer
from moe_infinity.kernels.native import allocated, core, require, rows_of

_LINEAR_BYTES = len(bytes(abi.Linear()))


def _find(weights: WeightBuffer, outputs: range) -> tuple[BufferMatrix, range | None] | None:
    """The matrix that has these outputs, and its rows if they are not all of it."""
    first = 0
    for placed in weights.placed:
        rows = range(outputs.start - first, outputs.stop - first)
        if rows == range(placed.matrix.outputs):
            return placed, None
        if not placed.matrix.transposed and placed.can_cut(rows):
            return placed, rows
        first += placed.matrix.outputs
    return None


def can_cut(weights: WeightBuffer, each: Sequence[range]) -> bool:
    return all(_find(weights, outputs) for outputs in each)


class HeadMatrices:
    def __init__(self, weights: WeightBuffer, each: Sequence[range], flip: bool = False) -> None:
        """`each` has every head's outputs of the layer, which `can_cut` must allow. With `flip`,
        they are its inputs."""
        found = [at for outputs in each if (at := _find(weights, outputs))]
        require(len(found) == len(each), "rows that are a matrix by themselves")
        self._weights, self._heads, sizes = weights, len(each), (weights.inputs, len(each[0]))
        self.inputs, self.outputs = reversed(sizes) if flip else sizes
        start = weights.buffer.data_ptr()
        self._matrices = [placed.describe(start, rows, flip) for placed, rows in found]
        self.described = b"".join(
            bytes(abi.Linear(matrices=m, count=1, outputs=self.outputs)) for m in self._matrices
        )

    def __call__(self, x: Tensor, first: int = 0) -> Tensor:
        """[T, n, inputs] -> [T, n, outputs], for n heads from `first`."""
        x = rows_of(x)
        tokens, count, inputs = x.shape
        require(inputs == self.inputs and first + count <= self._heads, "inputs for its heads")
        y = x.new_empty(tokens, count, self.outputs)
        status = core().linear_each(
            layers=self.described[first * _LINEAR_BYTES :],
            count=count,
            x=x.data_ptr(),
            token_stride=x.stride(0),
            layer_stride=x.stride(1),
            tokens=tokens,
            y=y.data_ptr(),
        )
        allocated(status)
        return y
