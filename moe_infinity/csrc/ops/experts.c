/* A layer's experts, each on its own tokens, as they arrive from the cache.
 *
 * Every result has a row of its own, and a token's are summed in the order of its routes. So the
 * order of arrival leaves no trace. */
#include "ops/ops.h"

enum {
    WAVE_BYTES = 8 << 20, /* of activations between the projections, so that caches hold them */
    WAVE_PRODUCTS = 256,
    MOST_VISITS = 512,     /* in one product */
    MOST_PREDICTING = 64,  /* tokens: so many already name nearly every expert that a prompt uses */
};

/* A visit is a token on its way through an expert. Visits are sorted by expert. */
typedef struct {
    const experts_op *op;
    const paged_weights *weights;
    int64_t first_key, first_expert; /* of any one expert of this rank's */
    int64_t *firsts;                 /* [E + 1]: each expert's first visit */
    input *before;                   /* by visit */
    float **results;
    float *routing_weights;
    int64_t most_run, room, visit_bytes; /* visits in a product and in a wave; the memory of each */

    /* The wave: visits whose products are run together. */
    int64_t visits, up_count, down_count;
    product *ups, *downs;
    matrix *matrices;
    uint8_t *memory;
    float **inner, *inner_weights;
    input *after;
    unsigned *formats; /* that `down` takes */
} layer;

static int64_t inner_bytes(const experts_op *op) {
    return round_up(4 * op->width << op->activation.gated, LINE) + LINE; /* spreads rows over a cache's sets */
}

static void activate_visits(const void *context, int64_t begin, int64_t end) {
    const layer *l = context;
    int64_t width = l->op->width;
    for (int64_t i = begin; i < end; i++) {
        float *x = l->inner[i];
        if (l->op->weighs_input) scale_row(x, l->inner_weights[i], width << l->op->activation.gated);
        cpu.vectors->activate(&l->op->activation, x, x + width, x, width);
        l->after[i] = prepare_input(l->formats[i], x, width, (uint8_t *)x + inner_bytes(l->op));
    }
}

static void run_wave(layer *l) {
    run_products(l->ups, l->up_count);
    parallel(activate_visits, l, l->visits, 1, 32);
    run_products(l->downs, l->down_count);
    l->visits = l->up_count = l->down_count = 0;
}

/* So many visits, from `first`, of the expert that has this key. */
static void add_to_wave(layer *l, int64_t key, int64_t expert, int64_t first, int64_t count) {
    const experts_op *op = l->op;
    int64_t parts = l->weights->units[key].count, column = 0;
    if (l->visits + count > l->room || l->up_count + l->down_count + parts > WAVE_PRODUCTS) run_wave(l);
    int64_t at = l->visits, inner = op->width << op->activation.gated;
    matrix *m = l->matrices + l->up_count + l->down_count, *down = m + parts - 1;
    for (int64_t i = 0; i < parts; i++) m[i] = in_its_slot(l->weights, key, i);
    for (; m < down; column += outputs_of(m++)) {
        const float *bias = op->up_bias ? op->up_bias + expert * inner : 0;
        l->ups[l->up_count++] =
            (product){m, count, l->before + first, l->inner + at, column, bias, format_of(m, count)};
    }
    const float *bias = op->down_bias ? op->down_bias + expert * outputs_of(down) : 0;
    l->downs[l->down_count++] =
        (product){down, count, l->after + at, l->results + first, 0, bias, format_of(down, count)};
    unsigned formats = formats_of(down, count);
    int64_t size = inner_bytes(op) + input_bytes(formats, op->width);
    uint8_t *next = at ? (uint8_t *)l->inner[at - 1] + inner_bytes(op) + input_bytes(l->formats[at - 1], op->width)
                       : l->memory;
    memcpy(l->inner_weights + at, l->routing_weights + first, count * sizeof(float));
    for (; l->visits < at + count; l->visits++, next += size)
        l->inner[l->visits] = (float *)next, l->formats[l->visits] = formats;
}

/* An expert's visits are cut into runs of about equal length. */
static int64_t run_length(const layer *l, int64_t expert) {
    int64_t visits = l->firsts[expert + 1] - l->firsts[expert];
    return ceil_div(visits, ceil_div(visits, l->most_run));
}

