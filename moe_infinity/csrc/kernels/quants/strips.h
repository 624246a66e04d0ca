/* A strip is STRIP rows, interleaved block by block: each word of a block for all of them, and then
 * their heads. So a vector has the same word of several rows. Unpacking it takes only shifts and
 * masks, and no output is a sum across lanes.
 *
 * Dense weights are interleaved once, at load. Others are, in L1, SUPER columns at a time. */
#pragma once

#include "layouts.h"

enum {
    STRIP_VECS = STRIP / LANES,
    STRIP_WORD = 4 * STRIP, /* bytes */
    MOST_STORED = 272,      /* bytes in SUPER weights */
};

enum { QUANT_LEAD = 4096 }; /* bytes that prefetching runs ahead of what is being read */

/* What is prefetched, up to `end`. Memory is fastest when it is asked in order, and evenly.
 *
 * A Zen 5 seems to drop prefetches while memory is busy. Asking for each line again, at other leads,
 * gains it up to a fifth. */
typedef struct {
    uintptr_t at, end;
    int repeats;
} read_ahead;

/* Into L1. With L2 as the target, one token is up to a third slower on a Zen 5. */
INLINE void prefetch_bytes(read_ahead *ahead, int64_t size) {
    if (ahead->at < ahead->end) {
        UNROLL for (int64_t i = 0; i < size; i += LINE) {
            if (ahead->repeats) __builtin_prefetch((const void *)(ahead->at + i + QUANT_LEAD));
            __builtin_prefetch((const void *)(ahead->at + i));
            if (ahead->repeats && LANES == 16) __builtin_prefetch((const void *)(ahead->at + i - QUANT_LEAD / 2));
        }
    }
    ahead->at += size;
}

/* From `row`, starting with `lead` bytes. It goes on past a thread's run, as its next one follows. */
INLINE read_ahead read_rows(const matrix *m, int64_t row, int64_t lead, int repeats) {
    const volatile uint8_t *start = m->data + row * m->row_bytes;
    const int64_t size = (m->rows - row) * m->row_bytes;
    for (int64_t i = 0; i < MIN(lead, size); i += LINE) {
        __builtin_prefetch((const void *)(start + i));
        if (i >= QUANT_LEAD / 2) (void)start[i - QUANT_LEAD / 2]; /* waiting for it holds the prefetches back */
    }
    return (read_ahead){(uintptr_t)start + lead, (uintptr_t)start + size, repeats};
}

/* Four words of each of LANES rows; or eight, where that takes fewer loads. Rows [4i, 4i + 4) are at
 * from[i] plus the `steps`. */
INLINE void interleave_chunk(int words, const uint8_t *const *from, const int64_t *steps, int64_t at, uint8_t *to) {
    vec in[2][4], out[2][4];
#if LANES == 16
    if (words == 8) {
        UNROLL for (int half = 0; half < 2; half++) {
            UNROLL for (int i = 0; i < 4; i++)
                in[half][i] = two_halves(from[2 * half] + steps[i] + at, from[2 * half + 1] + steps[i] + at);
            transpose_quads(in[half], out[half]);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            store((float *)(to + i * STRIP_WORD), even_quads(out[0][i], out[1][i]));
            store((float *)(to + (4 + i) * STRIP_WORD), odd_quads(out[0][i], out[1][i]));
        }
        return;
    }
#endif
    UNROLL for (int done = 0; done < words; done += 4) {
        UNROLL for (int i = 0; i < 4; i++) in[0][i] = quads_at(from, steps[i] + at + 4 * done);
        transpose_quads(in[0], out[0]);
        UNROLL for (int i = 0; i < 4; i++) store((float *)(to + (done + i) * STRIP_WORD), out[0][i]);
    }
}

