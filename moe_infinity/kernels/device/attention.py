"""Attention over pages, and the two steps before it.

A page is given by its address, so that a recorded launch serves any memory of the same layout.
Addresses and a field's place in a page count in lines of 64 bytes.
"""

import triton
import triton.language as tl

from moe_infinity.kernels.paged import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)
HALVES, NEIGHBOURS = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def _in_pages(
    page: tl.tensor,
    field: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    SIZE: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    start = tl.multiple_of(((page + field) * 64).to(tl.pointer_type(TYPE)), 16)
    return start + (head * PAGE + position % PAGE) * SIZE


@triton.jit(do_not_specialize=["heads"])
def rotate(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    heads: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIRING: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Each head's RMSNorm, if there is a `weight`, and then RoPE on so many pairs from feature
    FIRST on. The grid is [T, heads / HEADS]."""
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    inside, at = (head < heads) & (d < SIZE), d - FIRST
    turns = (at >= 0) & (at < 2 * PAIRS)
    if PAIRING == NEIGHBOURS:
        pair, is_second = at // 2, at % 2
    else:
        pair, is_second = at % PAIRS, at // PAIRS
    if PAIRING == HALVES:
        own, other = d, d + PAIRS * (1 - 2 * is_second)
    else:
        own, other = FIRST + 2 * pair + is_second, FIRST + 2 * pair + 1 - is_second
    own, other = tl.where(turns, own, d), tl.where(turns, other, d)
    x += token * token_stride + head * head_stride
    a, b = tl.load(x + own, inside, 0.0), tl.load(x + other, inside, 0.0)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(a * a, 1, keep_dims=True) / SIZE + eps)
        a *= scale * tl.load(weight + own, d < SIZE, 0.0)
        b *= scale * tl.load(weight + other, d < SIZE, 0.0)
    angle = token * PAIRS + pair
    turned = a * tl.load(cos + angle, turns, 1.0)
    turned += b * tl.load(sin + angle, turns, 0.0) * (2 * is_second - 1)
    tl.store(y + (token * heads + head) * SIZE + d, turned, inside)


@triton.jit
def _store(
    x: tl.tensor,
    strides: tl.tuple,
    page: tl.tensor,
    field: tl.tensor,
    position: tl.tensor,
    SIZE: tl.constexpr,
    TYPE: tl.constexpr,
) -> None:
    head, d = tl.program_id(1), tl.arange(0, triton.next_power_of_2(SIZE))
    own = tl.load(x + head * strides[0] + tl.program_id(0).to(tl.int64) * strides[1] + d, d < SIZE)
    tl.store(_in_pages(page, field, head, position, SIZE, TYPE) + d, own.to(TYPE), d < SIZE)


_TABLES = ["pages", "tables", "bounds", "starts", "ends"]  # slices of one upload
_FIELDS = ["key_field", "value_field"]


@triton.jit(do_not_specialize=_FIELDS, do_not_specialize_on_alignment=["pages", "tables", "ends"])
def store(
    keys: tl.tensor,
    values: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    pages: tl.tensor,
    tables: tl.tensor,
    ends: tl.tensor,
    key_field: tl.tensor,
    value_field: tl.tensor,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TYPE: tl.constexpr,
) -> None:
    """A token's keys and values go to the last position that it sees. The grid is [T, heads]."""
    position = tl.load(ends + tl.program_id(0)) - 1
    page = tl.load(pages + tl.load(tables + tl.program_id(0)) + position // PAGE)
    _store(keys, key_strides, page, key_field, position, KEY, TYPE)
    _store(values, value_strides, page, value_field, position, VALUE, TYPE)


@triton.jit
def _load_rows(rows: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Padded with zeros, to a width that `tl.dot` takes."""
    d = tl.arange(0, max(16, triton.next_power_of_2(SIZE)))[None, :]
    return tl.load(rows[:, None] + d, wanted[:, None] & (d < SIZE), 0.0)


@triton.jit
def _exact_scores(
    queries: tl.tensor, keys: tl.tensor, is_stored: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """Without tensor cores, whole rows would not fit in the registers."""
    scores = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
    for first in range(0, SIZE, 32):
        d = first + tl.arange(0, 32)[None, :]
        q = tl.load(queries[:, None] + d, d < SIZE, 0.0)
        k = tl.load(keys[:, None] + d, is_stored[:, None] & (d < SIZE), 0.0).to(tl.float32)
        scores = tl.dot(q, k.T, scores, input_precision="ieee")
    return scores


@triton.jit
def _load_queries(
    rows: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, MATH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """And the factor that was taken out of each, so that float16 holds it."""
    q = _load_rows(rows, wanted, SIZE)
    factor = tl.maximum(tl.max(tl.abs(q), 1, keep_dims=True) / 1024, 1.0)
    return (q / factor).to(MATH), factor


@triton.jit(
    do_not_specialize=[*_FIELDS, "choice_stride", "chosen_stride", "first_sequence", "splits"],
    do_not_specialize_on_alignment=_TABLES,
)
def attend(
    queries: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    chosen: tl.tensor,
    pages: tl.tensor,
    tables: tl.tensor,
    bounds: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    key_field: tl.tensor,
    value_field: tl.tensor,
    choice_stride: tl.tensor,
    chosen_stride: tl.tensor,
    first_sequence: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    LATENT: tl.constexpr,
    TYPE: tl.constexpr,
    MATH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A running softmax, on a grid of [tiles * splits, sequences, KV heads]. A tile has ROWS of a
    sequence's [tokens, GROUP] queries, which share their keys, and a split has a part of what they
    see. `out` is [T, heads, splits, D], and `log_sums` has each part's weight.

    In LATENT pages, a key is both fields side by side, and a value is the first."""
    WIDTH: tl.constexpr = KEY if LATENT else VALUE
    sequence, kv_head = first_sequence + tl.program_id(1), tl.program_id(2)
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    first = tl.load(bounds + sequence).to(tl.int32)
    count = (tl.load(bounds + sequence + 1).to(tl.int32) - first) * GROUP
    if tile * ROWS < count:
        row = tl.minimum(tile * ROWS + tl.arange(0, ROWS), count - 1)
        is_real = tile * ROWS + tl.arange(0, ROWS) < count
        token, head = first + row // GROUP, kv_head * GROUP + row % GROUP
        own = token.to(tl.int64) * tl.num_programs(2) * GROUP + head
        query = queries + own * (KEY + VALUE * LATENT)
        q, factor = _load_queries(query, is_real, KEY, MATH)
        if LATENT:
            rotary, rotary_factor = _load_queries(query + KEY, is_real, VALUE, MATH)
        start, end = tl.load(starts + token).to(tl.int32), tl.load(ends + token).to(tl.int32)
        each = tl.cdiv(tl.max(end) - tl.min(start), splits * BLOCK) * BLOCK
        begin = tl.min(start) + split * each
        stop = tl.minimum(begin + each, tl.max(end))
        pages += tl.load(tables + first)

        top, weight = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
        if sinks is not None:
            top = tl.where(split == 0, tl.maximum(tl.load(sinks + head), top), top)
            weight += (split == 0).to(tl.float32)
        total = tl.zeros((ROWS, max(16, triton.next_power_of_2(WIDTH))), tl.float32)
        for block in range(begin, stop, BLOCK):
            at = block + tl.arange(0, BLOCK)
            page = tl.load(pages + at // PAGE, at < stop, 0)
            key = _in_pages(page, key_field, kv_head, at, KEY, TYPE)
            value = _in_pages(page, value_field, kv_head, at, VALUE, TYPE)
            k, v = _load_rows(key, at < stop, KEY), _load_rows(value, at < stop, VALUE)
            if tl.float32 == MATH:
                scores = _exact_scores(query, key, at < stop, KEY) * scale
                if LATENT:
                    scores += _exact_scores(query + KEY, value, at < stop, VALUE) * scale
            else:
                scores = tl.dot(q, k.T) * (factor * scale)
                if LATENT:
                    scores += tl.dot(rotary, v.T) * (rotary_factor * scale)
            if softcap is not None:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
            is_seen = (start[:, None] <= at[None, :]) & (at[None, :] < end[:, None])
            if chosen is not None:
                marks = chosen + kv_head * choice_stride + token.to(tl.int64) * chosen_stride
                is_seen &= tl.load(marks[:, None] + at[None, :], is_seen, 0) > 0
            scores = tl.where(is_seen, scores, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            probs, kept = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
            weight, top = weight * kept + tl.sum(probs, 1), higher
            seen, total = (k if LATENT else v).to(MATH), total * kept[:, None]
            total = tl.dot(probs.to(MATH), seen, total, input_precision="ieee")
        own, d = own * splits + split, tl.arange(0, total.shape[1])[None, :]
        weight = tl.where(weight == 0, 1.0, weight)  # a split may be empty
        tl.store(
            out + own[:, None] * WIDTH + d, total / weight[:, None], is_real[:, None] & (d < WIDTH)
        )
        if splits > 1:
            tl.store(log_sums + own, top + tl.log(weight), is_real)


@triton.jit(do_not_specialize=["splits"])
def join_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """On a grid of [T * heads, WIDTH / STEP]."""
    own, split = tl.program_id(0), tl.arange(0, MOST_SPLITS)
    at, d = own * splits + split, tl.program_id(1) * STEP + tl.arange(0, STEP)
    logs = tl.load(log_sums + at, split < splits, -float("inf"))
    shares = tl.exp(logs - tl.max(logs))
    inside = (split < splits)[:, None] & (d < WIDTH)[None, :]
    each = tl.load(parts + at[:, None] * WIDTH + d[None, :], inside, 0.0)
    tl.store(out + own * WIDTH + d, tl.sum(each * shares[:, None], 0) / tl.sum(shares), d < WIDTH)
