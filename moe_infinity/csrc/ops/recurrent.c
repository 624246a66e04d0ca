/* A recurrent mixer's division among threads. scan.h has the arithmetic. */
#include "ops/recurrent.h"

static void convolve_runs(const void *context, int64_t begin, int64_t end) {
    const scan *s = context;
    int64_t runs = s->mixer->channels / s->mixer->run;
    for (int64_t i = begin; i < end; i++) cpu.vectors->convolve(s, i / runs, i % runs);
}

static void scan_heads(const void *context, int64_t begin, int64_t end) {
    const scan *s = context;
    int64_t heads = s->mixer->heads;
    for (int64_t i = begin; i < end; i++) {
        if (s->mixer->kind == MAMBA_2) cpu.vectors->scan_mamba(s, i / heads, i % heads);
        else if (cpu.vectors->scan_delta(s, i / heads, i % heads)) *s->failed = 1;
    }
}

static void gate(const scan *s, int64_t token, float *y) {
    const mixer *m = s->mixer;
    const activation gating = plain(SILU, 1);
    for (int64_t h = 0; h < m->heads; h++, y += m->value_width) {
        const float *z = s->projected + token * s->stride + m->gate_columns[h];
        cpu.vectors->activate(&gating, z, y, y, m->value_width);
    }
}

static void gate_and_norm(const void *context, int64_t begin, int64_t end) {
    const scan *s = context;
    const mixer *m = s->mixer;
    int64_t width = m->heads * m->value_width;
    for (int64_t t = begin; t < end; t++) {
        float *y = s->out + t * width;
        if (m->kind == MAMBA_2) gate(s, t, y);
        for (int64_t at = 0; at < width; at += m->norm_width)
            cpu.vectors->rms_norm(y + at, m->norm_weights + at, m->eps, y + at, m->norm_width);
        if (m->kind == DELTA_RULE) gate(s, t, y);
    }
}

/* out[T][heads][value_width] from projected[T][stride] */
int moe_scan(const mixer *m, const sequences *each, const slots *conv, const slots *state,
             const float *projected, int64_t stride, float *out) {
    int64_t tokens = each->bounds[each->sequences];
    float *convolved = scratch(tokens * m->channels * sizeof(float));
    if (!convolved) return 1;
    _Atomic int failed = 0;
    scan s = {m, each, *conv, *state, projected, stride, convolved, out, &failed};
    parallel(convolve_runs, &s, each->sequences * (m->channels / m->run), 1, 8);
    parallel(scan_heads, &s, each->sequences * m->heads, 1, 4);
    if (!failed) parallel(gate_and_norm, &s, tokens, 2, 64);
    free(convolved);
    return failed;
}
