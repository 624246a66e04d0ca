/* Writes to the pages, and attention's division among threads. flash.h has the arithmetic. */
#include "ops/attention.h"
#include "kernels/scalar.h"

enum {
    MOST_ROWS = 192,   /* queries that share one reading of the keys and values */
    LEAST_SPLIT = 256, /* positions in a part of one token's context */
    DECODE_TASKS = 64, /* that such parts aim for; fixed, so that threads change no bit */
};

/* `place` is a page times its size plus a position. */
void store_token(const pages *p, const float *x, int64_t head_stride, int64_t place) {
    int64_t width = p->width;
    for (int64_t h = 0; h < p->heads; h++, x += head_stride) {
        uint16_t *to = (void *)position_in(p, place / PAGE, h, place % PAGE);
        if (p->type == F32) memcpy(to, x, 4 * width);
        else if (p->type == BF16) for (int64_t i = 0; i < width; i++) to[i] = to_bf16(x[i]);
        else for (int64_t i = 0; i < width; i++) to[i] = to_f16(x[i]);
    }
}

typedef struct {
    const pages *pages;
    const float *x;
    int64_t head_stride, token_stride;
    const int64_t *places;
} storing;

static void store_tokens(const void *context, int64_t begin, int64_t end) {
    const storing *s = context;
    for (int64_t t = begin; t < end; t++)
        store_token(s->pages, s->x + t * s->token_stride, s->head_stride, s->places[t]);
}

/* Write x[head][t] to places[t]. Strides count floats. */
void moe_store(const pages *p, const float *x, int64_t head_stride, int64_t token_stride,
               const int64_t *places, int64_t tokens) {
    parallel(store_tokens, &(storing){p, x, head_stride, token_stride, places}, tokens, 32, tokens);
}

typedef struct {
    attention_task task;
    int64_t part, parts; /* of the context; an item's other parts lie beside it */
} item;

typedef struct {
    item *items;
    float *out;
    _Atomic int *failed;
} work;

static int64_t group_size(const attention *a) { return a->heads / a->keys.heads; }

static int give_memory(attention_task *t) {
    int64_t rows = t->tokens * group_size(t->attention), stride = result_stride(t->attention);
    t->results = scratch(rows * (stride + 2) * sizeof(float));
    if (t->results) t->tops = t->results + rows * stride, t->totals = t->tops + rows;
    return !t->results;
}

/* Weigh the parts' results against each other and the sink. */
static void merge(const item *parts, float *out) {
    const attention_task *first = &parts->task;
    const attention *a = first->attention;
    int64_t group = group_size(a), width = a->values.width;
    for (int64_t row = 0; row < first->tokens * group; row++) {
        int64_t head = first->head * group + row % group;
        float *y = out + ((first->first_token + row / group) * a->heads + head) * width;
        float sink = a->sinks ? a->sinks[head] : -INFINITY, top = sink, shares[parts->parts];
        for (int64_t i = 0; i < parts->parts; i++) top = MAX(top, parts[i].task.tops[row]);
        float total = expf(sink - top);
        for (int64_t i = 0; i < parts->parts; i++) {
            shares[i] = expf(parts[i].task.tops[row] - top);
            total += shares[i] * parts[i].task.totals[row];
        }
        memset(y, 0, width * sizeof(float));
        for (int64_t i = 0; i < parts->parts; i++) {
            const float *result = parts[i].task.results + row * result_stride(a);
            cpu.vectors->add_scaled(y, result, shares[i] / total, width);
        }
    }
}

static void attend_items(const void *context, int64_t begin, int64_t end) {
    const work *w = context;
    for (item *it = w->items + begin; it < w->items + end; it++) {
        if (give_memory(&it->task) || cpu.vectors->attend(&it->task)) *w->failed = 1;
        else if (it->parts == 1) merge(it, w->out);
        if (it->parts == 1) free(it->task.results);
    }
}

static void merge_items(const void *context, int64_t begin, int64_t end) {
    const work *w = context;
    for (item *it = w->items + begin; it < w->items + end; it++) {
        if (it->parts == 1 || it->part) continue;
        if (!*w->failed) merge(it, w->out);
        for (int64_t i = 0; i < it->parts; i++) free(it[i].task.results);
    }
}

/* Counts the items, and writes them unless `items` is null. A sequence's longest come first. */
static int64_t plan(const attention *a, const reach *r, item *items, int *any_split) {
    int64_t count = 0, each = MAX(1, MOST_ROWS / group_size(a));
    int64_t most_parts = ceil_div(DECODE_TASKS, r->sequences * a->keys.heads);
    for (int64_t s = 0; s < r->sequences; s++) {
        int64_t first = r->bounds[s], tokens = r->bounds[s + 1] - first;
        const int64_t *table = r->tables + s * r->table_stride;
        for (int64_t head = 0; head < a->keys.heads; head++) {
            for (int64_t t = first + (tokens - 1) / each * each; t >= first; t -= each) {
                int64_t n = MIN(each, first + tokens - t);
                int64_t begin = r->starts[t], end = r->ends[t + n - 1], base = begin / PAGE * PAGE;
                int64_t span = ceil_div(end - base, tokens == 1 ? most_parts : 1);
                span = round_up(MAX(span, LEAST_SPLIT), BLOCK);
                int64_t parts = ceil_div(end - base, span);
                *any_split |= parts > 1;
                for (int64_t i = 0, at = base; i < parts; i++, at += span, count++) {
                    attention_task task = {a, r, table, head, t, n, MAX(at, begin), MIN(at + span, end)};
                    if (items) items[count] = (item){task, i, parts};
                }
            }
        }
    }
    return count;
}

/* out[T][heads][D] */
int moe_attend(const attention *a, const reach *r, float *out) {
    int any_split = 0;
    _Atomic int failed = 0;
    work w = {malloc(plan(a, r, 0, &any_split) * sizeof(item)), out, &failed};
    if (!w.items) return 1;
    int64_t count = plan(a, r, w.items, &any_split);
    parallel(attend_items, &w, count, 1, 1);
    if (any_split) parallel(merge_items, &w, count, 1, count);
    free(w.items);
    return failed;
}
