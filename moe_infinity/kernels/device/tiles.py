"""Decode a tile of a matrix to float32, in registers. decode.py defines the encodings.

A tile is [runs, rows, 16], and its scales are [runs, rows, 1], so they are read once for a run.
With the runs first, the compiler gives neighbouring threads neighbouring bytes. All divisors are
constants. A row or a block past the matrix's end repeats the last one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_infinity.kernels.device.ggml import GGML_NVFP4, decode_ggml
from moe_infinity.kernels.device.loads import (
    BF16,
    E8M0,
    F32,
    constants,
    from_fp4,
    from_fp8,
    less,
    load_bits,
    load_byte,
    load_floats,
    load_nibble,
)
from moe_infinity.kernels.device.tables import Entry, Variant

PACKED, INT8, INT4, FP8, MXFP4, GPTQ = constants("PACKED INT8 INT4 FP8 MXFP4 GPTQ")
UINT4, NVFP4, AWQ = constants("UINT4 NVFP4 AWQ")
ENTRY_SIZE = tl.constexpr(len(Entry._fields))
FIRST_OUTPUT, FIRST_ROW, END_ROW, ROWS, COLS, ZERO_OFFSET, SIZE, DATA, SCALES, ZEROS, ROW_GROUPS = (
    map(tl.constexpr, range(len(Entry._fields)))
)


class Matrix(NamedTuple):
    """An `Entry` in registers, with pointers for its offsets."""

    first_output: tl.tensor
    first_row: tl.tensor
    end_row: tl.tensor
    rows: tl.tensor
    cols: tl.tensor
    zero_offset: tl.tensor
    size: tl.tensor
    data: tl.tensor
    scales: tl.tensor
    zeros: tl.tensor
    row_groups: tl.tensor
    grid: tl.tensor


@triton.jit
def open_matrix(
    entry: tl.tensor, base: tl.tensor, offset: tl.tensor, grid: tl.tensor, V: Variant
) -> Matrix:
    """Dividing and multiplying again tells the compiler how wide its loads may be."""
    unit, step = base + offset // 16 * 16, 1 if V.is_ragged else 16
    return Matrix(
        tl.load(entry + FIRST_OUTPUT).to(tl.int32),
        tl.load(entry + FIRST_ROW).to(tl.int32),
        tl.load(entry + END_ROW).to(tl.int32),
        tl.load(entry + ROWS).to(tl.int32),
        tl.load(entry + COLS).to(tl.int32) // step * step,
        tl.load(entry + ZERO_OFFSET).to(tl.int32),
        tl.load(entry + SIZE),
        unit + tl.load(entry + DATA) // V.alignment * V.alignment,
        unit + tl.load(entry + SCALES),
        unit + tl.load(entry + ZEROS),
        unit + tl.load(entry + ROW_GROUPS),
        grid,
    )


@triton.jit
def _nibbles_in_order(p: tl.tensor) -> tl.tensor:
    both = load_byte(p + tl.arange(0, 8)[None, None, :])
    return tl.interleave(both & 15, both >> 4)


@triton.jit
def _unpack(
    m: Matrix, row: tl.tensor, run: tl.tensor, passed: tl.tensor, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of a packed matrix. Two neighbours have their low bytes in one word, and the indices of their
    high bytes in another."""
    pair, blocks = tl.arange(0, 8)[None, None, :], m.cols // 64
    block, word = m.data + (row.to(tl.int64) * blocks + run // 4) * 96, run // 2 % 2 * 2 + pair % 2
    low = load_bits(block, pair // 2 * 4 + word, 4, ALIGNED) >> run % 2 * 8
    index = (
        load_bits(block, 16 + pair // 2 % 2 * 4 + word, 4, ALIGNED) >> run % 2 * 8 + pair // 4 * 4
    )
    low, index = tl.interleave(low, low >> 16) & 255, tl.interleave(index, index >> 16) & 15
    table = m.data + m.rows.to(tl.int64) * blocks * 96
    high = load_byte(table + index)

    starts, listed = table + 16, table + 16 + 4 * (tl.cdiv(m.rows, 4) + 1)
    room = ((m.size - (listed.to(tl.int64) - m.data.to(tl.int64))) // 4).to(tl.int32)
    first = tl.maximum(load_bits(starts, row // 4, 4, ALIGNED), 0)
    end = tl.minimum(load_bits(starts, row // 4 + 1, 4, ALIGNED), room)
    col, end_col = 16 * run + tl.arange(0, 16)[None, None, :], 16 * tl.max(run) + 16
    entry = load_bits(listed, first + passed, 4, ALIGNED, first + passed < end)
    is_due = (first + passed < end) & (entry >> 10 & 0x3FFFFF < end_col)
    while tl.max(is_due.to(tl.int32)) > 0:
        own_col = tl.where(is_due & (entry >> 8 & 3 == row % 4), entry >> 10 & 0x3FFFFF, -1)
        high = tl.where(col == own_col, entry & 255, high)
        passed += is_due.to(tl.int32)
        entry = load_bits(listed, first + passed, 4, ALIGNED, first + passed < end)
        is_due = (first + passed < end) & (entry >> 10 & 0x3FFFFF < end_col)
    return (high << 24 | low << 16).to(tl.float32, bitcast=True), passed


@triton.jit
def _awq_nibble(p: tl.tensor, col: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """Each word has eight columns: the even ones, and then the odd ones."""
    return load_bits(p, col // 8, 4, ALIGNED, mask) >> col % 2 * 16 + col % 8 // 2 * 4 & 15


@triton.jit
def _by_column(m: Matrix, row: tl.tensor, run: tl.tensor, V: Variant) -> tl.tensor:
    """Encodings whose rows may end anywhere in a run."""
    ALIGNED: tl.constexpr = V.alignment >= 4
    col, cols = 16 * run + tl.arange(0, 16)[None, None, :], m.cols.to(tl.int64)
    mask = col < m.cols if V.is_ragged else None
    if V.encoding == FP8:
        w = from_fp8(load_byte(m.data + row * cols + col, mask))
        if V.parts > 1:
            own = tl.minimum(col, m.cols - 1) if V.scale_cols % 16 else 16 * run
            at = row // V.scale_rows * tl.cdiv(m.cols, V.scale_cols) + own // V.scale_cols
            w *= load_floats(m.scales, at, V.scale_type, ALIGNED)
    elif V.encoding == GPTQ or V.encoding == AWQ:
        group = load_bits(m.row_groups, row, 4, ALIGNED) if V.parts == 4 else row // V.scale_rows
        first = tl.minimum(tl.maximum(group, 0), (m.rows - 1) // V.scale_rows) * m.cols
        if V.encoding == GPTQ:
            quant = load_bits(m.data + row // 8 * cols * 4, col, 4, ALIGNED, mask) >> row % 8 * 4
            zero = load_nibble(m.zeros + first // 2 + col // 2, col % 2, mask) + m.zero_offset
        else:
            quant = _awq_nibble(m.data + row * (cols // 2), col, mask, ALIGNED)
            zero = _awq_nibble(m.zeros + first // 2, col, mask, ALIGNED)
        scale = load_floats(m.scales, first + col, V.scale_type, ALIGNED, mask)
        w = ((quant & 15) - (zero & 15)) * scale
    else:
        w = load_floats(m.data + row * cols * V.block_bytes, col, V.encoding, ALIGNED, mask)
    return w


@triton.jit
def _by_run(m: Matrix, row: tl.tensor, run: tl.tensor, V: Variant) -> tl.tensor:
    """Encodings of whole blocks."""
    ALIGNED: tl.constexpr = V.alignment >= 4
    RUNS: tl.constexpr = V.block_cols // 16
    i, h, index = tl.arange(0, 16)[None, None, :], run & RUNS - 1, row * (m.cols // 16) + run
    p = m.data + row.to(tl.int64) * (m.cols // V.block_cols * V.block_bytes)
    p += run // RUNS * V.block_bytes
    if V.encoding == INT8:
        quant = less(load_byte(p + 16 * h + i) ^ 128, 128)
        w = quant * load_floats(m.scales, index // 2, BF16, ALIGNED)
    elif V.encoding == INT4:
        quant = less(load_nibble(p + h % 2 * 16 + i, h // 2) ^ 8, 8)
        w = quant * load_floats(m.scales, index // 2, BF16, ALIGNED)
    elif V.encoding == MXFP4:
        w = from_fp4(_nibbles_in_order(p + 8 * h)) * load_floats(m.scales, index // 2, E8M0, False)
    elif V.encoding == UINT4:
        at = row * tl.cdiv(m.cols, V.scale_cols) + 16 * run // V.scale_cols
        w = less(_nibbles_in_order(p + 8 * h), 8) * load_floats(m.scales, at, V.scale_type, ALIGNED)
    elif V.encoding == NVFP4:
        each, whole = from_fp8(load_byte(m.scales + index)), load_floats(m.zeros, 0, F32, ALIGNED)
        scale = each * tl.where(m.zero_offset > 0, 1 / whole, whole)
        w = from_fp4(_nibbles_in_order(p + 8 * h)) * scale
    else:
        w = decode_ggml(p, h, i, m.grid, V.encoding)
        if V.encoding == GGML_NVFP4 and V.parts > 1:
            w *= load_floats(m.scales, 0, F32, ALIGNED)
    return w


@triton.jit
def decode_tile(
    m: Matrix, rows: tl.tensor, runs: tl.tensor, passed: tl.tensor, V: Variant
) -> tuple[tl.tensor, tl.tensor]:
    """`passed`, [1, rows, 1], counts a packed row's exceptions that lie before the tile. It may
    always be zero, but a caller that goes along the rows saves time by handing it back."""
    row = tl.minimum(rows, m.end_row - 1)[None, :, None]
    LAST: tl.constexpr = max(0, V.block_cols // 16 - 1)  # of a block's runs
    run = (tl.minimum(runs | LAST, (m.cols - 1) // 16) & ~LAST | runs & LAST)[:, None, None]
    if V.encoding == PACKED:
        w, passed = _unpack(m, row, run, passed, V.alignment >= 4)
    elif V.block_cols < 16:
        w = _by_column(m, row, run, V)
    else:
        w = _by_run(m, row, run, V)
    return w, passed