/* `size` bytes of each row, in whole words and at least 16. Half as many are prefetched. */
INLINE void interleave_words(const uint8_t *rows, int64_t stride, int64_t size, uint8_t *restrict to,
                             read_ahead *ahead) {
    int64_t steps[4] = {0, stride, 2 * stride, 3 * stride};
    OPAQUE(steps[3]);
    _Pragma("GCC unroll 1") for (int part = 0; part < STRIP_VECS; part++) {
        const uint8_t *from[LANES / 4];
        uint8_t *next = to + part * sizeof(vec);
        UNROLL for (int i = 0; i < LANES / 4; i++) from[i] = rows + (part * LANES + 4 * i) * stride;
        _Pragma("GCC unroll 1") for (int64_t left = size; left >= 32; left -= 32, next += 8 * STRIP_WORD) {
            UNROLL for (int i = 0; i < LANES / 4; i++) OPAQUE(from[i]);
            prefetch_bytes(ahead, 4 * sizeof(vec));
            interleave_chunk(8, from, steps, 0, next);
            UNROLL for (int i = 0; i < LANES / 4; i++) from[i] += 32;
        }
        const int64_t rest = size % 32, words = rest > 16 ? 8 : 4, back = rest - 4 * words;
        if (!rest) continue;
        prefetch_bytes(ahead, words / 2 * sizeof(vec));
        if (size > 16 && size < 32) {
            interleave_chunk(4, from, steps, 0, next);
            interleave_chunk(4, from, steps, size - 16, next + (size - 16) * STRIP);
        } else {
            interleave_chunk(words, from, steps, back, next + back * STRIP); /* it overlaps the chunk before */
        }
    }
}

INLINE void interleave_blocks(int encoding, const uint8_t *rows, int64_t stride, int64_t blocks,
                              uint8_t *restrict to, read_ahead *ahead) {
    const layout l = layouts[encoding];
    const int words = l.size - l.head;
    if (!l.head) return interleave_words(rows, stride, blocks * l.size, to, ahead);
    for (; blocks > 0; blocks--, rows += l.size, to += STRIP * l.size) {
        const uint8_t *head = rows + l.head_at;
        UNROLL for (int r = 0; r < STRIP; r++, head += stride) {
            OPAQUE(head);
            memcpy(to + STRIP * words + r * l.head, head, l.head);
        }
        interleave_words(rows + (l.head_at ? 0 : l.head), stride, words, to, ahead);
    }
}

/* Up to SUPER columns of a strip. */
typedef struct {
    const uint8_t *blocks;
    const uint8_t *grid;                     /* or one scale for the whole matrix */
    float scales[SUPER / 16][STRIP] ALIGNED; /* if they are stored apart */
    uint8_t copy[STRIP * MOST_STORED];
} span;

/* For the end of a matrix: `size` bytes of so many rows, with zeros around them. */
static const uint8_t *padded(const uint8_t *rows, int64_t stride, int64_t count, int64_t size,
                             uint8_t (*to)[MOST_STORED]) {
    memset(to, 0, STRIP * sizeof *to);
    for (int64_t r = 0; r < MIN(count, STRIP); r++) memcpy(to[r], rows + r * stride, size);
    return *to;
}

INLINE vec from_e8m0(uvec exponents) {
    return choose(exponents == 0, splat(0x1p-127f), (vec)(exponents << 23));
}

/* Scale i of interleaved ones. */
INLINE vec scale_at(int64_t type, const uint8_t *words, uint32_t i) {
    uint32_t at = i * (type == F32 ? 4 : type == BF16 || type == F16 ? 2 : 1);
    uvec low = (uvec)load(words + at / 4 * STRIP_WORD) >> at % 4 * 8;
    switch (type) {
    case F32: return (vec)low;
    case BF16: return (vec)(low << 16);
    case F16: return from_halves(low);
    case FP8: return from_halves((low & 0x80) << 8 | (low & 0x7f) << 7) * 0x1p8f;
    default: return from_e8m0(low & 255);
    }
}

INLINE void read_scales(int encoding, const matrix *m, int64_t row, int64_t col, int64_t n, span *to) {
    const int group = layouts[encoding].group;
    const int64_t type = encoding == UINT4 ? m->scale_type : encoding == MXFP4 ? E8M0 : encoding == NVFP4 ? FP8 : BF16;
    const uint32_t shared = encoding == UINT4 ? m->scale_cols : group, first = (uint32_t)col / shared;
    const int width = type == F32 ? 4 : type == BF16 || type == F16 ? 2 : 1;
    int64_t stride = (uint32_t)m->cols / shared * width, size = ((uint32_t)(col + n - 1) / shared - first + 1) * width;
    const uint8_t *rows = m->scales + row * stride + first * width;
    uint8_t words[8 * STRIP_WORD] ALIGNED, spare[STRIP][MOST_STORED];
    uintptr_t later = (uintptr_t)m->scales + (row + 2 * STRIP) * stride + STRIP * first * width;
    for (int64_t i = 0; i < STRIP * size; i += LINE) __builtin_prefetch((const void *)(later + i));
    if ((m->rows - row - STRIP) * stride < 16)
        rows = padded(rows, stride, m->rows - row, size, spare), stride = sizeof *spare;
    interleave_words(rows, stride, round_up(size, 16), words, &(read_ahead){0});
    float factor = encoding == MXFP4 || encoding == NVFP4 ? 0.5f : 1; /* FP4's quants are doubled */
    if (encoding == NVFP4) factor *= m->zero_offset ? 1 / float_at(F32, m->zeros, 0) : float_at(F32, m->zeros, 0);
    UNROLL for (uint32_t g = 0; g < SUPER / group; g++) {
        uint32_t own = encoding == UINT4 ? (uint32_t)(col + MIN(g * group, n - 1)) / shared - first : g;
        UNROLL for (int i = 0; i < STRIP; i += LANES)
            store(to->scales[g] + i, scale_at(type, words + 4 * i, own) * factor);
    }
}

