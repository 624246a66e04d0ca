/* What the embeddings of n-grams add to each stream of the residual. */
#include "ops/ops.h"

enum { RUN = 128 }; /* channels that are convolved together */

typedef struct {
    const gate_ngrams_op *op;
    const step *step;
    rows x, normed, y;
} ngrams;

static void norm_stream(const norm_op *norm, int64_t at, const float *x, float *y, int64_t n) {
    cpu.vectors->rms_norm(x, norm->weight + at, norm->eps, y, n);
}

static void gate_values(const void *context, int64_t begin, int64_t end) {
    const ngrams *g = context;
    const gate_ngrams_op *op = g->op;
    for (int64_t i = begin, hidden = g->y.stride, n = hidden / op->streams; i < end; i++) {
        int64_t t = i / op->streams, at = i % op->streams * n;
        float *key = row(g->x, t) + at, *y = row(g->y, t) + at;
        norm_stream(&op->key_norm, at, key, key, n);
        norm_stream(&op->query_norm, at, g->step->residual + t * hidden + at, y, n);
        float score = cpu.vectors->dot(key, y, n) / sqrtf((float)n);
        score = score ? copysignf(sqrtf(MAX(fabsf(score), 1e-6f)), score) : 0;
        scale_row(memcpy(y, row(g->x, t) + hidden, n * sizeof(float)), 1 / (1 + expf(-score)), n);
        norm_stream(&op->conv_norm, at, y, row(g->normed, t) + at, n);
    }
}

/* The state is each channel's last inputs. */
static void convolve_runs(const void *context, int64_t begin, int64_t end) {
    const ngrams *g = context;
    const gate_ngrams_op *op = g->op;
    const scan_metadata *each = &g->step->scan;
    const slots states = g->step->states[op->layer].ngram_conv;
    const activation silu = plain(SILU, 0);
    const int64_t kept = (op->taps - 1) * op->dilation, channels = g->y.stride, runs = ceil_div(channels, RUN);
    for (int64_t item = begin; item < end; item++) {
        int64_t s = item / runs, at = item % runs * RUN, n = MIN(RUN, channels - at), last = each->bounds[s + 1] - 1;
        float *state = states.data + each->own[s] * states.stride + at * kept, before[kept][RUN], sum[RUN];
        const float *window[kept + 1];
        for (int64_t k = 0; k < kept; k++) {
            for (int64_t i = 0; i < n; i++) before[k][i] = each->begins[s] ? state[i * kept + k] : 0;
            window[k + 1] = before[k];
        }
        for (int64_t t = each->bounds[s]; t <= last; t++) {
            memmove(window, window + 1, kept * sizeof *window), window[kept] = row(g->normed, t) + at;
            memset(sum, 0, sizeof sum);
            for (int64_t k = 0; k < op->taps; k++)
                for (int64_t i = 0; i < n; i++)
                    sum[i] += op->conv_weights[k * channels + at + i] * window[k * op->dilation][i];
            cpu.vectors->activate(&silu, sum, 0, sum, n);
            cpu.vectors->add_scaled(row(g->y, t) + at, sum, 1, n);
            if (t < last && each->snapshots[t] < 0) continue;
            for (int64_t k = 0; k < kept; k++)
                for (int64_t i = 0; i < n; i++) state[i * kept + k] = window[k + 1][i];
            if (each->snapshots[t] >= 0)
                memcpy(states.data + each->snapshots[t] * states.stride + at * kept, state, n * kept * sizeof(float));
        }
    }
}

void gate_ngrams(const gate_ngrams_op *op, const step *s, rows x, rows y, workspace w) {
    ngrams g = {op, s, x, {TAKE(&w, float, s->rows * y.stride), y.stride}, y};
    if (is_planning(w)) return;
    parallel(gate_values, &g, s->rows * op->streams, 1, 64);
    parallel(convolve_runs, &g, s->size.sequences * ceil_div(y.stride, RUN), 1, 8);
}
