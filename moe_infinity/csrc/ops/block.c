/* The first half of a Llama-style layer: norm, mixer, residual, norm. */
#include "ops/layer.h"

typedef struct {
    const block *block;
    const float *x;
    float *total, *normed;
} residuals;

static void add_residuals(const void *context, int64_t begin, int64_t end) {
    const residuals *s = context;
    const block *b = s->block;
    int64_t hidden = b->output.outputs;
    for (int64_t at = begin * hidden; at < end * hidden; at += hidden) {
        const float *x = s->x + at, input_scale = b->input_scale, scale = b->residual_scale;
        float *restrict total = s->total + at;
        for (int64_t i = 0; i < hidden; i++) total[i] = x[i] * input_scale + total[i] * scale;
        cpu.vectors->rms_norm(total, b->output_norm, b->eps, s->normed + at, hidden);
    }
}

static int mix(const block *b, const void *memory, const rotation *turn, float *projected, float *mixed) {
    const slot_memory *m = memory;
    int64_t stride = b->input.outputs;
    if (b->kind == RECURRENT)
        return moe_scan(b->mixer, &m->sequences, &m->conv, &m->state, projected, stride, mixed);
    return (b->kind == LATENT ? mix_latent : mix_grouped)(b->mixer, memory, turn, projected, stride, mixed);
}

/* total[t] = x[t] plus its mixer's output, and normed[t] = the norm of that. */
int moe_block(const block *b, const void *memory, const rotation *turn, const float *x, float *total,
              float *normed) {
    int64_t tokens = turn->tokens, hidden = b->output.outputs, inner = inputs_of(b->output.matrices);
    float *projected = scratch(tokens * (b->input.outputs + inner) * sizeof(float));
    if (!projected) return 1;
    float *mixed = projected + tokens * b->input.outputs;
    moe_rms_norm(x, b->input_norm, b->eps, normed, tokens, hidden);
    int failed = moe_linear(&b->input, normed, hidden, tokens, projected) ||
                 mix(b, memory, turn, projected, mixed) ||
                 moe_linear(&b->output, mixed, inner, tokens, total);
    if (!failed) parallel(add_residuals, &(residuals){b, x, total, normed}, tokens, 4, 64);
    free(projected);
    return failed;
}