/* n columns from `col`, a multiple of SUPER, of the strip at `row`. */
INLINE void open_span(int encoding, const matrix *m, int64_t row, int64_t col, int64_t n, span *to, read_ahead *ahead) {
    const uint8_t *rows = m->data + row * m->row_bytes;
    int64_t stride = m->row_bytes, skipped = stored_bytes(encoding, col);
    to->grid = m->scales;
    if (has_scales_apart(encoding)) read_scales(encoding, m, row, col, n, to);
    to->blocks = m->interleaved ? rows + STRIP * skipped : to->copy;
    if (m->interleaved) return;
    uint8_t spare[STRIP][MOST_STORED];
    rows += skipped;
    if (row + STRIP > m->rows)
        rows = padded(rows, stride, m->rows - row, stored_bytes(encoding, n), spare), stride = sizeof *spare;
    interleave_blocks(encoding, rows, stride, is_super(encoding) ? 1 : n / layouts[encoding].weights, to->copy, ahead);
}

/* What `open_span` leaves to others to prefetch, of a whole span's bytes. */
INLINE int64_t left_to_prefetch(int64_t encoding, int64_t interleaved) {
    const layout l = layouts[encoding];
    int64_t size = stored_bytes(encoding, SUPER);
    int64_t transposed = l.head ? SUPER / l.weights * round_up(l.size - l.head, 16) : round_up(size, 16);
    return STRIP * (interleaved ? size : size - transposed / 2);
}

/* One block of LANES of a span's rows. */
typedef struct {
    const uint8_t *words, *heads;
    const uint8_t *grid;
} block;

/* That which has the gth 32 columns, for vector `part` of the strip. */
INLINE block block_of(int encoding, const span *s, int part, uint64_t g) {
    const layout l = layouts[encoding];
    const uint8_t *start = s->blocks + STRIP * stored_bytes(encoding, 32 * g);
    return (block){start + part * sizeof(vec), start + STRIP * (l.size - l.head) + part * LANES * l.head, s->grid};
}

INLINE uvec word(block b, int index) { return (uvec)load(b.words + index * STRIP_WORD); }

/* Bits [from, from + width) of each byte, moved to bit `to`. */
INLINE bytes field(uvec v, int from, int width, int to) {
    return (bytes)((from > to ? v >> (from - to) : v << (to - from)) & (((1u << width) - 1) << to) * 0x01010101);
}

/* The four lowest fields of each word, in a byte each. */
INLINE uvec four_fields(uvec v, int width) {
    uvec all = {0};
    UNROLL for (int i = 0; i < 4; i++) all |= v << (8 - width) * i & ((1u << width) - 1) << 8 * i;
    return all;
}

/* Each word becomes these four of its own bytes, the first in the lowest digits of `pattern`. */
INLINE bytes pick_bytes(uvec v, uint32_t pattern) {
    uvec index;
    UNROLL for (int i = 0; i < LANES; i++) index[i] = pattern + i % 4 * 0x04040404;
    return shuffle_bytes((bytes)v, (bytes)index);
}

/* All of a matrix, in place. `spare` has room for a strip. */
static void interleave(const matrix *m, uint8_t *spare) {
    for (int64_t row = 0; row < m->rows; row += STRIP) {
        uint8_t *strip = (uint8_t *)m->data + row * m->row_bytes;
        memcpy(spare, strip, STRIP * m->row_bytes);
        interleave_blocks((int)m->encoding, spare, m->row_bytes, m->cols / layouts[m->encoding].weights, strip,
                          &(read_ahead){0});
    }
}
