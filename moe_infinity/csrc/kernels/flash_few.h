/* Attention's two products for a few queries, as in decoding. Memory is the limit, so keys and values
 * go from their pages straight into the multiply. */
#include "ops/attention.h"

enum {
    MOST_DIRECT = 16,                /* queries */
    DIRECT = LANES == 16 ? 4 : 2,    /* of them at a time, by four positions or four vectors */
};

INLINE int are_few(const attention *a, int64_t rows) {
    int is_plain = a->keys.type == a->values.type && !a->shared_keys.width;
    return rows <= MOST_DIRECT && is_plain && a->keys.width % LANES == 0 && a->values.width % (4 * LANES) == 0;
}

/* The page after `at`'s by a BLOCK, spread over so many calls of `prefetch`. It may be the next task's. */
INLINE lookahead later_page(const attention_task *t, const pages *p, int64_t at, uint32_t calls) {
    int64_t last = t->metadata->ends[t->first_token + t->tokens - 1] - 1, page = t->table[MIN(at + BLOCK, last) / PAGE];
    uint32_t size = PAGE * p->position_stride;
    return (lookahead){(uintptr_t)position_in(p, page, p->heads > 1 ? t->head : 0, 0), (size + calls - 1) / calls};
}

/* That four vectors of floats are widened from. */
INLINE int lines_in_four(int type) { return ceil_div(4 * LANES * (type == F32 ? 4 : 2), LINE); }

INLINE void score_page(int type, int rows, const pages *p, const uint8_t *keys, const input *queries, float *scores,
                       lookahead *ahead) {
    const int64_t stride = p->position_stride, width = p->width, lines = lines_in_four(type);
    for (int at = 0; at < PAGE; at += 4, keys += 4 * stride) {
        vec acc[DIRECT][4] = {{{0}}};
        for (int64_t col = 0; col < width; col += LANES) {
            vec own[4];
            UNROLL for (int line = 0; line < lines; line++) prefetch(ahead);
            UNROLL for (int i = 0; i < 4; i++) own[i] = widen(type, keys + i * stride, col);
            UNROLL for (int r = 0; r < rows; r++) {
                vec query = load(queries[r].as[FLOATS] + 4 * col);
                UNROLL for (int i = 0; i < 4; i++) acc[r][i] = madd(own[i], query, acc[r][i]);
            }
        }
        UNROLL for (int r = 0; r < rows; r++) {
            quad four = sums(acc[r][0], acc[r][1], acc[r][2], acc[r][3]);
            memcpy(scores + r * BLOCK + at, &four, sizeof four);
        }
    }
}

/* Four vectors of columns, of so many positions. */
INLINE void mix_page(int type, int rows, const pages *p, const uint8_t *values, int64_t count, const float *probs,
                     float *results, int64_t stride, lookahead *ahead) {
    const int lines = lines_in_four(type);
    vec acc[DIRECT][4];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < 4; j++) acc[r][j] = load(results + r * stride + j * LANES);
    for (int64_t i = 0; i < count; i++, values += p->position_stride) {
        UNROLL for (int line = 0; line < lines; line++) prefetch(ahead);
        UNROLL for (int j = 0; j < 4; j++) {
            vec own = widen(type, values, j * LANES);
            UNROLL for (int r = 0; r < rows; r++) acc[r][j] = madd(own, splat(probs[r * BLOCK + i]), acc[r][j]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < 4; j++) store(results + r * stride + j * LANES, acc[r][j]);
}

/* Calls f(n, first) so as to cover the rows, with each n a constant. */
#define EACH_DIRECT(rows, f)                                                                       \
    for (int64_t first = 0; first < (rows); first += DIRECT) {                                     \
        if ((rows) - first >= DIRECT) f(DIRECT, first);                                            \
        else if (DIRECT > 2 && (rows) - first == 3) f(3, first);                                   \
        else if (DIRECT > 2 && (rows) - first == 2) f(2, first);                                   \
        else f(1, first);                                                                          \
    }

INLINE uint32_t prefetches_in_a_page(int type, const pages *p, int64_t rows) {
    return MAX(1, ceil_div(rows, DIRECT) * PAGE * p->width / (4 * LANES) * lines_in_four(type));
}

/* Positions outside the task get any scores. */
INLINE void score_as(int type, const attention_task *t, int64_t begin, const input *queries, int64_t rows,
                     float *scores) {
    const pages *p = &t->attention->keys;
    for (int64_t at = begin; at < MIN(begin + BLOCK, t->end); at += PAGE, scores += PAGE) {
        const uint8_t *keys = place_of(t, p, at, 0);
        lookahead ahead = later_page(t, p, at, prefetches_in_a_page(type, p, rows));
#define SCORE_PAGE(n, first) score_page(type, n, p, keys, queries + first, scores + first * BLOCK, &ahead)
        EACH_DIRECT(rows, SCORE_PAGE)
    }
}

/* The rows' probabilities follow one another. */
INLINE void mix_as(int type, const attention_task *t, int64_t begin, const input *probs, int64_t rows, float *results) {
    const pages *p = &t->attention->values;
    const int64_t stride = result_stride(t->attention);
    for (int64_t page = begin; rows && page < MIN(begin + BLOCK, t->end); page += PAGE) {
        int64_t at = MAX(page, t->begin), count = MIN(page + PAGE, t->end) - at;
        const float *own = (const float *)probs->as[FLOATS] + (at - begin);
        lookahead ahead = later_page(t, p, page, prefetches_in_a_page(type, p, rows));
        for (int64_t col = 0; col < p->width; col += 4 * LANES) {
            const uint8_t *values = place_of(t, p, at, col);
#define MIX_PAGE(n, first) \
    mix_page(type, n, p, values, count, own + first * BLOCK, results + first * stride + col, stride, &ahead)
            EACH_DIRECT(rows, MIX_PAGE)
        }
    }
}

#define FOR_EACH_TYPE(name, as)                                                                    \
    static void name(const attention_task *t, int64_t at, const input *x, int64_t rows, float *to) { \
        if (t->attention->keys.type == F16) as(F16, t, at, x, rows, to);                           \
        else if (t->attention->keys.type == BF16) as(BF16, t, at, x, rows, to);                    \
        else as(F32, t, at, x, rows, to);                                                          \
    }
FOR_EACH_TYPE(score_directly, score_as)
FOR_EACH_TYPE(mix_directly, mix_as)
