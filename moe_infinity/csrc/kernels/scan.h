/* Recurrent mixers, one token after another. A head's state stays in the nearest caches for a whole
 * chunk, so the scan costs a few multiply-adds for each of its elements and tokens. */
#include "ops/recurrent.h"

enum {
    SLAB = 2 * LANES,  /* columns of the delta rule's state that are scanned together */
    TOKENS_AHEAD = 4,  /* rows of activations are too far apart for the hardware to prefetch */
};

INLINE float *slot(slots all, int64_t index) { return all.data + index * all.stride; }

INLINE void prefetch_floats(const float *p, int64_t n) {
    for (int64_t i = 0; i < n; i += LINE / sizeof(float)) __builtin_prefetch(p + i);
}

/* A causal convolution and SiLU, over one run of channels. The state is each one's last inputs. */
static void convolve(const scan *s, int64_t sequence, int64_t run) {
    const scan_op *m = s->mixer;
    const scan_metadata *each = s->sequences;
    int64_t n = m->run, taps = m->taps, channel = run * n;
    float *state = slot(s->conv, each->own[sequence]) + channel * taps, before[taps][n];
    const float *window[taps];
    for (int64_t k = 0; k < taps; k++) {
        for (int64_t i = 0; i < n; i++) before[k][i] = each->fresh[sequence] ? 0 : state[i * taps + k];
        window[k] = before[k];
    }
    for (int64_t t = each->bounds[sequence], end = each->bounds[sequence + 1]; t < end; t++) {
        for (int64_t k = 1; k < taps; k++) window[k - 1] = window[k];
        window[taps - 1] = s->projected + t * s->stride + m->run_columns[run];
        if (t + TOKENS_AHEAD < end) prefetch_floats(window[taps - 1] + TOKENS_AHEAD * s->stride, n);
        for (int64_t i = 0; i < n; i += LANES) {
            vec sum = load_up_to(m->conv_bias + channel + i, n - i);
            for (int64_t k = 0; k < taps; k++) {
                vec weight = load_up_to(m->conv_weights + k * m->channels + channel + i, n - i);
                sum = madd(weight, load_up_to(window[k] + i, n - i), sum);
            }
            store_up_to(s->convolved + t * m->channels + channel + i, sum * sigmoid(sum), n - i);
        }
        if (t + 1 < end && each->snapshots[t] < 0) continue;
        for (int64_t k = 0; k < taps; k++)
            for (int64_t i = 0; i < n; i++) state[i * taps + k] = window[k][i];
        if (each->snapshots[t] >= 0)
            memcpy(slot(s->conv, each->snapshots[t]) + channel * taps, state, 4 * n * taps);
    }
}

/* What the delta rule needs of one token. */
typedef struct {
    const float *query, *key, *value;
    float *out, decay, beta, overlap; /* the last is the query times the key */
} delta_token;

/* `width` columns from `col`. Each token's update of the state is made in the pass that reads the
 * state for the next. */
INLINE void scan_slab(float *state, int64_t stride, int64_t rows, int64_t col, int64_t width,
                      const delta_token *tokens, int64_t count, vec (*slab)[2]) {
    int64_t left[2] = {width, MAX(0, width - LANES)};
    vec change[2] = {{0}};
    for (int64_t i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < 2; j++)
            slab[i][j] = load_up_to(state + i * stride + col + j * LANES, left[j]);
    const float *last_key = tokens->key;
    float last_decay = 1;
    for (const delta_token *t = tokens; t < tokens + count; last_key = t->key, last_decay = t++->decay) {
        vec by_key[2] = {{0}}, by_query[2] = {{0}};
        const float *key = t->key, *query = t->query;
        for (int64_t i = 0; i < rows; i++) {
            UNROLL for (int j = 0; j < 2; j++) {
                vec now = slab[i][j] = madd(splat(last_key[i]), change[j], slab[i][j] * last_decay);
                by_key[j] = madd(now, splat(key[i]), by_key[j]);
                by_query[j] = madd(now, splat(query[i]), by_query[j]);
            }
        }
        UNROLL for (int j = 0; j < 2; j++) {
            vec value = load_up_to(t->value + col + j * LANES, left[j]);
            change[j] = (value - t->decay * by_key[j]) * t->beta;
            store_up_to(t->out + col + j * LANES, t->decay * by_query[j] + t->overlap * change[j], left[j]);
        }
    }
    for (int64_t i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < 2; j++) {
            vec now = madd(splat(last_key[i]), change[j], slab[i][j] * last_decay);
            store_up_to(state + i * stride + col + j * LANES, now, left[j]);
        }
    }
}

INLINE void normalise(const float *x, float factor, int64_t n, float *to) {
    factor /= sqrtf(dot(x, x, n) + 1e-6f);
    for (int64_t i = 0; i < n; i++) to[i] = x[i] * factor;
}

