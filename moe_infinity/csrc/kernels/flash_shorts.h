/* Attention for many queries, as in flash.h, but with products of int16: twice as many at a time.
 *
 * Each query and key, and each column of a BLOCK of values, is scaled to a length of 2^15. Then no
 * dot product can overflow, and they are rounded more finely than float16 would be. Softmax is in
 * powers of two, and each BLOCK's probabilities are rounded relative to their own largest. */
#include "functions.h"
#include "ops/attention.h"

#define SHORT_LENGTH 32700.0f /* with room for rounding */
#define ROUNDER 0x1.8p23f     /* added to a float, it leaves the nearest integer in the lowest bits */
enum { PROBABILITY_BITS = 13, HALF_BLOCK = BLOCK / 2 };

INLINE vec two_shorts(vec low, vec high) { return (vec)(((uvec)low & 0xffff) | (uvec)high << 16); }

/* Columns from `col` of a row that has `width`, with zeros after those. */
INLINE vec columns_at(int type, const uint8_t *row, int64_t col, int64_t width) {
    if (col + LANES <= width) return widen(type, row, col);
    vec some = {0};
    for (int64_t i = col; i < width; i++) some[i - col] = float_at(type, row, i);
    return some;
}

INLINE vec add_squares(vec total, int type, const uint8_t *row, int64_t width) {
    for (int64_t col = 0; col < width; col += LANES) {
        vec x = columns_at(type, row, col, width);
        total = madd(x, x, total);
    }
    return total;
}

INLINE vec scale_for(vec squares) { return square_root(squares) * (1 / SHORT_LENGTH) + 1e-20f; }

/* Words from `at` of a row. Columns c and c + LANES share one. */
INLINE vec short_row(int type, const uint8_t *row, int64_t at, int64_t width, float inverse) {
    return two_shorts(madd(columns_at(type, row, 2 * at, width), splat(inverse), splat(ROUNDER)),
                      madd(columns_at(type, row, 2 * at + LANES, width), splat(inverse), splat(ROUNDER)));
}

/* Returns its scale. */
static float round_query(const attention *a, const float *query, float *to) {
    const uint8_t *own = (const uint8_t *)query;
    float scale = scale_for(splat(lane_sum(add_squares((vec){0}, F32, own, a->keys.width + a->shared_keys.width))))[0];
    for (const pages *p = &a->keys; p <= &a->shared_keys; own += 4 * p++->width)
        for (int64_t at = 0; at < short_words(p->width); at += LANES, to += LANES)
            store(to, short_row(F32, own, at, p->width, 1 / scale));
    return scale;
}

/* What a task's rows share, for one BLOCK of positions. */
typedef struct {
    float *keys;   /* [query words][BLOCK] */
    float *values; /* [columns / BLOCK][HALF_BLOCK][BLOCK]: positions i and i + HALF_BLOCK share a word */
    float *value_scales;
    vec key_scales[VECS];
} short_panels;

INLINE void prefetch_position(const attention_task *t, const pages *p, int64_t at) {
    const uint8_t *row = place_of(t, p, at, 0);
    for (int64_t i = 0; i < p->width * element_bytes(p); i += LINE) __builtin_prefetch(row + i, 0, 2);
}

/* Positions outside the task give any scores. */
INLINE void round_keys(int type, const attention_task *t, int64_t first, short_panels *to) {
    const attention *a = t->attention;
    for (int j = 0; j < VECS; j++, first += LANES) {
        vec squares[LANES] = {{0}}, lengths;
        for (const pages *p = &a->keys; p <= &a->shared_keys && p->width; p++) {
            const uint8_t *rows = place_of(t, p, first, 0);
            for (int r = 0; r < LANES; r++) {
                prefetch_position(t, p, first + BLOCK + r);
                squares[r] = add_squares(squares[r], type, rows + r * p->position_stride, p->width);
            }
        }
        UNROLL for (int r = 0; r < LANES; r += 4) {
            quad four = sums(squares[r], squares[r + 1], squares[r + 2], squares[r + 3]);
            memcpy((float *)&lengths + r, &four, sizeof four);
        }
        vec inverses = 1 / (to->key_scales[j] = scale_for(lengths));
        float *words = to->keys + j * LANES;
        for (const pages *p = &a->keys; p <= &a->shared_keys && p->width; p++) {
            const uint8_t *rows = place_of(t, p, first, 0);
            for (int64_t at = 0; at < short_words(p->width); at += LANES) {
                vec rounded[LANES], in[4], out[4];
                for (int r = 0; r < LANES; r++)
                    rounded[r] = short_row(type, rows + r * p->position_stride, at, p->width, inverses[r]);
                UNROLL for (int w = 0; w < LANES; w += 4) {
                    UNROLL for (int i = 0; i < 4; i++)
                        in[i] = gather_quads((uint8_t *)(rounded + i) + 4 * w, 4 * sizeof(vec));
                    transpose_quads(in, out);
                    UNROLL for (int i = 0; i < 4; i++, words += BLOCK) store(words, out[i]);
                }
            }
        }
    }
}