static void compute(void *context, const int64_t *keys, int64_t count) {
    layer *l = context;
    for (const int64_t *key = keys; key < keys + count; key++) {
        int64_t expert = *key - l->first_key + l->first_expert, end = l->firsts[expert + 1];
        for (int64_t at = l->firsts[expert], run = run_length(l, expert); at < end; at += run)
            add_to_wave(l, *key, expert, at, MIN(run, end - at));
    }
    run_wave(l);
}

/* Fills `firsts` and `keys`, and returns the number of keys. Routes that are not this rank's get no visit. */
static int64_t count_visits(layer *l, const int64_t *routes, int64_t count, int64_t *keys) {
    const experts_op *op = l->op;
    int64_t used = 0;
    memset(l->firsts, 0, (op->experts + 1) * sizeof(int64_t));
    for (int64_t i = 0; i < count; i++) {
        int64_t key = moe_cache_key(l->weights->cache, op->layer, routes[i]);
        if (key < 0 || l->firsts[routes[i] + 1]++) continue;
        keys[used++] = l->first_key = key, l->first_expert = routes[i];
    }
    for (int64_t e = 0; e < op->experts; e++) l->firsts[e + 1] += l->firsts[e];
    return used;
}

/* That any first projection takes, in a run of any of its lengths. */
static unsigned input_formats(const layer *l, const int64_t *keys, int64_t count) {
    unsigned formats = 0;
    for (const int64_t *key = keys; key < keys + count; key++) {
        const paged_unit *unit = &l->weights->units[*key];
        int64_t expert = *key - l->first_key + l->first_expert, run = run_length(l, expert);
        int64_t last = (l->firsts[expert + 1] - l->firsts[expert] - 1) % run + 1;
        for (const paged_matrix *m = unit->matrices; m < unit->matrices + unit->count - 1; m++)
            formats |= formats_of(&m->matrix, run) | (last == run ? 0 : formats_of(&m->matrix, last));
    }
    return formats;
}

/* The residual stream changes slowly, so the next router can be asked already. */
static void predict(const experts_op *op, const step *s, rows x, workspace w) {
    const router *next = op->next_router;
    if (next && next->table && !s->tokens && !is_planning(w)) next = 0;
    int64_t every = ceil_div(s->rows, MOST_PREDICTING), top_k = next ? next->top_k : 0;
    const step most = {.rows = MIN(s->rows, MOST_PREDICTING)};
    if (is_planning(w)) every = 1, s = &most;
    int64_t tokens = next ? ceil_div(s->rows, every) : 0;
    int64_t *routes = TAKE(&w, int64_t, tokens * top_k);
    if (!is_planning(w) && !moe_cache_wants_prefetch(s->weights->cache)) return;
    if (next) route(next, s, x, every, routes, 0, w);
    if (!is_planning(w)) moe_cache_prefetch(s->weights->cache, op->next_layer, routes, tokens, top_k);
}

static int run_shared(const mlp *m, step *s, rows x, rows y, workspace w) {
    rows inner = {TAKE(&w, float, s->rows * m->up.outputs), m->up.outputs};
    if (apply_paged_linear(s, &m->up, x, s->rows, inner, w)) return LOAD_FAILED;
    if (!is_planning(w)) activate_rows(&m->activation, inner, s->rows, inputs_of(m->down.matrices), inner);
    return apply_paged_linear(s, &m->down, inner, s->rows, y, w);
}

typedef struct {
    const float *results, *weights; /* [T][columns][H], [T][columns] */
    const uint8_t *is_computed;
    float *out;
    int64_t columns, hidden;
    int64_t weighed; /* first columns, whose inputs have had their weights */
    int64_t pieces; /* that a token's row is cut into */
} mixing;

static void mix_tokens(const void *context, int64_t begin, int64_t end) {
    const mixing *m = context;
    for (int64_t item = begin, each = round_up(ceil_div(m->hidden, m->pieces), LINE / 4); item < end; item++) {
        int64_t t = item / m->pieces, at = MIN(item % m->pieces * each, m->hidden), n = MIN(each, m->hidden - at);
        float *y = memset(m->out + t * m->hidden + at, 0, n * sizeof(float));
        for (int64_t i = t * m->columns; i < (t + 1) * m->columns; i++) {
            float weight = i - t * m->columns < m->weighed ? 1 : m->weights[i];
            if (m->is_computed[i]) cpu.vectors->add_scaled(y, m->results + i * m->hidden + at, weight, n);
        }
    }
}

