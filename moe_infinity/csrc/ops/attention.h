/* Attention over paged keys and values. */
#pragma once

#include "core.h"

enum { PAGE = 16 }; /* positions */

/* One layer's keys or values, [page][head][position][D]. Strides count bytes. */
typedef struct {
    uint8_t *data;
    int64_t type, heads, width, page_stride, head_stride, position_stride;
} pages;

/* Sequence s has tokens [bounds[s], bounds[s + 1]), and its pages in row s of `tables`. Token t sees
 * positions [starts[t], ends[t]) of those; neither falls from one token of a sequence to the next. */
typedef struct {
    const int64_t *tables, *bounds, *starts, *ends;
    int64_t table_stride, sequences;
} reach;

/* Each query has a part for `keys`, and then one for `shared_keys`, which all heads have in common
 * and which may be of no width. Strides count floats. */
typedef struct {
    pages keys, shared_keys, values;
    const float *queries, *sinks; /* `sinks` may be null */
    int64_t heads, head_stride, token_stride;
    float scale, softcap; /* `softcap` may be 0 */
} attention;

/* The query heads of one KV head, for some tokens of one sequence, over some of their positions.
 * Its rows are those heads, token after token. It leaves each row's results unscaled. */
typedef struct attention_task {
    const attention *attention;
    const reach *reach;
    const int64_t *table;
    int64_t head, first_token, tokens, begin, end;
    float *tops, *totals, *results; /* the largest score; the sum of e^(score - top); [rows][D] */
} attention_task;

INLINE int64_t result_stride(const attention *a) { return round_up(a->values.width, BLOCK) + 16; }

INLINE uint8_t *position_in(const pages *p, int64_t page, int64_t head, int64_t position) {
    return p->data + page * p->page_stride + head * p->head_stride + position * p->position_stride;
}

void store_token(const pages *, const float *x, int64_t head_stride, int64_t place);
int moe_attend(const attention *, const reach *, float *out);
