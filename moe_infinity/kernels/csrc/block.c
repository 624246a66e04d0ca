/* The first half of a Llama-style layer: norm, attention, residual, norm. */
#include "layer.h"

typedef struct {
    const block *block;
    const rotation *rotation;
    const pages *keys, *values;
    const int64_t *places;
    const float *x;
    float *qkv, *attended, *total, *normed;
} step;

static void rotate(float *restrict head, const rotation *r, int64_t token) {
    const float *cos = r->cos + token * r->angles, *sin = r->sin + token * r->angles;
    int64_t pairs = r->pairs, second_angle = r->angles - pairs;
    for (int64_t i = 0; i < pairs; i++) {
        float first = head[i], second = head[pairs + i];
        head[i] = first * cos[i] - second * sin[i];
        head[pairs + i] = second * cos[second_angle + i] + first * sin[second_angle + i];
    }
}

static void place_tokens(const void *context, int64_t begin, int64_t end) {
    const step *s = context;
    const block *b = s->block;
    for (int64_t t = begin; t < end; t++) {
        float *head = s->qkv + t * b->qkv.outputs;
        for (int64_t h = 0; h < b->heads + s->keys->heads; h++) {
            const float *norm = h < b->heads ? b->q_norm : b->k_norm;
            if (norm) cpu.vectors->rms_norm(head, norm, b->eps, head, b->width);
            rotate(head, s->rotation, t);
            head += h < b->heads ? b->width << b->gated : b->width;
        }
        store_token(s->keys, head - s->keys->heads * b->width, b->width, s->places[t]);
        store_token(s->values, head, b->width, s->places[t]);
    }
}

static void gate_tokens(const void *context, int64_t begin, int64_t end) {
    const step *s = context;
    const block *b = s->block;
    const activation gating = plain(SIGMOID, 1);
    for (int64_t t = begin; t < end; t++) {
        for (int64_t h = 0; h < b->heads; h++) {
            const float *gate = s->qkv + t * b->qkv.outputs + (2 * h + 1) * b->width;
            float *y = s->attended + (t * b->heads + h) * b->width;
            cpu.vectors->activate(&gating, gate, y, y, b->width);
        }
    }
}

static void add_residuals(const void *context, int64_t begin, int64_t end) {
    const step *s = context;
    const block *b = s->block;
    int64_t hidden = b->output.outputs;
    for (int64_t at = begin * hidden; at < end * hidden; at += hidden) {
        const float *x = s->x + at, input_scale = b->input_scale, scale = b->residual_scale;
        float *restrict total = s->total + at;
        for (int64_t i = 0; i < hidden; i++) total[i] = x[i] * input_scale + total[i] * scale;
        cpu.vectors->rms_norm(total, b->output_norm, b->eps, s->normed + at, hidden);
    }
}

/* total[t] = x[t] plus its attention, and normed[t] = the norm of that. The keys and values go to
 * their `places` in the pages. */
int moe_block(const block *b, const float *x, const rotation *turn, const pages *keys,
              const pages *values, const int64_t *places, const reach *r, float *total,
              float *normed) {
    int64_t tokens = r->bounds[r->sequences], hidden = b->output.outputs, width = b->width;
    float *qkv = scratch(tokens * (b->qkv.outputs + b->heads * width) * sizeof(float));
    if (!qkv) return 1;
    step s = {b, turn, keys, values, places, x, qkv, qkv + tokens * b->qkv.outputs, total, normed};
    attention a = {*keys, {0}, *values, qkv, b->sinks, b->heads, width << b->gated, b->qkv.outputs,
                   b->scale, 0};
    moe_rms_norm(x, b->input_norm, b->eps, normed, tokens, hidden);
    int failed = moe_linear(&b->qkv, normed, hidden, tokens, qkv);
    if (!failed) parallel(place_tokens, &s, tokens, 2, 64);
    failed = failed || moe_attend(&a, r, s.attended);
    if (!failed && b->gated) parallel(gate_tokens, &s, tokens, 2, 64);
    failed = failed || moe_linear(&b->output, s.attended, b->heads * width, tokens, total);
    if (!failed) parallel(add_residuals, &s, tokens, 4, 64);
    free(qkv);
    return failed;
}
