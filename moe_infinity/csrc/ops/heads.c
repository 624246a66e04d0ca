/* Grouped attention between its projections: norms, rotation, the writes to the pages, and gates. */
#include "ops/attention.h"
#include "ops/ops.h"

typedef struct {
    const attention_op *op;
    const layer_state *state;
    const int64_t *places, *positions;
    const float *angles;
    rows projected, out;
} heads;

/* Norms that span all of a token's heads. */
static void norm_tokens(const void *context, int64_t begin, int64_t end) {
    const heads *h = context;
    const attention_op *op = h->op;
    int64_t width = op->heads * op->head_size << op->gated;
    for (int64_t t = begin; t < end; t++) {
        float *queries = row(h->projected, t), *keys = queries + width;
        if (op->q_norm) cpu.vectors->rms_norm(queries, op->q_norm, op->eps, queries, width);
        if (op->k_norm) cpu.vectors->rms_norm(keys, op->k_norm, op->eps, keys, op->kv_heads * op->head_size);
    }
}

static void store_head(pages p, int64_t head, const float *x, int64_t place) {
    p.data += head * p.head_stride, p.heads = 1;
    store_token(&p, x, 0, place);
}

/* Each token's query heads, and then its KV heads. */
static void place_heads(const void *context, int64_t begin, int64_t end) {
    const heads *h = context;
    const attention_op *op = h->op;
    int64_t size = op->head_size, each = op->heads + op->kv_heads;
    for (int64_t i = begin; i < end; i++) {
        int64_t t = i / each, head = i % each, kv_head = head - op->heads;
        float *x = row(h->projected, t) + (kv_head < 0 ? head << op->gated : (op->heads << op->gated) + kv_head) * size;
        const float *weight = kv_head < 0 ? op->q_norm : op->k_norm;
        float values[op->value_size];
        const float *own = op->values_are_keys ? x : x + (op->kv_heads - kv_head) * size + kv_head * op->value_size;
        if (kv_head >= 0) memcpy(values, own, sizeof values);
        if (weight && op->norms_heads) cpu.vectors->rms_norm(x, weight, op->eps, x, size);
        rotate(&op->rope, h->angles, t, x);
        if (kv_head < 0) {
            apply_temperature(&op->temperature, h->positions[t], x, size);
            continue;
        }
        if (op->v_norm) cpu.vectors->rms_norm(values, op->v_norm, op->eps, values, size);
        if (op->value_scale != 1) scale_row(values, op->value_scale, op->value_size);
        store_head(h->state->keys, kv_head, x, h->places[t]);
        store_head(h->state->values, kv_head, values, h->places[t]);
    }
}

static void gate_heads(const void *context, int64_t begin, int64_t end) {
    const heads *h = context;
    const activation gating = plain(SIGMOID, 1);
    int64_t size = h->op->head_size;
    for (int64_t i = begin; i < end; i++) {
        int64_t t = i / h->op->heads, head = i % h->op->heads;
        float *y = row(h->out, t) + head * size;
        cpu.vectors->activate(&gating, row(h->projected, t) + (2 * head + 1) * size, y, y, size);
    }
}

void run_attention(const attention_op *op, const step *s, const float *angles, rows projected, float *out,
                   workspace w) {
    pages keys = {.heads = op->kv_heads, .width = op->head_size};
    pages values = {.heads = op->kv_heads, .width = op->value_size};
    attention a = {keys, {0}, values, projected.data, op->sinks, op->heads, op->head_size << op->gated,
                   projected.stride, op->heads * op->value_size, op->scale, .most_seen = op->most_seen};
    if (is_planning(w)) return attend(&a, 0, s->size, out, w);
    const layer_state *state = &s->states[op->layer];
    const attention_metadata metadata = with_chosen(s, state->pool, op->most_seen);
    heads h = {op, state, metadata.places, s->positions, angles, projected, {out, a.out_stride}};
    a.keys = state->keys, a.values = state->values;
    if (!op->norms_heads && (op->q_norm || op->k_norm)) parallel(norm_tokens, &h, s->size.tokens, 2, 64);
    parallel(place_heads, &h, s->size.tokens * (op->heads + op->kv_heads), 2, 2048);
    attend(&a, &metadata, s->size, out, w);
    if (op->gated) parallel(gate_heads, &h, s->size.tokens * op->heads, 1, 1024);
}
