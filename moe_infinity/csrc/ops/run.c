/* Plan a program's memory, and run it.
 *
 * Each op takes the last one's result. Results lie at the two ends of one buffer by turns, except the
 * residual stream and the program's output, which are the caller's. */
#include "ops/ops.h"

#include <time.h>

enum { LONGEST_CALL = 500 }; /* milliseconds, after which it pauses between two ops */

/* What lasts from one op to a later one. */
typedef struct {
    float *values, *values_end;
    float *aside; /* the other branch */
    float *angles, *weights;
    int64_t *routes;
    rows shares; /* for the next ADD to several streams */
    uint64_t *chosen;
} registers;

static const rope *rope_of(const op *o) {
    switch (o->kind) {
    case ATTENTION: return &((const attention_op *)o->fields)->rope;
    case LATENT_ATTENTION: return &((const latent_attention_op *)o->fields)->rope;
    case COMPRESSED_ATTENTION: return &((const compressed_attention_op *)o->fields)->rope;
    case COMPRESS: return &((const compress_op *)o->fields)->rope;
    case INDEXER: return &((const indexer_op *)o->fields)->rope;
    default: return 0;
    }
}

static registers take_registers(const program *p, const step *s, workspace *w) {
    int64_t span = 0, before = 0, pairs = 0, columns = 0, aside = 0, streams = 0, words = 0;
    int64_t tokens = s->size.tokens;
    for (const op *o = p->ops; o < p->ops + p->count; o++) {
        if (o->kind == ROUTE && ((const route_op *)o->fields)->router)
            columns = MAX(columns, ((const route_op *)o->fields)->router->top_k + 1);
        if (rope_of(o)) pairs = MAX(pairs, rope_of(o)->pairs);
        if (o->kind == FORK) aside = MAX(aside, o->width);
        if (o->kind == HYPER_CONNECTION || o->kind == GATED_RESIDUAL) streams = p->hidden / o->width;
        if (o->kind == INDEXER) words = MAX(words, choices_of(o->fields) * chosen_words(s->size));
        if (o->kind >= ROUTE) continue;
        int64_t own = o->kind >= EMBED || o - p->ops == p->output_op ? 0 : o->width;
        span = MAX(span, before + own), before = own;
    }
    int64_t size = round_up(tokens * span, LINE) + LINE;
    registers r = {TAKE(w, float, size), .routes = s->routes, .weights = s->routing_weights};
    r.values_end = r.values ? r.values + size : 0;
    r.aside = TAKE(w, float, tokens * aside);
    r.shares = (rows){TAKE(w, float, tokens * streams * (streams + 1)), streams * (streams + 1)};
    r.chosen = TAKE(w, uint64_t, tokens * words);
    r.angles = TAKE(w, float, 2 * tokens * pairs);
    if (columns) r.routes = TAKE(w, int64_t, tokens * columns), r.weights = TAKE(w, float, tokens * columns);
    return r;
}

static float *place_for(const program *p, const step *s, const registers *r, const op *o) {
    if (o - p->ops == p->output_op || !r->values) return s->output;
    return s->value == r->values ? r->values_end - round_up(s->rows * o->width, LINE) : r->values;
}

static void embed(const embed_op *e, step *s) {
    for (int64_t t = 0, n = e->table.cols; t < s->rows; t++) {
        float *x = s->residual + t * s->width;
        moe_decode(&e->table, s->embedding_rows + t * e->table.row_bytes, 1, x);
        if (e->scale != 1) scale_row(x, e->scale, n);
        for (int64_t at = n; at < s->width; at += n) memcpy(x + at, x, n * sizeof(float));
    }
}

/* A rank that has only some of a layer's outputs leaves the others zero. */
static int run_linear(const linear_op *l, step *s, rows x, rows y, workspace w) {
    if (!is_planning(w) && l->layer.outputs < y.stride) {
        memset(y.data, 0, s->rows * y.stride * sizeof(float));
        y.data += l->first_output;
    }
    return apply_paged_linear(s, &l->layer, x, s->rows, y, w);
}

static void run_route(const program *p, const route_op *o, step *s, const registers *r, rows x, workspace w) {
    s->top_k = o->router ? o->router->top_k : s->size.top_k;
    s->columns = s->top_k + (o->router && o->router->shared);
    if (o->router) route(o->router, s, x, 1, r->routes, r->weights, w);
    if (is_planning(w)) return;
    moe_cache_observe(s->weights->cache, o->layer, r->routes, s->rows, s->top_k);
    for (int64_t t = 0; o->router && t < s->rows; t++)
        for (int64_t k = 0; k < s->top_k; k++)
            s->trace[t * p->trace_width + o->first_column + k] = o->first_place + r->routes[t * s->top_k + k];
}

static void keep_wanted(const step *s, void *data, int64_t row_bytes) {
    for (int64_t i = 0; i < s->wanted_count; i++)
        memmove((char *)data + i * row_bytes, (char *)data + s->wanted[i] * row_bytes, row_bytes);
}

static void select_rows(const program *p, step *s, const registers *r) {
    if (s->wanted_count == s->rows) return;
    keep_wanted(s, s->residual, p->hidden * sizeof(float));
    if (s->value != s->residual) keep_wanted(s, s->value, s->width * sizeof(float));
    if (r->shares.stride) keep_wanted(s, r->shares.data, r->shares.stride * sizeof(float));
    if (s->aside_width) keep_wanted(s, r->aside, s->aside_width * sizeof(float));
    if (s->columns) {
        keep_wanted(s, r->routes, s->top_k * sizeof(int64_t));
        keep_wanted(s, r->weights, s->columns * sizeof(float));
    }
    s->rows = s->wanted_count;
}