/* Positions outside the task may hold anything, so they become zeros. */
INLINE void round_values(int type, const attention_task *t, int64_t first, short_panels *to) {
    const pages *p = &t->attention->values;
    const uint8_t *rows[BLOCK];
    for (int i = 0; i < BLOCK; i++) {
        rows[i] = first + i < t->begin || first + i >= t->end ? 0 : place_of(t, p, first + i, 0);
        prefetch_position(t, p, first + BLOCK + i);
    }
    for (int64_t col = 0; col < round_up(p->width, BLOCK); col += LANES) {
        vec column[BLOCK], squares[4] = {{0}};
        for (int i = 0; i < BLOCK; i += 4) {
            UNROLL for (int j = 0; j < 4; j++) {
                vec x = column[i + j] = rows[i + j] ? columns_at(type, rows[i + j], col, p->width) : (vec){0};
                squares[j] = madd(x, x, squares[j]);
            }
        }
        vec scale = scale_for((squares[0] + squares[1]) + (squares[2] + squares[3])), inverse = 1 / scale;
        float *words = to->values + col / BLOCK * HALF_BLOCK * BLOCK + col % BLOCK;
        store(to->value_scales + col, scale);
        for (int i = 0; i < HALF_BLOCK; i++, words += BLOCK)
            store(words, two_shorts(madd(column[i], inverse, splat(ROUNDER)),
                                    madd(column[HALF_BLOCK + i], inverse, splat(ROUNDER))));
    }
}

static void round_block(const attention_task *t, int64_t first, short_panels *to) {
    int64_t type = t->attention->keys.type;
    if (type == F16) round_keys(F16, t, first, to), round_values(F16, t, first, to);
    else if (type == BF16) round_keys(BF16, t, first, to), round_values(BF16, t, first, to);
    else round_keys(F32, t, first, to), round_values(F32, t, first, to);
}

/* So many rows, `depth` words each, times WIDE vectors of a panel. */
INLINE void short_tile(int rows, const float *x, int64_t depth, const float *words, ivec to[TILE][WIDE]) {
    ivec acc[TILE][WIDE];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int j = 0; j < WIDE; j++) acc[r][j] = (ivec){0};
    _Pragma("GCC unroll 1") for (const float *end = x + depth; x < end; x++, words += BLOCK) {
        ivec own[WIDE];
        UNROLL for (int j = 0; j < WIDE; j++) own[j] = (ivec)load(words + j * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            ivec two = (ivec)splat_word((const uint8_t *)(x + r * depth));
            UNROLL for (int j = 0; j < WIDE; j++) acc[r][j] = settled(dot_shorts(acc[r][j], own[j], two));
        }
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int j = 0; j < WIDE; j++) to[r][j] = acc[r][j];
}

/* 2^n for a whole n, or nothing to speak of under -60. */
INLINE float power_of_two(float n) { return from_bits((to_bits(MAX(n, -60) + ROUNDER) + 127) << 23); }

/* 2^x, to five digits, for x up to 2^22. */
INLINE vec exponential_2(vec x) {
    x = larger(splat(-60), x);
    static const float terms[] = {5.591786e-2f, 0.24024745f, 0.69312181f, 0.99999926f};
    vec whole = x + ROUNDER, r = x - (whole - ROUNDER), series = splat(9.57010e-3f);
    UNROLL for (int i = 0; i < 4; i++) series = madd(series, r, splat(terms[i]));
    return (vec)((uvec)series + ((uvec)whole << 23));
}

/* A row's running softmax. */
typedef struct {
    float *top; /* a whole number of doublings, which no score so far exceeds */
    vec *total;
    float kept, added; /* factors for its results so far, and for this BLOCK's */
} running;

