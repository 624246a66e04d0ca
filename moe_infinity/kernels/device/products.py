"""What runs on a GPU, in OpenAI's Triton language. device.py launches it.

Like the C core, it widens weights to float32 in registers. decode.py defines the encodings.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_infinity.kernels.device.ggml import Q8_0, decode_ggml
from moe_infinity.kernels.device.loads import (
    BF16,
    E8M0,
    F32,
    constants,
    from_fp4,
    from_fp8,
    load_bits,
    load_byte,
    load_floats,
    load_nibble,
)

PACKED, INT8, INT4, FP8, MXFP4, GPTQ = constants("PACKED INT8 INT4 FP8 MXFP4 GPTQ")
UINT4, NVFP4, AWQ, GGML_NVFP4 = constants("UINT4 NVFP4 AWQ GGML_NVFP4")


class Job(NamedTuple):
    """One matrix's share of a launch: a row of the table that `multiply` is given."""

    first_token: int
    tokens: int
    first_output: int
    rows: int
    cols: int
    scale_rows: int
    scale_cols: int
    zero_offset: int
    block_bytes: int
    row_bytes: int
    size: int
    data: int  # this and the rest: bytes from the launch's base
    scales: int = 0
    zeros: int = 0
    row_groups: int = 0


def _field(name: str) -> tl.constexpr:
    return tl.constexpr(Job._fields.index(name))


JOB_FIELDS = tl.constexpr(len(Job._fields))
FIRST_TOKEN, COUNT, FIRST_OUTPUT = map(_field, ("first_token", "tokens", "first_output"))
ROWS, COLS, SCALE_ROWS, SCALE_COLS = map(_field, ("rows", "cols", "scale_rows", "scale_cols"))
BLOCK_BYTES, ROW_BYTES = map(_field, ("block_bytes", "row_bytes"))
ZERO_OFFSET, DATA_SIZE, DATA = map(_field, ("zero_offset", "size", "data"))
SCALES, ZEROS, ROW_GROUPS = map(_field, ("scales", "zeros", "row_groups"))


