"""What a launch is told about its matrices. The tables are made once, and stay on the device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from gguf.quants import IQ4_NL
from torch import Tensor

from moe_infinity.kernels.encodings import TRAITS, Encoding, grid_of
from moe_infinity.kernels.matrix import PARTS, BufferMatrix

RUN = 16  # weights of a row that are decoded together; no encoding has a scale for fewer
_WHOLE = 1 << 30  # rows or columns with one scale, in place of however many a matrix has


class View(NamedTuple):
    """A matrix, or some of its stored rows. With `flip`, its inputs and outputs change places."""

    placed: BufferMatrix
    rows: range | None = None
    flip: bool = False

    @property
    def own_rows(self) -> range:
        return self.rows or range(self.placed.matrix.rows)

    @property
    def transposed(self) -> bool:
        return self.placed.matrix.transposed != self.flip

    @property
    def outputs(self) -> int:
        return self.placed.matrix.cols if self.transposed else len(self.own_rows)

    @property
    def inputs(self) -> int:
        return len(self.own_rows) if self.transposed else self.placed.matrix.cols


class Variant(NamedTuple):
    """What a kernel is compiled for. Matrices that agree in it share a launch."""

    encoding: int
    transposed: bool
    block_cols: int
    block_bytes: int
    scale_type: int
    scale_rows: int
    scale_cols: int
    parts: int
    is_ragged: bool  # its rows end inside a run
    alignment: int = 1  # of its data; with 4 or more, its other parts have 4

    @classmethod
    def of(cls, view: View) -> "Variant":
        m, traits = view.placed.matrix, TRAITS[view.placed.matrix.encoding]
        blocks = (m.scale_rows, m.rows), (m.scale_cols, m.cols)
        scale_rows, scale_cols = (_WHOLE if 1 < whole <= each else each for each, whole in blocks)
        return cls(
            encoding=m.encoding.value,
            transposed=view.transposed,
            block_cols=traits.cols,
            block_bytes=traits.size,
            scale_type=m.scale_type.value,
            scale_rows=scale_rows,
            scale_cols=scale_cols,
            parts=len(view.placed.sizes),
            is_ragged=m.cols % RUN > 0,
        )


class Entry(NamedTuple):
    """A row of a table. One that is all zeros stands for no matrix."""

    first_output: int = 0
    first_row: int = 0
    end_row: int = 0
    rows: int = 0
    cols: int = 0
    zero_offset: int = 0
    size: int = 0
    data: int = 0  # this and the rest: bytes from the start of its unit
    scales: int = 0
    zeros: int = 0
    row_groups: int = 0

    @classmethod
    def of(cls, view: View, first_output: int) -> "Entry":
        placed, m, own = view.placed, view.placed.matrix, view.own_rows
        sizes = m.rows, m.cols, m.zero_offset, placed.sizes[0]
        offsets = dict(zip(PARTS, placed.offsets, strict=False))
        return cls(first_output, own.start, own.stop, *sizes, **offsets)


class Job(NamedTuple):
    """Some tokens on their way through one unit. With no tokens, it is skipped."""

    unit: int
    offset: int  # of the unit's bytes, a multiple of 16
    first_token: int
    tokens: int


class Launch(NamedTuple):
    variant: Variant
    entries: Tensor  # int64 [units, matrices, an Entry]
    grid: Tensor  # that an IQ encoding looks its quants up in
    widest: int  # outputs of a matrix


class MatrixTable:
    """Units of one shape: experts, attention heads, or one linear layer. A unit's matrices take the
    same inputs, and their outputs lie side by side."""

    def __init__(
        self, units: Sequence[Sequence[View]], device: torch.device, address: int = 0
    ) -> None:
        """Of the `address` that their offsets count from, only the alignment matters."""
        self.units = units
        self.inputs, self.outputs = units[0][0].inputs, sum(view.outputs for view in units[0])
        found: dict[Variant, list[tuple[int, View, int]]] = defaultdict(list)
        for unit, views in enumerate(units):
            first_output = 0
            for view in views:
                found[Variant.of(view)].append((unit, view, first_output))
                first_output += view.outputs
            if first_output != self.outputs or {view.inputs for view in views} != {self.inputs}:
                raise ValueError("the kernels need matrices of one shape")
        self.launches = [self._launch(*each, device, address) for each in found.items()]

    def _launch(
        self,
        variant: Variant,
        matrices: Sequence[tuple[int, View, int]],
        device: torch.device,
        address: int,
    ) -> Launch:
        entries: list[list[Entry]] = [[] for _ in self.units]
        for unit, view, first_output in matrices:
            entries[unit].append(Entry.of(view, first_output))
        most = max(map(len, entries))
        table = torch.tensor([each + [Entry()] * (most - len(each)) for each in entries])
        offsets = [view.placed.offsets for _, view, _ in matrices]
        is_aligned = math.gcd(address, *(at for each in offsets for at in each)) % 4 == 0
        is_wide = math.gcd(address, *(each[0] for each in offsets)) % 16 == 0
        return Launch(
            variant._replace(alignment=1 if not is_aligned else 16 if is_wide else 4),
            table.to(device),
            _grid(Encoding(variant.encoding)).to(device),
            max(view.outputs for _, view, _ in matrices),
        )


def _grid(encoding: Encoding) -> Tensor:
    own = grid_of(encoding)
    return torch.tensor(IQ4_NL.kvalues, dtype=torch.int8).view(torch.uint8) if own is None else own
