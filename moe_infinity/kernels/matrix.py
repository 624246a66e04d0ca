"""A weight matrix as encoded bytes. The cache moves them; only the kernels know what they mean."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch

from moe_infinity.kernels.abi import ffi, pointer
from moe_infinity.kernels.encodings import (
    FLOAT_ENCODINGS,
    FLOAT_TYPES,
    GROUP,
    SCALE_GROUP,
    SCALED_WHOLE,
    STRIP,
    TRAITS,
    Encoding,
    ranked_grid_of,
)

PARTS = "data", "scales", "zeros", "row_groups"  # of a matrix, in order
_ONE = torch.ones(1, dtype=torch.float32)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True, slots=True)
class MatrixFormat:
    """The shape and encoding of a row-major matrix, whose bytes lie in up to four parts: data,
    scales, zero points, and each row's group. docs/storage.md describes each layout."""

    encoding: Encoding
    rows: int
    cols: int
    transposed: bool = False  # rows are inputs, not outputs
    scale_type: Encoding = Encoding.F32
    scale_rows: int = 1  # FP8 and GPTQ: the block of weights that shares a scale
    scale_cols: int = 1
    zero_offset: int = 0  # GPTQ: added to each stored zero point. NVFP4: its last scale divides

    @property
    def inputs(self) -> int:
        return self.rows if self.transposed else self.cols

    @property
    def outputs(self) -> int:
        return self.cols if self.transposed else self.rows

    @property
    def row_bytes(self) -> int:
        """Of the first part."""
        traits = TRAITS[self.encoding]
        return self.cols // traits.cols * traits.size

    @property
    def has_one_scale(self) -> bool:
        """In float32, for the whole matrix. It may be left out."""
        is_float32 = self.scale_type is Encoding.F32
        return self.encoding in SCALED_WHOLE and is_float32 and self.part_sizes()[1] == 4

    def part_sizes(self) -> tuple[int, ...]:
        """Bytes in each part. A packed matrix's exceptions come on top."""
        data, count = self.rows * self.row_bytes, self.rows * self.cols
        scales = ceil_div(self.rows, self.scale_rows) * ceil_div(self.cols, self.scale_cols)
        scale_size = FLOAT_TYPES.get(self.scale_type, torch.uint8).itemsize
        match self.encoding:
            case Encoding.PACKED:
                return (data + 16 + 4 * (ceil_div(self.rows, GROUP) + 1),)
            case Encoding.INT8 | Encoding.INT4:
                return data, 2 * count // SCALE_GROUP
            case Encoding.FP8 | Encoding.UINT4:
                return data, scales * scale_size
            case Encoding.MXFP4:
                return data, count // SCALE_GROUP
            case Encoding.NVFP4:
                return data, count // 16, 4
            case Encoding.GGML_NVFP4:
                return data, 4
            case Encoding.AWQ:
                return data, scales * scale_size, scales // 2
            case Encoding.GPTQ:
                return data, scales * scale_size, scales // 2, 4 * self.rows
            case _:
                return (data,)

    def check(self, sizes: tuple[int, ...]) -> None:
        """Raise ValueError unless the kernels would stay inside parts of these sizes."""
        if not all(
            0 < n < 1 << 31 for n in (self.rows, self.cols, self.scale_rows, self.scale_cols)
        ):
            raise ValueError(f"{self} has a dimension that is empty or too large")
        if self.zero_offset not in (0, 1):
            raise ValueError(f"{self} has an unknown kind of zero point")
        if self.encoding is Encoding.E8M0 or self.scale_type not in (*FLOAT_TYPES, Encoding.E8M0):
            raise ValueError(f"{self} is no encoding of weights")
        row_step, col_step = TRAITS[self.encoding].rows, TRAITS[self.encoding].cols
        if self.rows % row_step or self.cols % col_step:
            raise ValueError(f"{self} needs a shape in multiples of [{row_step}, {col_step}]")
        expected = self.part_sizes()
        by_column = self.scale_cols == 1 and self.scale_type in FLOAT_TYPES
        if self.encoding in (Encoding.GPTQ, Encoding.AWQ) and not by_column:
            raise ValueError(f"{self} needs one floating-point scale per column and group")
        uneven = self.scale_rows > 1 or self.scale_cols % SCALE_GROUP or self.cols % self.scale_cols
        if self.encoding is Encoding.UINT4 and uneven:
            raise ValueError(f"{self} needs equal groups of a multiple of {SCALE_GROUP} weights")
        if self.encoding is Encoding.GPTQ:
            expected = expected[: max(len(sizes), 3)]  # the rows' groups are optional
        if self.has_one_scale:
            expected = expected[: len(sizes)]
        if self.encoding is Encoding.PACKED and len(sizes) == 1 and sizes[0] >= expected[0]:
            return
        if sizes != expected:
            raise ValueError(f"{self} needs parts of {expected} bytes, not {sizes}")


