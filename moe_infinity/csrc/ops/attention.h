/* Attention over paged keys and values. */
#pragma once

#include "core.h"

enum { PAGE = 16 }; /* positions */

/* The query heads of one KV head, for some tokens of one sequence, over some of their positions.
 * Its rows are those heads, token after token. It leaves each row's results unscaled. */
typedef struct attention_task {
    const attention *attention;
    const attention_metadata *metadata;
    const int64_t *table;
    int64_t head, first_token, tokens, begin, end;
    float *tops, *totals, *results; /* the largest score; the sum of e^(score - top); [rows][D] */
} attention_task;

INLINE int64_t result_stride(const attention *a) { return round_up(a->values.width, BLOCK) + 16; }

/* What the kernel needs for so many rows: each one's scores, its total, and two inputs. */
INLINE int64_t attention_scratch(int64_t rows) {
    return rows * (BLOCK * sizeof(float) + LINE + 2 * sizeof(input));
}

/* Words of two int16 that a row of so many columns takes. */
INLINE int64_t short_words(int64_t width) { return round_up(width, 32) / 2; }
INLINE int64_t query_words(const attention *a) {
    return short_words(a->keys.width) + short_words(a->shared_keys.width);
}

/* The same for the narrow kernel: panels of keys and of values, the values' scales, and each row's
 * total, query and scale. */
INLINE int64_t narrow_attention_scratch(const attention *a, int64_t rows) {
    int64_t values = (BLOCK / 2 + 1) * round_up(a->values.width, BLOCK);
    return 4 * (query_words(a) * BLOCK + values + rows * (query_words(a) + 1)) + rows * LINE;
}

INLINE uint8_t *position_in(const pages *p, int64_t page, int64_t head, int64_t position) {
    return p->data + page * p->page_stride + head * p->head_stride + position * p->position_stride;
}

INLINE int64_t element_bytes(const pages *p) { return p->type == F32 ? 4 : 2; }

/* Column `col` of a position. Past the task's end, of one of its earlier ones. */
INLINE const uint8_t *place_of(const attention_task *t, const pages *p, int64_t at, int64_t col) {
    int64_t page = t->table[MIN(at, t->end - 1) / PAGE];
    return position_in(p, page, p->heads > 1 ? t->head : 0, at % PAGE) + col * element_bytes(p);
}

/* A bit for each of the BLOCK positions from `at` that one of a task's tokens sees. */
INLINE uint64_t seen_by(const attention_task *t, int64_t token, int64_t at) {
    const attention_metadata *m = t->metadata;
    token += t->first_token;
    int64_t begin = MAX(0, MAX(m->starts[token], t->begin) - at), end = MIN(BLOCK, MIN(m->ends[token], t->end) - at);
    uint64_t range = begin < end ? ~0ull >> (BLOCK - (end - begin)) << begin : 0;
    if (!m->chosen) return range;
    return range & m->chosen[token * m->chosen_stride + t->head * m->chosen_head_stride + at / BLOCK];
}

INLINE int64_t group_size(const attention *a) { return a->heads / a->keys.heads; }
INLINE int64_t result_floats(const attention *a, int64_t rows) { return rows * (result_stride(a) + 2); }

INLINE void give_results(attention_task *t, float *memory) {
    int64_t rows = t->tokens * group_size(t->attention);
    t->results = memory, t->tops = memory + rows * result_stride(t->attention), t->totals = t->tops + rows;
}

typedef void attention_kernel(const attention_task *, void *scratch);

/* A task of one token that has few of its positions chosen. It copies them together, into `memory`. */
void attend_gathered(const attention_task *, attention_kernel *, void *scratch, uint8_t *memory);
int64_t gathering_bytes(const attention *);

void store_token(const pages *, const float *x, int64_t head_stride, int64_t place);
