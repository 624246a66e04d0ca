/* Dense layers: resident, streamed through the cache, or a matrix for each head. */
#include "ops/ops.h"

matrix in_its_slot(const paged_weights *weights, int64_t key, int64_t index) {
    const paged_matrix *stored = &weights->units[key].matrices[index];
    uint8_t *slot = weights->memory + moe_cache_offset(weights->cache, key);
    matrix m = stored->matrix;
    const uint8_t **parts[] = {&m.data, &m.scales, &m.zeros, &m.row_groups};
    for (int i = 0; i < 4; i++)
        if (stored->in_slot >> i & 1) *parts[i] = slot + (uintptr_t)*parts[i];
    return m;
}

int for_each_ready(step *s, int64_t *keys, int64_t count, void (*work)(void *, const int64_t *, int64_t),
                   void *context) {
    cache *c = s->weights->cache;
    for (int64_t ready; count; keys += ready, count -= ready) {
        if (!(ready = moe_cache_next_ready(c, keys, count, 1))) {
            s->failed_key = keys[0];
            moe_cache_release(c, keys, count);
            return LOAD_FAILED;
        }
        work(context, keys, ready);
        moe_cache_release(c, keys, ready);
    }
    return DONE;
}

/* A layer on its way through its matrices. */
typedef struct {
    const linear *layer;
    const paged_weights *weights;
    int64_t tokens;
    input *inputs; /* [groups][T] */
    float **outputs;
    product *products;
    matrix *matrices;
} application;

static int is_paged(const linear *layer, int64_t i) { return layer->keys && layer->keys[i] >= 0; }

static application prepare(const linear *layer, const paged_weights *weights, rows x, int64_t tokens,
                           rows y, workspace *w) {
    int64_t n = inputs_of(layer->matrices), groups = MAX(1, layer->groups), is_sensitive = 0;
    for (int64_t i = 0; i < layer->count; i++) is_sensitive |= layer->matrices[i].sensitive;
    application a = {layer, weights, tokens};
    a.inputs = TAKE(w, input, groups * tokens), a.outputs = TAKE(w, float *, tokens);
    a.products = TAKE(w, product, layer->count), a.matrices = TAKE(w, matrix, layer->keys ? layer->count : 0);
    int64_t each = tokens * most_input_bytes(is_sensitive, n);
    uint8_t *memory = take(w, groups * each);
    if (is_planning(*w)) return a;
    unsigned formats = 0;
    for (int64_t i = 0; i < layer->count; i++) {
        const matrix *m = &layer->matrices[i];
        if (is_paged(layer, i)) { /* its encoding is that of the cache's present source */
            a.matrices[i] = weights->units[layer->keys[i]].matrices->matrix;
            a.matrices[i].sensitive = m->sensitive, m = &a.matrices[i];
        }
        formats |= formats_of(m, tokens);
    }
    for (int64_t g = 0; g < groups; g++)
        prepare_inputs(formats, x.data + g * n, x.stride, n, tokens, memory + g * each, a.inputs + g * tokens);
    for (int64_t t = 0; t < tokens; t++) a.outputs[t] = row(y, t);
    return a;
}

/* By the matrices that have these keys; or, with none, by the resident ones. */
static void multiply(void *context, const int64_t *keys, int64_t count) {
    const application *a = context;
    const linear *layer = a->layer;
    product *next = a->products;
    for (int64_t i = 0, column = 0; i < layer->count; column += outputs_of(&layer->matrices[i++])) {
        const matrix *m = &layer->matrices[i];
        int is_wanted = !count && !is_paged(layer, i);
        for (int64_t k = 0; k < count; k++) is_wanted |= keys[k] == layer->keys[i];
        if (!is_wanted) continue;
        if (count) {
            a->matrices[i] = in_its_slot(a->weights, layer->keys[i], 0);
            a->matrices[i].sensitive = m->sensitive, m = &a->matrices[i];
        }
        const input *inputs = a->inputs + i * layer->groups / layer->count * a->tokens;
        *next++ = (product){m, a->tokens, inputs, a->outputs, column, layer->bias, format_of(m, a->tokens)};
    }
    run_products(a->products, next - a->products);
}

void apply_linear(const linear *layer, rows x, int64_t tokens, rows y, workspace w) {
    application a = prepare(layer, 0, x, tokens, y, &w);
    if (!is_planning(w)) multiply(&a, 0, 0);
}

int apply_paged_linear(step *s, const linear *layer, rows x, int64_t tokens, rows y, workspace w) {
    if (!layer->keys) return apply_linear(layer, x, tokens, y, w), DONE;
    int64_t *keys = TAKE(&w, int64_t, layer->count), count = 0;
    application a = prepare(layer, s->weights, x, tokens, y, &w);
    if (is_planning(w)) return DONE;
    cache *c = s->weights->cache;
    const int64_t *layers = s->weights->layers;
    for (int64_t i = 0; i < layer->count; i++) {
        if (!is_paged(layer, i)) continue;
        int64_t key = layer->keys[i];
        if (!count || layers[key] != layers[keys[count - 1]]) moe_cache_observe(c, layers[key], 0, 0, 0);
        keys[count++] = key;
    }
    moe_cache_acquire(c, keys, count, 1);
    if (moe_cache_wants_prefetch(c)) moe_cache_prefetch(c, 0, 0, 0, 0);
    multiply(&a, 0, 0);
    return for_each_ready(s, keys, count, multiply, &a);
}

int run_low_rank(const low_rank_op *op, step *s, rows x, rows y, workspace w) {
    int64_t n = inputs_of(op->layer.matrices), after = op->first + n;
    rows inputs = from_column(x, op->first);
    if (!is_planning(w)) {
        if (op->norm.weight) norm_rows(&op->norm, inputs, s->rows, n, inputs);
        copy_rows(x, s->rows, op->first, y);
        copy_rows(from_column(x, after), s->rows, x.stride - after, from_column(y, op->first + op->layer.outputs));
    }
    return apply_paged_linear(s, &op->layer, inputs, s->rows, from_column(y, op->first), w);
}

void apply_per_head(const matrix *matrices, int64_t heads, rows x, int64_t x_head, int64_t tokens, rows y,
                    int64_t y_head, workspace w) {
    int64_t n = inputs_of(matrices), copies = x_head ? heads : 1, each = tokens * most_input_bytes(0, n);
    input *inputs = TAKE(&w, input, copies * tokens);
    float **outputs = TAKE(&w, float *, heads * tokens);
    product *products = TAKE(&w, product, heads);
    uint8_t *memory = take(&w, copies * each);
    if (is_planning(w)) return;
    unsigned formats = 0;
    for (int64_t h = 0; h < heads; h++) {
        const matrix *m = &matrices[h];
        formats |= formats_of(m, tokens);
        for (int64_t t = 0; t < tokens; t++) outputs[h * tokens + t] = row(y, t) + h * y_head;
        products[h] =
            (product){m, tokens, inputs + h % copies * tokens, outputs + h * tokens, 0, 0, format_of(m, tokens)};
    }
    for (int64_t h = 0; h < copies; h++)
        prepare_inputs(formats, x.data + h * x_head, x.stride, n, tokens, memory + h * each, inputs + h * tokens);
    run_products(products, heads);
}
