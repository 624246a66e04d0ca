/* Grouped attention between its projections: norms, rotation, the writes to the pages, and gates. */
#include "ops/attention.h"
#include "ops/ops.h"

typedef struct {
    const attention_op *op;
    const layer_state *state;
    const int64_t *places;
    const float *angles;
    rows projected, out;
} heads;

static void norm_and_rotate(const heads *h, int64_t token, float *x, int64_t count, int64_t stride,
                            const float *weight) {
    const attention_op *op = h->op;
    if (weight && !op->norms_heads) cpu.vectors->rms_norm(x, weight, op->eps, x, count * stride);
    for (float *head = x; head < x + count * stride; head += stride) {
        if (weight && op->norms_heads) cpu.vectors->rms_norm(head, weight, op->eps, head, op->head_size);
        rotate(&op->rope, h->angles, token, head, head);
    }
}

static void place_tokens(const void *context, int64_t begin, int64_t end) {
    const heads *h = context;
    const attention_op *op = h->op;
    int64_t size = op->head_size;
    for (int64_t t = begin; t < end; t++) {
        float *queries = row(h->projected, t), *keys = queries + (op->heads * size << op->gated);
        norm_and_rotate(h, t, queries, op->heads, size << op->gated, op->q_norm);
        norm_and_rotate(h, t, keys, op->kv_heads, size, op->k_norm);
        store_token(&h->state->keys, keys, size, h->places[t]);
        store_token(&h->state->values, keys + op->kv_heads * size, size, h->places[t]);
    }
}

static void gate_tokens(const void *context, int64_t begin, int64_t end) {
    const heads *h = context;
    const activation gating = plain(SIGMOID, 1);
    int64_t size = h->op->head_size;
    for (int64_t t = begin; t < end; t++) {
        for (int64_t head = 0; head < h->op->heads; head++) {
            float *y = row(h->out, t) + head * size;
            cpu.vectors->activate(&gating, row(h->projected, t) + (2 * head + 1) * size, y, y, size);
        }
    }
}

void run_attention(const attention_op *op, const step *s, const float *angles, rows projected, float *out,
                   workspace w) {
    pages shape = {.heads = op->kv_heads, .width = op->head_size};
    attention a = {shape, {0}, shape, projected.data, op->sinks, op->heads, op->head_size << op->gated,
                   projected.stride, op->heads * op->head_size, op->scale};
    if (is_planning(w)) return attend(&a, 0, s->size, out, w);
    const layer_state *state = &s->states[op->layer];
    const attention_metadata *metadata = &s->attention[state->pool];
    heads h = {op, state, metadata->places, angles, projected, {out, a.out_stride}};
    a.keys = state->keys, a.values = state->values;
    parallel(place_tokens, &h, s->size.tokens, 2, 64);
    attend(&a, metadata, s->size, out, w);
    if (op->gated) parallel(gate_tokens, &h, s->size.tokens, 2, 64);
}
