/* One token times an integer encoding. Memory is the limit. */
#include "dot.h"

enum { ONE_LEAD = 4096 }; /* bytes that prefetching runs ahead of what is being read */

/* After each 32 columns of each vector of a strip. */
INLINE void keep_pace(int encoding, int interleaved, read_ahead *ahead) {
    if (interleaved) prefetch_bytes(ahead, left_to_prefetch(encoding, 1) / STRIP_VECS / 8);
    else prefetch_bytes(ahead, left_to_prefetch(encoding, 0) / STRIP_VECS / 8);
}

INLINE vec add_super_block(int encoding, vec y, block b, const token_block *x, int interleaved, read_ahead *ahead) {
    const summing how = summing_of(encoding);
    ivec total = {0}, mins = {0};
    UNROLL for (int g = 0; g < SUPER / 32; g++) {
        looked_up found;
        if (has_grid(encoding)) found = look_up(encoding, b, g);
        keep_pace(encoding, interleaved, ahead);
        ivec sums = {0};
        UNROLL for (int k = 0; k < 8; k++) {
            const int col = 32 * g + 4 * k, group = col / how.group;
            sums = dot_step(how, sums, super_quants(encoding, b, &found, g, k), x->quants + col);
            if ((k + 1) % how.steps) continue;
            total = add_times(total, sums, small_scale_at(super_scales(encoding, b, group / 4), group % 4));
            sums = (ivec){0};
        }
        total = settled(total);
    }
    UNROLL for (int pair = 0; pair < SUPER / 2 / how.group; pair++)
        mins = dot_shorts(mins, super_mins(encoding, b, pair / 2, pair % 2), sums_of_two(how, x, pair));
    affine d = super_d(encoding, b);
    return add_super(how, y, total, mins, d.scale, d.offset, x);
}

INLINE vec add_small_blocks(int encoding, vec y, const span *s, int part, int64_t n, const token_block *x,
                            int interleaved, read_ahead *ahead) {
    const summing how = summing_of(encoding);
    for (uint64_t g = 0; g < (uint64_t)n / 32; g++) {
        block b = block_of(encoding, s, part, g);
        ivec total = {0}, sums = {0};
        keep_pace(encoding, interleaved, ahead);
        UNROLL for (int k = 0; k < 8; k++) {
            sums = dot_step(how, sums, small_quants(encoding, b, g, k), x->quants + 32 * g + 4 * k);
            if ((k + 1) % how.steps == 0) total = add_whole(total, sums), sums = (ivec){0};
            if (4 * (k + 1) % how.group) continue;
            uint64_t group = g * (32 / how.group) + 4 * k / how.group;
            affine own = small_scale(encoding, s, b, part, group);
            y = add_small(how, y, total, own.scale, own.offset, x, group), total = (ivec){0};
        }
    }
    return y;
}

INLINE void multiply_one_as(int encoding, const product *p, int64_t begin, int64_t end) {
    const matrix m = *p->weights; /* a copy that no store can alias */
    read_ahead ahead = read_rows(&m, begin, ONE_LEAD + !m.interleaved * STRIP * m.row_bytes);
    span s;
    for (int64_t row = begin; row < end; row += STRIP) {
        const token_block *x = (const token_block *)p->x->as[p->format];
        vec y[STRIP_VECS] = {{0}};
        for (int64_t col = 0; col < m.cols; col += SUPER, x++) {
            int64_t n = MIN(SUPER, m.cols - col);
            open_span(encoding, &m, row, col, n, &s, &ahead);
            _Pragma("GCC unroll 1") for (int part = 0; part < STRIP_VECS; part++) {
                if (is_super(encoding)) y[part] = add_super_block(encoding, y[part], block_of(encoding, &s, part, 0), x, m.interleaved, &ahead);
                else y[part] = add_small_blocks(encoding, y[part], &s, part, n, x, m.interleaved, &ahead);
            }
        }
        write_outputs(p, 0, row, y, MIN(STRIP, end - row));
    }
}

#define ONE_TOKEN(name)                                                                            \
    static void multiply_one_##name(const product *p, int64_t begin, int64_t end) {                \
        multiply_one_as(name, p, begin, end);                                                      \
    }
EACH_SMALL(ONE_TOKEN) EACH_SUPER(ONE_TOKEN)

static void multiply_one(const product *p, int64_t begin, int64_t end) {
#define ONE_TOKEN_ROW(name) [name] = multiply_one_##name,
    static void (*const by_encoding[])(const product *, int64_t, int64_t) = {
        EACH_SMALL(ONE_TOKEN_ROW) EACH_SUPER(ONE_TOKEN_ROW)};
    by_encoding[p->weights->encoding](p, begin, end);
}
