/* A few tokens times an integer encoding. Memory is the limit, so each token reads the quants straight
 * from their strip. */
#include "dot.h"

enum { FEW = 3 };

/* Tokens, past which it pays to unpack the quants once for all of them. */
INLINE int64_t most_few(int64_t encoding) {
    if (encoding == Q8_0 || (encoding == INT8 && LANES == 16)) return FEW;
    return LANES == 16 && is_super(encoding) && !has_grid(encoding) ? 2 : 1;
}

/* Encodings with smaller blocks lose more to the added instructions than they gain. */
INLINE int repeats_prefetches(int encoding) {
    return encoding == INT8 || encoding == Q8_0 || layouts[encoding].size >= layouts[IQ4_XS].size;
}

/* Token t of so many from `first`. If they have RESTs, each is multiplied as one more token, after them. */
INLINE const token_block *blocks_of(const product *p, int64_t first, int64_t tokens, int64_t t) {
    return (const token_block *)(t < tokens ? p->x[first + t].as[p->format] : p->x[first + t - tokens].as[REST]);
}

/* Vectors of a strip that share each word of the token. Looking weights up leaves no registers for two. */
INLINE int together(int encoding) { return STRIP_VECS > 1 && !has_grid(encoding) ? 2 : 1; }
#define EACH_TOGETHER UNROLL for (int j = 0; j < count; j++)

/* The tokens share the prefetching, so that memory is busy throughout. */
typedef struct {
    read_ahead stream;
    int64_t interleaved, step;
} pace;

INLINE int64_t steps_in_span(int encoding) { return SUPER / 32 * STRIP_VECS / together(encoding); }

/* After each 32 columns of those vectors. */
INLINE void keep_pace(int encoding, pace *ahead) {
    read_ahead here = ahead->stream;
    if (ahead->interleaved) prefetch_bytes(&here, left_to_prefetch(encoding, 1) / steps_in_span(encoding));
    else prefetch_bytes(&here, left_to_prefetch(encoding, 0) / steps_in_span(encoding));
    ahead->stream.at += ahead->step;
}

INLINE void add_super_block(int encoding, vec *y, const span *s, int part, const token_block *x, pace *ahead) {
    const summing how = summing_of(encoding);
    const int count = together(encoding);
    const uint8_t *start = s->blocks + part * sizeof(vec);
    block b[2];
    ivec total[2] = {{0}}, sums[2];
    bytes scales[2];
    grid_indices indices;
    store_indices(encoding, block_of(encoding, s, part, 0), &indices);
    OPAQUE(x);
    UNROLL for (int g = 0; g < SUPER / 32; g++) {
        looked_up found;
        if (LANES < 16) OPAQUE(start); /* loading a word again is cheaper than spilling it */
        EACH_TOGETHER b[j] = block_of(encoding, s, part + j, 0), b[j].words = start + j * sizeof(vec);
        if (has_grid(encoding)) found = look_up(encoding, *b, g, &indices);
        keep_pace(encoding, ahead);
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
                             pace *ahead) {
    const summing how = summing_of(encoding);
    const int count = together(encoding);
    for (uint64_t g = 0; g < (uint64_t)n / 32; g++) {
        ivec total[2] = {{0}}, sums[2];
        keep_pace(encoding, ahead);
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

INLINE void add_span(int encoding, vec *sums, const span *s, int64_t n, const token_block *x, pace *ahead) {
    const int count = together(encoding);
    if (most_few(encoding) > 1) OPAQUE(s); /* or its words are loaded once for all tokens, and spilled */
    for (int part = 0; part < STRIP_VECS; part += count) {
        if (count < STRIP_VECS) OPAQUE(part); /* unrolled, it is too much code */
        vec y[2];
        EACH_TOGETHER y[j] = sums[part + j];
        if (is_super(encoding)) add_super_block(encoding, y, s, part, x, ahead);
        else add_small_blocks(encoding, y, s, part, n, x, ahead);
        EACH_TOGETHER sums[part + j] = y[j];
    }
}

INLINE void multiply_few_as(int encoding, const product *p, int64_t begin, int64_t end) {
    const matrix m = *p->weights; /* a copy that no store can alias */
    const int64_t count = most_few(encoding) > 1 ? p->tokens << takes_rest(&m) : 1;
    const int64_t tokens = MIN(count, p->tokens), left = left_to_prefetch(encoding, m.interleaved);
    const token_block *x[FEW];
    for (int64_t t = 0; t < count; t++) x[t] = blocks_of(p, 0, tokens, t);
    const int64_t lead = QUANT_LEAD + !m.interleaved * STRIP * m.row_bytes;
    pace ahead = {read_rows(&m, begin, lead, repeats_prefetches(encoding)), m.interleaved,
                  left / (steps_in_span(encoding) * count)};
    span s;
    for (int64_t row = begin; row < end; row += STRIP) {
        vec y[FEW][STRIP_VECS] = {{{0}}};
        for (int64_t col = 0; col < m.cols; col += SUPER) {
            const int64_t n = MIN(SUPER, m.cols - col);
            open_span(encoding, &m, row, col, n, &s, &ahead.stream);
            const uintptr_t next = ahead.stream.at + left * n / SUPER; /* the steps are rounded down */
            for (int64_t t = 0; t < count; t++) add_span(encoding, y[t], &s, n, x[t] + col / SUPER, &ahead);
            ahead.stream.at = next;
        }
        for (int64_t t = 0; t < tokens; t++) {
            for (int j = 0; count > tokens && j < STRIP_VECS; j++) y[t][j] += y[tokens + t][j];
            write_outputs(p, t, row, y[t], MIN(STRIP, end - row));
        }
    }
}

#define FEW_TOKENS(name)                                                                           \
    static void multiply_few_##name(const product *p, int64_t begin, int64_t end) {                \
        multiply_few_as(name, p, begin, end);                                                      \
    }
EACH_SMALL(FEW_TOKENS) EACH_SUPER(FEW_TOKENS)

static void multiply_few(const product *p, int64_t begin, int64_t end) {
#define FEW_TOKENS_ROW(name) [name] = multiply_few_##name,
    static void (*const by_encoding[])(const product *, int64_t, int64_t) = {
        EACH_SMALL(FEW_TOKENS_ROW) EACH_SUPER(FEW_TOKENS_ROW)};
    by_encoding[p->weights->encoding](p, begin, end);
}