/* Ops that need no scratch memory, and leave their result where a value already is. */
static int run_in_place(const program *p, const op *o, step *s, const registers *r) {
    float number = o->kind == ADD || o->kind == DIVIDE ? *(const float *)o->fields : 0;
    switch (o->kind) {
    case EMBED: embed(o->fields, s); break;
    case ADD:
        if (s->width < p->hidden) add_to_streams(s, p->hidden, r->shares, number);
        else add_rows((rows){s->residual, s->width}, (rows){s->value, s->width}, number, s->rows, s->width);
        s->value = s->residual;
        break;
    case FORK:
        copy_rows((rows){s->value, s->width}, s->rows, s->width, (rows){r->aside, s->width});
        s->aside_width = s->width;
        break;
    case DIVIDE:
        for (float *x = s->value, *end = x + s->rows * s->width; x < end; x++) *x /= number;
        break;
    case SELECT_ROWS: select_rows(p, s, r); break;
    case ALL_REDUCE: return NEEDS_ALL_REDUCE;
    }
    return DONE;
}

/* And those whose result takes a new place. */
static void run_rowwise(const op *o, step *s, const registers *r, rows x, rows y) {
    rows aside = {r->aside, o->width};
    switch (o->kind) {
    case NORM: norm_rows(o->fields, x, s->rows, o->width, y); break;
    case ACTIVATE: activate_rows(o->fields, x, s->rows, o->width, y); break;
    case REORDER: reorder_rows(o->fields, x, s->rows, y); break;
    case EMBED_NGRAMS: {
        const embed_ngrams_op *e = o->fields;
        moe_decode(&e->table, s->ngram_rows[e->index], s->rows * o->width / e->table.cols, y.data);
        break;
    }
    case SWAP: copy_rows(aside, s->rows, o->width, y), copy_rows(x, s->rows, o->width, aside); break;
    case JOIN:
        copy_rows(aside, s->rows, o->width, y), add_rows(y, x, 1, s->rows, o->width);
        s->aside_width = 0;
        break;
    }
}

static int run_op(const program *p, const op *o, step *s, const registers *r, workspace w) {
    rows x = {s->value, s->width}, y = {place_for(p, s, r, o), o->width};
    const rope *own = rope_of(o);
    if (own && own->pairs && !is_planning(w) && s->frequencies != own->frequencies)
        fill_angles(own, s->positions, s->rows, r->angles), s->frequencies = own->frequencies;
    int status = DONE;
    switch (o->kind) {
    case ROUTE: return run_route(p, o->fields, s, r, x, w), DONE;
    case COMPRESS: return run_compress(o->fields, s, r->angles, x, w), DONE;
    case INDEXER: return run_indexer(o->fields, s, r->angles, x, r->chosen, w), DONE;
    case EMBED: case ADD: case FORK: case DIVIDE: case SELECT_ROWS: case ALL_REDUCE:
        status = is_planning(w) ? DONE : run_in_place(p, o, s, r), y.data = s->value;
        break;
    case LINEAR: status = run_linear(o->fields, s, x, y, w); break;
    case LOW_RANK: status = run_low_rank(o->fields, s, x, y, w); break;
    case ATTENTION: run_attention(o->fields, s, r->angles, x, y.data, w); break;
    case LATENT_ATTENTION: run_latent_attention(o->fields, s, r->angles, x, y.data, w); break;
    case COMPRESSED_ATTENTION: run_compressed_attention(o->fields, s, r->angles, x, y.data, w); break;
    case HYPER_CONNECTION: run_hyper_connection(o->fields, s, r->shares, y, w); break;
    case GATED_RESIDUAL: status = run_gated_residual(o->fields, s, r->shares, y, w); break;
    case GATE_NGRAMS: gate_ngrams(o->fields, s, x, y, w); break;
    case SCAN: {
        const scan_op *scan = o->fields;
        run_scan(scan, s->states ? &s->states[scan->layer] : 0, &s->scan, s->size, x, y.data, w);
        break;
    }
    case EXPERTS: status = run_experts(o->fields, s, x, r->routes, r->weights, y.data, w); break;
    default:
        if (!is_planning(w)) run_rowwise(o, s, r, x, y);
    }
    s->value = y.data, s->width = o->width;
    return status;
}

int64_t moe_plan(const program *p, step_size size) {
    int64_t most = 0;
    workspace w = {.threads = p->threads, .most = &most};
    step s = {size, .rows = size.tokens, .width = p->hidden};
    registers r = take_registers(p, &s, &w);
    for (const op *o = p->ops; o < p->ops + p->count; o++) run_op(p, o, &s, &r, w);
    return most + LINE;
}

static int64_t milliseconds(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000 + t.tv_nsec / 1000000;
}

int moe_run(const program *p, step *s) {
    int64_t skipped = -(uintptr_t)s->scratch % LINE, pause_at = milliseconds() + LONGEST_CALL;
    workspace w = {s->scratch + skipped, .size = s->scratch_bytes - skipped, .threads = p->threads};
    if (!s->next_op) s->rows = s->size.tokens, s->width = p->hidden, s->value = s->residual;
    registers r = take_registers(p, s, &w);
    int status = DONE;
    while (status == DONE && s->next_op < p->count && s->rows) {
        const op *o = &p->ops[s->next_op++];
        status = run_op(p, o, s, &r, w);
        if (status == DONE && o->kind == ADD && milliseconds() > pause_at) status = PAUSED;
    }
    end_workspace(w);
    return status;
}
