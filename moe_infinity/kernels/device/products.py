"""Multiply tokens by encoded matrices, on a grid of [tiles of outputs, jobs, a unit's matrices].

Without a table of `Job`s, each unit takes the same number of tokens, one unit after another.
"""

import triton
import triton.language as tl

from moe_infinity.kernels.device.tables import Job, Variant
from moe_infinity.kernels.device.tiles import ENTRY_SIZE, Matrix, decode_tile, open_matrix

JOB_SIZE = tl.constexpr(len(Job._fields))
_ANY = ["tokens_each", "repeats"]  # a new value compiles nothing


@triton.jit
def _take_job(
    base: tl.tensor,
    grid: tl.tensor,
    entries: tl.tensor,
    jobs: tl.tensor,
    tokens_each: tl.tensor,
    V: Variant,
    TOKENS: tl.constexpr,
) -> tuple[Matrix, tl.tensor, tl.tensor]:
    """This program's matrix, its first token, and how many follow from there."""
    if tokens_each > 0:
        tiles = tl.cdiv(tokens_each, TOKENS)
        unit, done = tl.program_id(1) // tiles, tl.program_id(1) % tiles * TOKENS
        offset, first, count = tl.zeros((), tl.int64), unit * tokens_each + done, tokens_each - done
    else:
        job = jobs + tl.program_id(1) * JOB_SIZE
        unit, offset = tl.load(job).to(tl.int32), tl.load(job + 1)
        first, count = tl.load(job + 2).to(tl.int32), tl.load(job + 3).to(tl.int32)
    entry = entries + (unit * tl.num_programs(2) + tl.program_id(2)) * ENTRY_SIZE
    return open_matrix(entry, base, offset, grid, V), first.to(tl.int64), count


@triton.jit(do_not_specialize=_ANY)
def multiply_vector(
    x: tl.tensor,
    y: tl.tensor,
    base: tl.tensor,
    grid: tl.tensor,
    entries: tl.tensor,
    jobs: tl.tensor,
    tokens_each: tl.tensor,
    repeats: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    V: Variant,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """One token for each job, in float32. So many tokens in a row, `repeats`, share a row of x."""
    m, token, count = _take_job(base, grid, entries, jobs, tokens_each, V, 1)
    x += token.to(tl.int32) // repeats * inputs
    y += token * width + m.first_output
    rows, runs, lanes = tl.arange(0, ROWS), tl.arange(0, RUNS), tl.arange(0, 16)[None, :]
    total, passed = tl.zeros((RUNS, ROWS, 16), tl.float32), tl.zeros((1, ROWS, 1), tl.int32)
    if V.transposed:
        runs += tl.program_id(0) * RUNS
        if (count > 0) & (tl.program_id(0) * RUNS * 16 < m.cols):
            for start in range(0, inputs, ROWS):
                w, _ = decode_tile(m, m.first_row + start + rows, runs, passed, V)
                total += w * tl.load(x + start + rows, start + rows < inputs, 0.0)[None, :, None]
            cols = 16 * runs[:, None] + lanes
            tl.store(y + cols, tl.sum(total, 1), cols < m.cols)
    elif (count > 0) & (m.first_row + tl.program_id(0) * ROWS < m.end_row):
        rows += tl.program_id(0) * ROWS
        for start in range(0, tl.cdiv(inputs, 16), RUNS):
            w, passed = decode_tile(m, m.first_row + rows, start + runs, passed, V)
            cols = 16 * (start + runs)[:, None] + lanes
            total += w * tl.load(x + cols[:, None, :], cols[:, None, :] < inputs, 0.0)
        tl.store(y + rows, tl.sum(tl.sum(total, 2), 0), m.first_row + rows < m.end_row)


@triton.jit(do_not_specialize=_ANY)
def multiply(
    x: tl.tensor,
    y: tl.tensor,
    base: tl.tensor,
    grid: tl.tensor,
    entries: tl.tensor,
    jobs: tl.tensor,
    tokens_each: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    V: Variant,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Up to TOKENS for each job. If x is bfloat16, so are the weights once they are decoded, and
    tensor cores multiply them. Sums are float32."""
    m, first, count = _take_job(base, grid, entries, jobs, tokens_each, V, TOKENS)
    outputs = m.cols if V.transposed else m.end_row - m.first_row
    done, t, depth = tl.program_id(0) * OUTPUTS, tl.arange(0, TOKENS)[:, None], tl.arange(0, DEPTH)
    if (count > 0) & (done < outputs):
        own, total = done + tl.arange(0, OUTPUTS), tl.zeros((TOKENS, OUTPUTS), tl.float32)
        passed = tl.zeros((1, DEPTH if V.transposed else OUTPUTS, 1), tl.int32)
        tokens = x + (first + tl.minimum(t, count - 1)) * inputs + depth[None, :]
        for start in range(0, inputs, DEPTH):
            if V.transposed:
                runs = done // 16 + tl.arange(0, OUTPUTS // 16)
                w, _ = decode_tile(m, m.first_row + start + depth, runs, passed, V)
                w = w.to(x.dtype.element_ty).permute(1, 0, 2).reshape(DEPTH, OUTPUTS)
            else:
                runs = start // 16 + tl.arange(0, DEPTH // 16)
                w, passed = decode_tile(m, m.first_row + own, runs, passed, V)
                w = w.to(x.dtype.element_ty).permute(1, 0, 2).reshape(OUTPUTS, DEPTH).T
            tile = tl.load(tokens + start, (start + depth < inputs)[None, :], 0.0)
            total = tl.dot(tile, w, total, input_precision="ieee")
        results = y + (first + t) * width + m.first_output + own[None, :]
        tl.store(results, total, (t < count) & (own < outputs)[None, :])