@triton.jit
def _unpack(
    data: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    passed: tl.tensor,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of a packed matrix. `passed` counts each row's exceptions that lie before it."""
    mask, i = (row < rows) & (col < cols), col % 64
    block = row * (cols // 64 * 96) + col // 64 * 96
    place = i // 4 % 4 * 16 + i // 32 * 8 + i % 4 * 2 + i // 16 % 2
    table = rows * cols // 2 * 3
    high = load_byte(
        data + table, load_nibble(data, block + 64 + place % 32, place // 32, mask), mask
    )

    starts, listed = data + table + 16, table + 16 + 4 * (tl.cdiv(rows, 4) + 1)
    first = tl.maximum(load_bits(starts, row // 4, row < rows, 4, ALIGNED), 0)
    end = tl.minimum(load_bits(starts, row // 4 + 1, row < rows, 4, ALIGNED), (size - listed) // 4)
    last_col, more = tl.max(col), 1
    while more > 0:
        entry = load_bits(data + listed, first + passed, first + passed < end, 4, ALIGNED)
        column = entry >> 10 & 0x3FFFFF
        due = (first + passed < end) & (column <= last_col)
        high = tl.where(due & (entry >> 8 & 3 == row % 4) & (column == col), entry & 255, high)
        passed += due.to(tl.int32)
        more = tl.max(due.to(tl.int32))
    bits = high << 24 | load_byte(data, block + place, mask) << 16
    return bits.to(tl.float32, bitcast=True), passed


@triton.jit
def _awq_nibble(p: tl.tensor, i: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each word has eight columns: the even ones, and then the odd ones."""
    return load_nibble(p, i // 8 * 4 + i % 2 * 2 + i % 8 // 4, i // 2 % 2, mask)


@triton.jit
def _decode(
    base: tl.tensor,
    grid: tl.tensor,
    job: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    ENCODING: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    REORDERED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """A tile of any other matrix."""
    scale_rows, scale_cols = tl.load(job + SCALE_ROWS), tl.load(job + SCALE_COLS)
    data, scales = base + tl.load(job + DATA), base + tl.load(job + SCALES)
    mask, i = (row < rows) & (col < cols), row * cols + col
    has_scales = tl.load(job + SCALES) > 0
    if ENCODING == INT8:
        w = (load_byte(data, i, mask) << 24 >> 24) * load_floats(
            scales, i // 32, mask, BF16, ALIGNED
        )
    elif ENCODING == INT4:
        quant = load_nibble(data, i // 64 * 32 + i % 32, i // 32 % 2, mask) << 28 >> 28
        w = quant * load_floats(scales, i // 32, mask, BF16, ALIGNED)
    elif ENCODING == FP8:
        at = row // scale_rows * tl.cdiv(cols, scale_cols) + col // scale_cols
        scale = load_floats(scales, at, mask & has_scales, SCALE_TYPE, ALIGNED)
        w = from_fp8(load_byte(data, i, mask)) * tl.where(has_scales, scale, 1.0)
    elif ENCODING == MXFP4:
        w = from_fp4(load_nibble(data, i // 2, i % 2, mask))
        w *= load_floats(scales, i // 32, mask, E8M0, ALIGNED)
    elif ENCODING == GPTQ:
        group = row // scale_rows
        if REORDERED:
            group = load_bits(base + tl.load(job + ROW_GROUPS), row, row < rows, 4, ALIGNED).to(
                tl.int64
            )
        at = tl.minimum(tl.maximum(group, 0), tl.cdiv(rows, scale_rows) - 1) * cols + col
        quant = load_nibble(data, 4 * (row // 8 * cols + col) + row % 8 // 2, row % 2, mask)
        zero = (
            load_nibble(base + tl.load(job + ZEROS), at // 2, at % 2, mask)
            + tl.load(job + ZERO_OFFSET)
        ) & 15
        w = (quant - zero).to(tl.float32) * load_floats(scales, at, mask, SCALE_TYPE, ALIGNED)
    elif ENCODING == UINT4:
        quant = load_nibble(data, i // 2, i % 2, mask) - 8
        w = quant * load_floats(scales, i // scale_cols, mask, SCALE_TYPE, ALIGNED)
    elif ENCODING == NVFP4:
        whole = load_floats(base + tl.load(job + ZEROS), 0, rows > 0, F32, ALIGNED)
        each = from_fp8(load_byte(scales, i // 16, mask))
        each = tl.where(tl.load(job + ZERO_OFFSET) > 0, each / whole, each * whole)
        w = from_fp4(load_nibble(data, i // 2, i % 2, mask)) * each
    elif ENCODING == AWQ:
        at = row // scale_rows * cols + col
        quant = _awq_nibble(data, i, mask) - _awq_nibble(base + tl.load(job + ZEROS), at, mask)
        w = quant * load_floats(scales, at, mask, SCALE_TYPE, ALIGNED)
    elif ENCODING >= Q8_0:
        starts = data + row * tl.load(job + ROW_BYTES)
        w = decode_ggml(starts, col, mask, grid, tl.load(job + BLOCK_BYTES), ENCODING)
        if ENCODING == GGML_NVFP4:
            w *= tl.where(has_scales, load_floats(scales, 0, has_scales, F32, ALIGNED), 1.0)
    else:
        w = load_floats(data, i, mask, ENCODING, ALIGNED)
    return w


@triton.jit
def multiply(
    x: tl.tensor,
    y: tl.tensor,
    base: tl.tensor,
    grid: tl.tensor,
    jobs: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    ENCODING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    REORDERED: tl.constexpr,
    ALIGNED: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A grouped GEMM, launched as [outputs / TILE, tokens / TOKENS, jobs]. A job multiplies some
    rows of x[T, inputs] by one matrix, into y[T, width]."""
    job = jobs + tl.program_id(2) * JOB_FIELDS
    count, rows, cols = tl.load(job + COUNT), tl.load(job + ROWS), tl.load(job + COLS)
    outputs = cols if TRANSPOSED else rows
    if (tl.program_id(0) * TILE < outputs) & (tl.program_id(1) * TOKENS < count):
        n = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
        t = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS))[:, None]
        token, total = tl.load(job + FIRST_TOKEN) + t, tl.zeros((TOKENS, TILE), tl.float32)
        passed = tl.zeros((1, TILE), tl.int32)
        for start in range(0, inputs, TILE):
            k = start + tl.arange(0, TILE)
            row, col = (k[:, None], n) if TRANSPOSED else (n, k[:, None])
            data, size = base + tl.load(job + DATA), tl.load(job + DATA_SIZE)
            if ENCODING != PACKED:
                w = _decode(
                    base, grid, job, rows, cols, row, col, ENCODING, SCALE_TYPE, REORDERED, ALIGNED
                )
            elif TRANSPOSED:
                w, _ = _unpack(data, size, rows, cols, row, col, tl.zeros_like(row), ALIGNED)
            else:
                w, passed = _unpack(data, size, rows, cols, row, col, passed, ALIGNED)
            inside = (t < count) & (k[None, :] < inputs)
            tile = tl.load(x + token * inputs + k[None, :], inside, 0.0)
            total = tl.dot(tile, w, total, input_precision="ieee")
        tl.store(
            y + token * width + tl.load(job + FIRST_OUTPUT) + n, total, (t < count) & (n < outputs)
        )


@triton.jit
def attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    most_pages: tl.tensor,
    page_stride: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """One new token's attention over its sequence's pages, on a grid of [S, heads]. GROUP query
    heads share a head of keys, KEY wide, and of values. WIDTH is a power of two that holds both."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    own, d, slot = sequence * tl.num_programs(1) + head, tl.arange(0, WIDTH), tl.arange(0, PAGE)
    q = tl.load(query + own * KEY + d, d < KEY, 0.0) * scale
    length = tl.load(ends + sequence).to(tl.int32)
    begin = tl.load(starts + sequence).to(tl.int32)
    top = tl.load(sinks + head)
    weight, total = tl.where(top > -float("inf"), 1.0, 0.0), tl.zeros((WIDTH,), tl.float32)
    for page in range(begin // PAGE, tl.cdiv(length, PAGE)):
        at = tl.load(tables + sequence * most_pages + page) * page_stride
        seen = (page * PAGE + slot >= begin) & (page * PAGE + slot < length)
        row = (head // GROUP * PAGE + slot)[:, None]
        k = tl.load(keys + at + row * KEY + d[None, :], seen[:, None] & (d < KEY)[None, :], 0.0)
        v = tl.load(
            values + at + row * VALUE + d[None, :], seen[:, None] & (d < VALUE)[None, :], 0.0
        )
        scores = tl.where(seen, tl.sum(k.to(tl.float32) * q[None, :], 1), -float("inf"))
        higher = tl.maximum(top, tl.max(scores))
        probs, kept = tl.exp(scores - higher), tl.exp(top - higher)
        total = total * kept + tl.sum(probs[:, None] * v.to(tl.float32), 0)
        weight, top = weight * kept + tl.sum(probs), higher
    tl.store(out + own * VALUE + d, total / weight, d < VALUE)