/* `firsts` is moved along, and back. */
static void sort_visits(layer *l, const step *s, const int64_t *routes, const float *weights, const input *inputs,
                        float *results, uint8_t *is_computed) {
    const experts_op *op = l->op;
    for (int64_t t = 0; t < s->rows; t++) {
        for (int64_t k = 0, at = t * s->columns; k < s->columns; k++, at++) {
            int64_t expert = k < s->top_k ? routes[t * s->top_k + k] : -1;
            int is_ours = moe_cache_key(l->weights->cache, op->layer, expert) >= 0;
            is_computed[at] = k < s->top_k ? is_ours : op->shared != 0;
            if (!is_ours) continue;
            int64_t visit = l->firsts[expert]++;
            l->before[visit] = inputs[t], l->results[visit] = results + at * s->width;
            l->routing_weights[visit] = weights[at];
        }
    }
    memmove(l->firsts + 1, l->firsts, op->experts * sizeof(int64_t));
    l->firsts[0] = 0;
}

static void take_wave(layer *l, workspace *w) {
    l->ups = TAKE(w, product, WAVE_PRODUCTS), l->downs = TAKE(w, product, WAVE_PRODUCTS);
    l->matrices = TAKE(w, matrix, WAVE_PRODUCTS), l->memory = take(w, l->room * l->visit_bytes);
    l->inner = TAKE(w, float *, l->room), l->after = TAKE(w, input, l->room);
    l->formats = TAKE(w, unsigned, l->room), l->inner_weights = TAKE(w, float, l->room);
}

int run_experts(const experts_op *op, step *s, rows x, const int64_t *routes, const float *weights,
                float *out, workspace w) {
    int64_t tokens = s->rows, hidden = s->width, visits = tokens * s->top_k, count = 0;
    layer l = {op, s->weights, .most_run = MIN(tokens, MOST_VISITS)};
    l.visit_bytes = inner_bytes(op) + most_input_bytes(0, op->width);
    l.room = MIN(visits, MAX(l.most_run, WAVE_BYTES / l.visit_bytes));
    float *results = TAKE(&w, float, tokens * s->columns * hidden);
    int64_t *keys = TAKE(&w, int64_t, op->experts);
    l.firsts = TAKE(&w, int64_t, op->experts + 1);

    /* The shared expert runs while the others are read, unless it needs slots itself. */
    const mlp *shared = op->shared;
    rows shared_results = {results ? results + s->top_k * hidden : 0, s->columns * hidden};
    int is_paged = shared && (shared->up.keys || shared->down.keys);
    if (is_paged && run_shared(shared, s, x, shared_results, w)) return LOAD_FAILED;
    if (!is_planning(w)) {
        count = count_visits(&l, routes, visits, keys);
        moe_cache_acquire(s->weights->cache, keys, count, 1);
    }
    predict(op, s, x, w);
    if (shared && !is_paged) run_shared(shared, s, x, shared_results, w);

    input *inputs = TAKE(&w, input, tokens);
    uint8_t *prepared = take(&w, tokens * most_input_bytes(0, hidden));
    uint8_t *is_computed = take(&w, tokens * s->columns);
    l.before = TAKE(&w, input, visits), l.results = TAKE(&w, float *, visits);
    l.routing_weights = TAKE(&w, float, visits);
    take_wave(&l, &w);
    if (is_planning(w)) return DONE;
    prepare_inputs(input_formats(&l, keys, count), x.data, x.stride, hidden, tokens, prepared, inputs);
    sort_visits(&l, s, routes, weights, inputs, results, is_computed);
    if (for_each_ready(s, keys, count, compute, &l)) return LOAD_FAILED;
    int64_t pieces = ceil_div(MIN(16, ceil_div(hidden, BLOCK)), tokens);
    mixing mix = {results, weights, is_computed, out, s->columns, hidden, op->weighs_input * s->top_k, pieces};
    parallel(mix_tokens, &mix, tokens * pieces, 1, 32);
    return DONE;
}
