/* Writes to the pages, and attention's division among threads. flash.h has the arithmetic. */
#include "ops/attention.h"
#include "kernels/scalar.h"
#include "ops/ops.h"

enum {
    MOST_ROWS = 192,   /* queries that share one reading of the keys and values */
    LEAST_NARROW = 48, /* and from which it pays to round those to int16 */
    LEAST_SPLIT = 64,  /* positions in a part of one token's context */
    WIDE_SPLIT = 4,    /* and for each query head, as each has a result in every part */
    DECODE_TASKS = 64, /* that such parts aim for; fixed, so that threads change no bit */
};

/* `place` is a page times its size plus a position. */
void store_token(const pages *p, const float *x, int64_t head_stride, int64_t place) {
    int64_t width = p->width;
    for (int64_t h = 0; h < p->heads; h++, x += head_stride) {
        uint16_t *to = (void *)position_in(p, place / PAGE, h, place % PAGE);
        if (p->type == F32) memcpy(to, x, 4 * width);
        else if (p->type == BF16) for (int64_t i = 0; i < width; i++) to[i] = to_bf16(x[i]);
        else cpu.vectors->round_to_f16(x, width, to);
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

void moe_store(const pages *p, const float *x, int64_t head_stride, int64_t token_stride,
               const int64_t *places, int64_t tokens) {
    parallel(store_tokens, &(storing){p, x, head_stride, token_stride, places}, tokens, 32, tokens);
}

typedef struct {
    attention_task task;
    int64_t part, parts; /* of the context; an item's other parts lie beside it */
    int gathers;
} item;

typedef struct {
    item *items;
    float *out;
    thread_buffers buffers;
    int may_narrow;
} work;

static int64_t kernel_bytes(const attention *a, int64_t count) {
    return round_up(MAX(attention_scratch(count), count < LEAST_NARROW ? 0 : narrow_attention_scratch(a, count)), LINE);
}

static int64_t result_bytes(const attention *a, int64_t count) { return round_up(4 * result_floats(a, count), LINE); }

/* Weigh the parts' results against each other, and against the sink or what it continues. */
static void merge(const item *parts, float *out) {
    const attention_task *first = &parts->task;
    const attention *a = first->attention;
    int64_t group = group_size(a), width = a->values.width;
    for (int64_t row = 0; row < first->tokens * group; row++) {
        int64_t head = first->head * group + row % group, token = first->first_token + row / group;
        float *y = out + token * a->out_stride + head * width;
        float *log_total = a->log_totals ? a->log_totals + token * a->heads + head : 0;
        float sink = a->continues ? *log_total : a->sinks ? a->sinks[head] : -INFINITY;
        float top = sink, probs[parts->parts];
        for (int64_t i = 0; i < parts->parts; i++) top = MAX(top, parts[i].task.tops[row]);
        float total = expf(sink - top);
        for (int64_t i = 0; i < parts->parts; i++) {
            probs[i] = expf(parts[i].task.tops[row] - top);
            total += probs[i] * parts[i].task.totals[row];
        }
        if (a->continues) scale_row(y, expf(sink - top) / total, width);
        else memset(y, 0, width * sizeof(float));
        if (log_total) *log_total = top + logf(total);
        for (int64_t i = 0; i < parts->parts; i++) {
            const float *result = parts[i].task.results + row * result_stride(a);
            cpu.vectors->add_scaled(y, result, probs[i] / total, width);
        }
    }
}

static void attend_items(const void *context, int64_t begin, int64_t end) {
    const work *w = context;
    uint8_t *buffer = borrow(&w->buffers);
    for (item *it = w->items + begin; it < w->items + end; it++) {
        const attention *a = it->task.attention;
        int64_t count = it->task.tokens * group_size(a);
        uint8_t *results = buffer + kernel_bytes(a, count), *rest = results + result_bytes(a, count);
        attention_kernel *kernel = w->may_narrow && count >= LEAST_NARROW ? cpu.bytes->attend : cpu.vectors->attend;
        if (it->parts == 1) give_results(&it->task, (float *)results);
        if (it->gathers) attend_gathered(&it->task, kernel, buffer, rest);
        else kernel(&it->task, buffer);
        if (it->parts == 1) merge(it, w->out);
    }
    give_back(buffer);
}

static void merge_items(const void *context, int64_t begin, int64_t end) {
    const work *w = context;
    for (item *it = w->items + begin; it < w->items + end; it++)
        if (it->parts > 1 && !it->part) merge(it, w->out);
}

static int has_one_type(const attention *a) {
    return a->values.type == a->keys.type && (!a->shared_keys.width || a->shared_keys.type == a->keys.type);
}

static int64_t tokens_in_an_item(const attention *a) { return MAX(1, MOST_ROWS / group_size(a)); }

/* Tokens that go together share each block of keys, so they can afford to mask most of it. */
static int pays_to_gather(const attention *a, const attention_metadata *m, int64_t tokens, int64_t context) {
    return m->chosen && context > a->most_seen * MAX(1, MIN(tokens, tokens_in_an_item(a)) / 3);
}

/* Returns the number of items. A sequence's longest come first. */
static int64_t divide(const attention *a, const attention_metadata *m, int64_t sequences, item *items) {
    int64_t count = 0, most_parts = ceil_div(DECODE_TASKS, sequences * a->keys.heads);
    for (int64_t s = 0; s < sequences; s++) {
        int64_t first = m->bounds[s], tokens = m->bounds[s + 1] - first, context = m->ends[first + tokens - 1];
        int gathers = pays_to_gather(a, m, tokens, context);
        int64_t each = gathers ? 1 : tokens_in_an_item(a), least = MAX(LEAST_SPLIT, WIDE_SPLIT * group_size(a));
        if (gathers) least = least * context / a->most_seen;
        const int64_t *table = m->tables + s * m->table_stride;
        for (int64_t head = 0; head < a->keys.heads; head++) {
            for (int64_t t = first + (tokens - 1) / each * each; t >= first; t -= each) {
                int64_t n = MIN(each, first + tokens - t);
                int64_t begin = m->starts[t], end = m->ends[t + n - 1], base = begin / PAGE * PAGE;
                int64_t span = round_up(MAX(ceil_div(end - base, tokens == 1 ? most_parts : 1), least), BLOCK);
                int64_t parts = ceil_div(end - base, span);
                for (int64_t i = 0, at = base; i < parts; i++, at += span) {
                    attention_task task = {a, m, table, head, t, n, MAX(at, begin), MIN(at + span, end)};
                    items[count++] = (item){task, i, parts, gathers};
                }
            }
        }
    }
    return count;
}

void attend(const attention *a, const attention_metadata *m, step_size size, float *out, workspace w) {
    int64_t group = group_size(a), each = tokens_in_an_item(a), longest = MIN(size.tokens, each) * group;
    int64_t heads = size.sequences * a->keys.heads, part_floats = round_up(result_floats(a, group), LINE / 4);
    int64_t splits = ceil_div(size.context, LEAST_SPLIT);
    int64_t parts = splits > 1 ? MIN(2 * DECODE_TASKS, heads * splits) : 0;
    work job = {TAKE(&w, item, size.tokens / (a->most_seen ? 1 : each) * a->keys.heads + heads + parts), out};
    float *part_results = TAKE(&w, float, parts * part_floats), *next = part_results;
    int64_t gathering = a->most_seen ? gathering_bytes(a) : 0;
    job.buffers = take_for_threads(&w, kernel_bytes(a, longest) + result_bytes(a, longest) + gathering);
    if (is_planning(w)) return;
    job.may_narrow = may_narrow() && cpu.bytes->attend && has_one_type(a);
    int64_t count = divide(a, m, size.sequences, job.items);
    for (item *it = job.items; it < job.items + count; it++)
        if (it->parts > 1) give_results(&it->task, next), next += part_floats;
    parallel(attend_items, &job, count, 1, 1);
    if (next != part_results) parallel(merge_items, &job, count, 1, count);
}
