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

INLINE uint8_t *position_in(const pages *p, int64_t page, int64_t head, int64_t position) {
    return p->data + page * p->page_stride + head * p->head_stride + position * p->position_stride;
}

void store_token(const pages *, const float *x, int64_t head_stride, int64_t place);
