/* A recurrent mixer's division among threads. scan.h has the arithmetic. */
#include "ops/recurrent.h"
#include "ops/ops.h"

static void convolve_runs(const void *context, int64_t begin, int64_t end) {
    const scan *s = context;
    int64_t runs = s->mixer->channels / s->mixer->run;
    for (int64_t i = begin; i < end; i++) cpu.vectors->convolve(s, i / runs, i % runs);
}

typedef struct {
    const scan *scan;
    thread_buffers buffers;
} scanning;

static void scan_heads(const void *context, int64_t begin, int64_t end) {
    const scanning *work = context;
    const scan *s = work->scan;
    int64_t heads = s->mixer->heads;
    void *buffer = borrow(&work->buffers);
    for (int64_t i = begin; i < end; i++) cpu.vectors->scan_head(s, i / heads, i % heads, buffer);
    give_back(buffer);
}

/* So many heads from `first`, whose results are at y. */
static void gate(const scan *s, int64_t token, int64_t first, int64_t count, float *y) {
    const scan_op *m = s->mixer;
    const activation gating = plain((int)m->gating, 1);
    for (int64_t h = first; h < first + count; h++, y += m->value_width) {
        const float *z = s->projected + token * s->stride + m->gate_columns[h];
        cpu.vectors->activate(&gating, z, y, y, m->value_width);
    }
}

/* Those that one norm spans, or all of them if it cuts a head. */
static int64_t heads_in_an_item(const scan_op *m) {
    return m->norm_width % m->value_width ? m->heads : m->norm_width / m->value_width;
}

static void gate_and_norm(const void *context, int64_t begin, int64_t end) {
    const scan *s = context;
    const scan_op *m = s->mixer;
    int64_t heads = heads_in_an_item(m), each = m->heads / heads, width = heads * m->value_width;
    for (int64_t i = begin; i < end; i++) {
        float *y = s->out + i * width;
        const float *weights = m->norm_weights + i % each * width;
        if (m->rule == MAMBA_2) gate(s, i / each, i % each * heads, heads, y);
        for (int64_t at = 0; at < width; at += m->norm_width)
            cpu.vectors->rms_norm(y + at, weights + at, m->eps, y + at, m->norm_width);
        if (m->rule != MAMBA_2) gate(s, i / each, i % each * heads, heads, y);
    }
}

/* out[T][heads][value_width] */
void run_scan(const scan_op *m, const layer_state *state, const scan_metadata *each, step_size size,
              rows projected, float *out, workspace w) {
    float *convolved = TAKE(&w, float, size.tokens * m->channels);
    thread_buffers buffers = take_for_threads(&w, scan_scratch(m));
    if (is_planning(w)) return;
    scan s = {m, each, state->conv, state->scan, projected.data, projected.stride, convolved, out};
    parallel(convolve_runs, &s, size.sequences * (m->channels / m->run), 1, 8);
    parallel(scan_heads, &(scanning){&s, buffers}, size.sequences * m->heads, 1, 4);
    parallel(gate_and_norm, &s, size.tokens * (m->heads / heads_in_an_item(m)), 2, 2048);
}