def _in_rows(matrix: MatrixFormat, interleaved: torch.Tensor) -> torch.Tensor:
    size, head = TRAITS[matrix.encoding].size, TRAITS[matrix.encoding].head
    blocks = interleaved.view(matrix.rows // STRIP, -1, STRIP * size)
    words, heads = blocks.split([STRIP * (size - len(head)), STRIP * len(head)], dim=2)
    words = words.unflatten(2, (-1, STRIP, 4)).permute(0, 3, 1, 2, 4).flatten(3)
    heads = heads.unflatten(2, (STRIP, len(head))).transpose(1, 2)
    return torch.cat([words[..., : head.start], heads, words[..., head.start :]], dim=3).flatten()


@dataclass(frozen=True, slots=True)
class BufferMatrix:
    """A matrix, and where its parts lie in some buffer."""

    matrix: MatrixFormat
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    sensitive: bool = False  # with 8 bits, it also multiplies what int8 activations rounded off
    interleaved: bool = False  # as csrc/kernels/quants/strips.h describes

    def __post_init__(self) -> None:
        self.matrix.check(self.sizes)
        if len(self.offsets) != len(self.sizes) or min(self.offsets) < 0:
            raise ValueError(f"{self.matrix} has parts at {self.offsets}")

    @property
    def end(self) -> int:
        return max(map(sum, zip(self.offsets, self.sizes, strict=True)))

    def parts(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """As they are stored: views, but for a copy of interleaved data."""
        parts = [buffer[at : at + size] for at, size in zip(self.offsets, self.sizes, strict=True)]
        return [_in_rows(self.matrix, parts[0]), *parts[1:]] if self.interleaved else parts

    @property
    def _constant(self) -> torch.Tensor | None:
        """What the C core gets as `scales`, if the buffer has none."""
        lacks_scale = len(self.sizes) == 1 and self.matrix.has_one_scale
        return _ONE if lacks_scale else ranked_grid_of(self.matrix.encoding)

    def describe(
        self, address: int, rows: range | None = None, flip: bool = False
    ) -> dict[str, Any]:
        """The C core's `matrix`, for a buffer at `address`: of all stored rows, or of some
        that `can_cut` allows. With `flip`, its inputs and outputs change places."""
        m, rows = self.matrix, rows or range(self.matrix.rows)
        parts = {name: address + at for name, at in zip(PARTS, self.offsets, strict=False)}
        fields = {name: getattr(m, name) for name in MatrixFormat.__slots__}
        fields |= {"rows": len(rows), "transposed": m.transposed != flip}
        fields |= {"row_bytes": m.row_bytes, "sensitive": self.sensitive}
        fields["interleaved"] = self.interleaved
        if m.encoding is Encoding.PACKED:
            (size,), table = m.part_sizes(), parts["data"] + m.rows * m.row_bytes
            parts |= {"scales": table, "zeros": parts["data"] + size}
            parts["row_groups"] = table + 16 + 4 * (rows.start // GROUP)
            fields["exceptions"] = (self.sizes[0] - size) // 4
        elif (constant := self._constant) is not None:
            parts["scales"] = constant.data_ptr()
        elif rows.start and "scales" in parts and not m.has_one_scale:
            parts["scales"] += replace(m, rows=rows.start).part_sizes()[1]
        parts["data"] += rows.start * m.row_bytes
        return fields | {name: pointer(at) for name, at in parts.items()}

    def describe_paged(self) -> dict[str, Any]:
        """The C core's `paged_matrix`."""
        fields, inside = self.describe(0), self._constant is None
        in_slot = [name in fields and (inside or name != "scales") for name in PARTS]
        return {"matrix": fields, "in_slot": sum(x << bit for bit, x in enumerate(in_slot))}

    def can_cut(self, rows: range) -> bool:
        """Whether these stored rows are a matrix by themselves."""
        m = self.matrix
        step = GROUP if m.encoding is Encoding.PACKED else m.scale_rows
        step = STRIP if self.interleaved else step
        inside = rows.start >= 0 and rows.stop <= m.rows
        return inside and m.encoding not in (Encoding.GPTQ, Encoding.AWQ) and not rows.start % step


@dataclass(frozen=True, eq=False)
class WeightBuffer:
    """Matrices in memory: a linear layer's, side by side, or an expert's, `down` last."""

    buffer: torch.Tensor  # uint8
    placed: tuple[BufferMatrix, ...]

    @cached_property
    def described(self) -> Any:
        """The C core's `matrix[]`."""
        if max(placed.end for placed in self.placed) > len(self.buffer):
            raise ValueError("a matrix reaches past the end of its buffer")
        return ffi.new("matrix[]", [x.describe(self.buffer.data_ptr()) for x in self.placed])

    @cached_property
    def inputs(self) -> int:
        return self.placed[0].matrix.inputs

    @cached_property
    def outputs(self) -> int:
        return sum(placed.matrix.outputs for placed in self.placed)

    @cached_property
    def firsts(self) -> list[int]:
        """Each matrix's first output."""
        return list(accumulate((x.matrix.outputs for x in self.placed[:-1]), initial=0))

    @classmethod
    def of(cls, weight: torch.Tensor) -> "WeightBuffer":
        """From [outputs, inputs] floats. It shares their memory, if that is contiguous."""
        matrix = MatrixFormat(FLOAT_ENCODINGS[weight.dtype], len(weight), weight.shape[1])
        data = weight.detach().contiguous().flatten().view(torch.uint8)
        return cls(data, (BufferMatrix(matrix, (0,), (len(data),)),))

    def as_sensitive(self) -> "WeightBuffer":
        return WeightBuffer(self.buffer, tuple(replace(p, sensitive=True) for p in self.placed))

    def as_linear(self, bias: torch.Tensor | None = None) -> dict[str, Any]:
        """The C core's `linear`. It points into this object and the float32 `bias`."""
        sizes = {"count": len(self.placed), "outputs": self.outputs}
        return sizes | {"matrices": self.described, "bias": pointer(bias)}

    @cached_property
    def halves(self) -> tuple["WeightBuffer", "WeightBuffer"]:
        """An expert's projections before the activation, and the one after it."""
        up, down = self.placed[:-1], self.placed[-1:]
        return WeightBuffer(self.buffer, up), WeightBuffer(self.buffer, down)