/* Turn a row's scores, where it has `seen` them, into rounded probabilities. */
INLINE void weigh_shorts(float softcap, vec s[VECS], uint64_t seen, running *row, float *to) {
    vec tops = splat(-0x1p21f), total = {0};
    for (int j = 0; softcap && j < VECS; j++) s[j] = softcap * tangent(s[j] / softcap);
    for (int j = 0; ~seen && j < VECS; j++) s[j] = masked(s[j], seen >> j * LANES);
    UNROLL for (int j = 0; j < VECS; j++) tops = larger(tops, s[j]);
    float own = largest(tops) + 0.5f + ROUNDER - ROUNDER, top = MAX(own, *row->top);
    UNROLL for (int j = 0; j < VECS / 2; j++) {
        vec low = exponential_2(s[j] - (own - PROBABILITY_BITS)) + ROUNDER;
        vec high = exponential_2(s[j + VECS / 2] - (own - PROBABILITY_BITS)) + ROUNDER;
        store(to + j * LANES, two_shorts(low, high));
        total += (low - ROUNDER) + (high - ROUNDER);
    }
    row->kept = power_of_two(*row->top - top), row->added = power_of_two(own - top - PROBABILITY_BITS);
    *row->top = top, *row->total = madd(total, splat(row->added), *row->total * row->kept);
}

typedef struct {
    const attention_task *task;
    short_panels panels;
    vec *totals;
    float *queries, *query_scales;
    int64_t depth, at; /* words of a query; the BLOCK's first position */
} short_task;

INLINE void attend_tile(int rows, int64_t first, const short_task *s) {
    const attention_task *t = s->task;
    const attention *a = t->attention;
    const uint32_t group = a->heads / a->keys.heads;
    vec scores[TILE][VECS];
    float probabilities[TILE][HALF_BLOCK] ALIGNED;
    ivec acc[TILE][WIDE];
    running each[TILE];
    for (int part = 0; part < VECS; part += WIDE) {
        short_tile(rows, s->queries + first * s->depth, s->depth, s->panels.keys + part * LANES, acc);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int j = 0; j < WIDE; j++)
                scores[r][part + j] = to_float(acc[r][j]) * s->panels.key_scales[part + j] * s->query_scales[first + r];
    }
    _Pragma("GCC unroll 1") for (int r = 0; r < rows; r++) {
        uint32_t token = (uint32_t)(first + r) / group;
        each[r] = (running){t->tops + first + r, s->totals + first + r};
        weigh_shorts(a->softcap * (float)M_LOG2E, scores[r], seen_by(t, token, s->at), each + r, probabilities[r]);
    }
    const int64_t stride = result_stride(a), width = a->values.width;
    for (int64_t col = 0; col < width; col += WIDE * LANES) {
        const float *values = s->panels.values + col / BLOCK * HALF_BLOCK * BLOCK + col % BLOCK;
        short_tile(rows, *probabilities, HALF_BLOCK, values, acc);
        float *results = t->results + first * stride + col;
        const float *scales = s->panels.value_scales + col;
        UNROLL for (int r = 0; r < rows; r++, results += stride) {
            UNROLL for (int j = 0; j < WIDE; j++) {
                vec own = to_float(acc[r][j]) * load(scales + j * LANES);
                store(results + j * LANES, madd(own, splat(each[r].added), load(results + j * LANES) * each[r].kept));
            }
        }
    }
}

static void attend_shorts(const attention_task *t, void *scratch) {
    const attention *a = t->attention;
    const int64_t *starts = t->metadata->starts + t->first_token, *ends = t->metadata->ends + t->first_token;
    const int64_t group = a->heads / a->keys.heads, rows = t->tokens * group;
    const int64_t columns = round_up(a->values.width, BLOCK);
    short_task s = {t, {scratch}, .depth = query_words(a)};
    s.panels.values = s.panels.keys + s.depth * BLOCK, s.panels.value_scales = s.panels.values + HALF_BLOCK * columns;
    s.totals = (vec *)(s.panels.value_scales + columns), s.queries = (float *)(s.totals + rows);
    s.query_scales = s.queries + rows * s.depth;
    for (int64_t r = 0; r < rows; r++) {
        int64_t token = t->first_token + r / group, head = t->head * group + r % group;
        const float *query = a->queries + token * a->token_stride + head * a->head_stride;
        s.query_scales[r] = round_query(a, query, s.queries + r * s.depth) * a->scale * (float)M_LOG2E;
        t->tops[r] = -0x1p21f, s.totals[r] = splat(0);
    }
    memset(t->results, 0, rows * result_stride(a) * sizeof(float));
    int64_t from = 0, to = 0; /* the tokens that see any of the block */
    for (s.at = t->begin / PAGE * PAGE; s.at < t->end; s.at += BLOCK) {
        while (from < t->tokens && ends[from] <= s.at) from++;
        while (to < t->tokens && starts[to] < s.at + BLOCK) to++;
        round_block(t, s.at, &s.panels);
#define ATTEND_TILE(n, first) attend_tile(n, from * group + first, &s)
        EACH_TILE((to - from) * group, ATTEND_TILE)
    }
    for (int64_t r = 0; r < rows; r++) t->totals[r] = lane_sum(s.totals[r]), t->tops[r] *= (float)M_LN2;
}