/* The gated delta rule. A head's state is [key_width][value_width]. */
static void scan_delta(const scan *s, int64_t sequence, int64_t head, void *scratch) {
    const scan_op *m = s->mixer;
    const scan_metadata *each = s->sequences;
    int64_t rows = m->key_width, width = m->value_width, size = rows * width;
    int64_t group = head / (m->heads / m->groups), end = each->bounds[sequence + 1];
    float *state = slot(s->state, each->own[sequence]) + head * size;
    vec(*slab)[2] = scratch;
    if (each->fresh[sequence]) memset(state, 0, size * sizeof(float));
    for (int64_t i = 0; i < size; i += LINE / sizeof(float)) __builtin_prefetch(state + i, 0, 2);
    for (int64_t t = each->bounds[sequence]; t < end;) {
        delta_token tokens[SCAN_TOKENS];
        int64_t count = 0;
        do {
            const float *x = s->convolved + t * m->channels, *projected = s->projected + t * s->stride;
            float *query = (float *)(slab + rows) + 2 * count * rows, *key = query + rows;
            normalise(x + group * rows, 1 / sqrtf((float)rows), rows, query);
            normalise(x + (m->groups + group) * rows, 1, rows, key);
            float step = softplus(projected[m->step_columns[head]] + m->step_bias[head]);
            tokens[count] = (delta_token){
                .query = query,
                .key = key,
                .value = x + 2 * m->groups * rows + head * width,
                .out = s->out + (t * m->heads + head) * width,
                .decay = expf(m->rates[head] * step),
                .beta = 1 / (1 + expf(-projected[m->beta_columns[head]])),
                .overlap = dot(query, key, rows),
            };
            prefetch_floats(tokens[count++].value, width);
        } while (each->snapshots[t++] < 0 && t < end && count < SCAN_TOKENS);
        for (int64_t col = 0; col < width; col += SLAB) {
            if (col + SLAB <= width) scan_slab(state, width, rows, col, SLAB, tokens, count, slab);
            else scan_slab(state, width, rows, col, width - col, tokens, count, slab);
        }
        if (each->snapshots[t - 1] >= 0)
            memcpy(slot(s->state, each->snapshots[t - 1]) + head * size, state, size * sizeof(float));
    }
}

/* `rows` rows of Mamba's state take in x, and give their products with c. */
INLINE quad mamba_rows(int rows, float *state, int64_t n, float decay, float step, const float *x,
                       const float *b, const float *c) {
    vec acc[GROUP] = {{0}}, scaled[GROUP];
    UNROLL for (int r = 0; r < rows; r++) scaled[r] = splat(step * x[r]);
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        UNROLL for (int r = 0; r < rows; r++) {
            vec now = madd(load(b + i), scaled[r], load(state + r * n + i) * decay);
            store(state + r * n + i, now);
            acc[r] = madd(now, load(c + i), acc[r]);
        }
    }
    quad total = sums(acc[0], acc[1], acc[2], acc[3]);
    for (; i < n; i++)
        for (int r = 0; r < rows; r++)
            total[r] += c[i] * (state[r * n + i] = b[i] * step * x[r] + state[r * n + i] * decay);
    return total;
}

/* Mamba-2. A head's state is [value_width][key_width]. As in transformers, a step is not clamped
 * for a sequence that adds one token to earlier ones. */
static void scan_mamba(const scan *s, int64_t sequence, int64_t head) {
    const scan_op *m = s->mixer;
    const scan_metadata *each = s->sequences;
    int64_t n = m->key_width, rows = m->value_width, size = rows * n;
    int64_t group = head / (m->heads / m->groups), end = each->bounds[sequence + 1];
    int clamps = each->fresh[sequence] || end > each->bounds[sequence] + 1;
    float *state = slot(s->state, each->own[sequence]) + head * size;
    if (each->fresh[sequence]) memset(state, 0, size * sizeof(float));
    for (int64_t t = each->bounds[sequence]; t < end; t++) {
        const float *x = s->convolved + t * m->channels + head * rows;
        const float *b = s->convolved + t * m->channels + m->heads * rows + group * n;
        const float *c = b + m->groups * n, *raw = s->projected + t * s->stride + m->step_columns[head];
        if (t + 1 < end) {
            prefetch_floats(x + m->channels, rows), prefetch_floats(raw + s->stride, 1);
            prefetch_floats(b + m->channels, n), prefetch_floats(c + m->channels, n);
        }
        float step = softplus(*raw + m->step_bias[head]), *y = s->out + (t * m->heads + head) * rows;
        if (clamps) step = MIN(MAX(step, m->least_step), m->most_step);
        float decay = expf(m->rates[head] * step);
        int64_t r = 0;
        for (; r + GROUP <= rows; r += GROUP) {
            quad total = mamba_rows(GROUP, state + r * n, n, decay, step, x + r, b, c);
            memcpy(y + r, &total, sizeof total);
        }
        for (; r < rows; r++) y[r] = mamba_rows(1, state + r * n, n, decay, step, x + r, b, c)[0];
        add_scaled(y, x, m->skips[head], rows);
        if (each->snapshots[t] >= 0)
            memcpy(slot(s->state, each->snapshots[t]) + head * size, state, size * sizeof(float));
    }
}
