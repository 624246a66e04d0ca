/* One token times an integer encoding. Memory is the limit. */
#include "dot.h"

/* Vectors of a strip that share each word of the token. Looking weights up leaves no registers for two. */
INLINE int together(int encoding) { return STRIP_VECS > 1 && !has_grid(encoding) ? 2 : 1; }
#define EACH_TOGETHER UNROLL for (int j = 0; j < count; j++)

/* After each 32 columns of those. */
INLINE void keep_pace(int encoding, int interleaved, read_ahead *ahead) {
    const int64_t calls = 8 * STRIP_VECS / together(encoding);
    if (interleaved) prefetch_bytes(ahead, left_to_prefetch(encoding, 1) / calls);
    else prefetch_bytes(ahead, left_to_prefetch(encoding, 0) / calls);
}

INLINE void add_super_block(int encoding, vec *y, const span *s, int part, const token_block *x, int interleaved,
                            read_ahead *ahead) {
    const summing how = summing_of(encoding);
    const int count = together(encoding);
    const uint8_t *start = s->blocks + part * sizeof(vec);
    block b[2];
    ivec total[2] = {{0}}, sums[2];
    bytes scales[2];
    uint16_t indices[4][2 * LANES] ALIGNED;
    OPAQUE(x);
    UNROLL for (int g = 0; g < SUPER / 32; g++) {
        looked_up found;
        if (LANES < 16) OPAQUE(start); /* loading a word again is cheaper than spilling it */
        EACH_TOGETHER b[j] = block_of(encoding, s, part + j, 0), b[j].words = start + j * sizeof(vec);
        if (has_grid(encoding)) found = look_up(encoding, *b, g, indices);
        keep_pace(encoding, interleaved, ahead);
        UNROLL for (int k = 0; k < 8; k++) {
            const int col = 32 * g + 4 * k, group = col / how.group;
            EACH_TOGETHER {
                if (col % (4 * how.group) == 0) scales[j] = super_scales(encoding, b[j], group / 4);
                bytes quants = super_quants(encoding, b[j], &found, g, k);
                sums[j] = settled(dot_step(how, k % how.steps ? sums[j] : (ivec){0}, quants, x->quants + col));
                if ((k + 1) % how.steps == 0)
                    total[j] = settled(add_times(total[j], sums[j], small_scale_at(scales[j], group % 4)));
            }
        }
    }
    EACH_TOGETHER {
        ivec mins = {0};
        UNROLL for (int pair = 0; pair < SUPER / 2 / how.group; pair++)
            mins = dot_shorts(mins, super_mins(encoding, b[j], pair / 2, pair % 2), sums_of_two(how, x, pair));
        affine d = super_d(encoding, b[j]);
        y[j] = add_super(how, y[j], total[j], mins, d.scale, d.offset, x);
    }
}

INLINE void add_small_blocks(int encoding, vec *y, const span *s, int part, int64_t n, const token_block *x,
                             int interleaved, read_ahead *ahead) {
    const summing how = summing_of(encoding);
    const int count = together(encoding);
    for (uint64_t g = 0; g < (uint64_t)n / 32; g++) {
        ivec total[2] = {{0}}, sums[2];
        keep_pace(encoding, interleaved, ahead);
        UNROLL for (int k = 0; k < 8; k++) {
            EACH_TOGETHER {
                block b = block_of(encoding, s, part + j, g);
                bytes quants = small_quants(encoding, b, g, k);
                ivec before = k % how.steps ? sums[j] : (ivec){0};
                sums[j] = settled(dot_step(how, before, quants, x->quants + 32 * g + 4 * k));
                if ((k + 1) % how.steps == 0) total[j] = settled(add_whole(total[j], sums[j]));
                if (4 * (k + 1) % how.group) continue;
                uint64_t group = g * (32 / how.group) + 4 * k / how.group;
                affine own = small_scale(encoding, s, b, part + j, group);
                y[j] = add_small(how, y[j], total[j], own.scale, own.offset, x, group), total[j] = (ivec){0};
            }
        }
    }
}

INLINE void multiply_one_as(int encoding, const product *p, int64_t begin, int64_t end) {
    const matrix m = *p->weights; /* a copy that no store can alias */
    read_ahead ahead = read_rows(&m, begin, QUANT_LEAD + !m.interleaved * STRIP * m.row_bytes);
    span s;
    for (int64_t row = begin; row < end; row += STRIP) {
        const token_block *x = (const token_block *)p->x->as[p->format];
        vec y[STRIP_VECS] = {{0}};
        for (int64_t col = 0; col < m.cols; col += SUPER, x++) {
            int64_t n = MIN(SUPER, m.cols - col);
            open_span(encoding, &m, row, col, n, &s, &ahead);
            for (int part = 0; part < STRIP_VECS; part += together(encoding)) {
                if (together(encoding) < STRIP_VECS) OPAQUE(part); /* unrolled, it is too much code */
                if (is_super(encoding)) add_super_block(encoding, y + part, &s, part, x, m.interleaved, &ahead);
                else add_small_blocks(encoding, y + part, &s, part, n, x, m.interleaved, &ahead);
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
