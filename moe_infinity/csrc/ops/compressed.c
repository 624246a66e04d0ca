/* DeepSeek-V4's attention: one softmax over a window of tokens and over the compressed entries. */
#include "ops/attention.h"
#include "ops/ops.h"

typedef struct {
    const compressed_attention_op *op;
    const layer_state *state;
    const int64_t *places;
    const float *angles;
    rows projected, out;
} heads;

/* Each token's query heads, and then its one KV head. */
static void place_heads(const void *context, int64_t begin, int64_t end) {
    const heads *h = context;
    const compressed_attention_op *op = h->op;
    for (int64_t i = begin, size = op->head_size; i < end; i++) {
        int64_t t = i / (op->heads + 1), head = i % (op->heads + 1), is_query = head < op->heads;
        float *x = is_query ? row(h->projected, t) + head * size : row(h->projected, t + 1) - size;
        const norm_op *norm = is_query ? &op->q_norm : &op->kv_norm;
        cpu.vectors->rms_norm(x, norm->weight, norm->eps, x, size);
        rotate(&op->rope, h->angles, t, x);
        if (is_query) continue;
        store_token(&h->state->keys, x, 0, h->places[t]);
        store_token(&h->state->values, x, 0, h->places[t]);
    }
}

static void rotate_back(const void *context, int64_t begin, int64_t end) {
    const heads *h = context;
    const compressed_attention_op *op = h->op;
    float angles[2 * op->rope.pairs];
    for (int64_t t = begin; t < end; t++) {
        memcpy(angles, h->angles + 2 * t * op->rope.pairs, sizeof angles);
        scale_row(angles + op->rope.pairs, -1, op->rope.pairs);
        for (int64_t i = 0; i < op->heads; i++) rotate(&op->rope, angles, 0, row(h->out, t) + i * op->head_size);
    }
}

void run_compressed_attention(const compressed_attention_op *op, const step *s, const float *angles, rows projected,
                              float *out, workspace w) {
    pages shape = {.heads = 1, .width = op->head_size};
    attention a = {shape, {0}, shape, projected.data, op->sinks, op->heads, op->head_size, projected.stride,
                   op->heads * op->head_size, op->scale, .most_seen = op->most_seen};
    a.log_totals = TAKE(&w, float, s->rows * op->heads);
    if (is_planning(w)) return attend(&a, 0, s->size, out, w);
    const layer_state *state = &s->states[op->layer];
    const attention_metadata *window = &s->attention[state->pool];
    heads h = {op, state, window->places, angles, projected, {out, a.out_stride}};
    parallel(place_heads, &h, s->rows * (op->heads + 1), 4, 512);
    a.keys = a.values = state->keys;
    attend(&a, window, s->size, out, w);
    if (op->has_entries) {
        attention_metadata entries = with_chosen(s, state->compressor.pool, op->most_seen);
        a.keys = a.values = state->compressor.entries, a.continues = 1;
        attend(&a, &entries, s->size, out, w);
    }
    parallel(rotate_back, &h, s->rows, 1, 16);
}
