/* Recurrent mixers. One token updates a head's state where it lies. More go through scan_chunks.h. */
#include "ops/recurrent.h"

enum { TOKENS_AHEAD = 4 }; /* rows of activations are too far apart for the hardware to prefetch */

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
        for (int64_t i = 0; i < n; i++) before[k][i] = each->begins[sequence] ? state[i * taps + k] : 0;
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

/* What a head needs of one token. Its state decays, and takes in the key times a change: `rate` times
 * the value, which the delta rule first lessens by what the state gives for that key. */
typedef struct {
    const float *query, *key, *value;
    float *out, decay, rate;
} scan_token;

INLINE const float *normalised(const float *x, float factor, int64_t n, float *to) {
    factor /= sqrtf(dot(x, x, n) + 1e-6f);
    for (int64_t i = 0; i < n; i++) to[i] = x[i] * factor;
    return to;
}

/* `spare` has room for a query and a key. */
INLINE scan_token delta_token(const scan *s, int64_t head, int64_t t, float *spare) {
    const scan_op *m = s->mixer;
    int64_t n = m->key_width, group = head / (m->heads / m->groups);
    const float *x = s->convolved + t * m->channels, *projected = s->projected + t * s->stride;
    return (scan_token){
        .query = normalised(x + group * n, 1 / sqrtf((float)n), n, spare),
        .key = normalised(x + (m->groups + group) * n, 1, n, spare + n),
        .value = x + 2 * m->groups * n + head * m->value_width,
        .out = s->out + (t * m->heads + head) * m->value_width,
        .decay = expf(m->rates[head] * softplus(projected[m->step_columns[head]] + m->step_bias[head])),
        .rate = 1 / (1 + expf(-projected[m->beta_columns[head]])),
    };
}

INLINE scan_token mamba_token(const scan *s, int64_t head, int64_t t, int clamps) {
    const scan_op *m = s->mixer;
    const float *x = s->convolved + t * m->channels;
    const float *key = x + m->heads * m->value_width + head / (m->heads / m->groups) * m->key_width;
    float step = softplus(s->projected[t * s->stride + m->step_columns[head]] + m->step_bias[head]);
    if (clamps) step = MIN(MAX(step, m->least_step), m->most_step);
    return (scan_token){key + m->groups * m->key_width, key, x + head * m->value_width,
                        s->out + (t * m->heads + head) * m->value_width, expf(m->rates[head] * step), step};
}

/* `n` columns from `col` of the delta rule's state, which is [key_width][value_width]. */
INLINE void delta_columns(const scan_op *m, const scan_token *t, float overlap, float *state, int64_t col, int64_t n) {
    const int64_t rows = m->key_width, stride = m->value_width;
    const float *key = t->key, *query = t->query, decay = t->decay;
    vec by_key[WIDE] = {{0}}, by_query[WIDE] = {{0}}, change[WIDE];
    int64_t left[WIDE];
    UNROLL for (int j = 0; j < WIDE; j++) left[j] = MAX(0, n - j * LANES);
    for (int64_t i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < WIDE; j++) {
            vec now = load_up_to(state + i * stride + col + j * LANES, left[j]);
            by_key[j] = madd(now, splat(key[i]), by_key[j]), by_query[j] = madd(now, splat(query[i]), by_query[j]);
        }
    }
    UNROLL for (int j = 0; j < WIDE; j++) {
        change[j] = (load_up_to(t->value + col + j * LANES, left[j]) - decay * by_key[j]) * t->rate;
        store_up_to(t->out + col + j * LANES, decay * by_query[j] + overlap * change[j], left[j]);
    }
    for (int64_t i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < WIDE; j++) {
            float *own = state + i * stride + col + j * LANES;
            store_up_to(own, madd(splat(key[i]), change[j], load_up_to(own, left[j]) * decay), left[j]);
        }
    }
}

static void delta_step(const scan_op *m, const scan_token *t, float *state) {
    float overlap = dot(t->query, t->key, m->key_width);
    for (int64_t col = 0; col < m->value_width; col += WIDE * LANES) {
        if (col + WIDE * LANES <= m->value_width) delta_columns(m, t, overlap, state, col, WIDE * LANES);
        else delta_columns(m, t, overlap, state, col, m->value_width - col);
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

/* Its state is [value_width][key_width]. */
static void mamba_step(const scan_op *m, const scan_token *t, float *state) {
    int64_t n = m->key_width, r = 0;
    for (; r + GROUP <= m->value_width; r += GROUP) {
        quad total = mamba_rows(GROUP, state + r * n, n, t->decay, t->rate, t->value + r, t->key, t->query);
        memcpy(t->out + r, &total, sizeof total);
    }
    for (; r < m->value_width; r++)
        t->out[r] = mamba_rows(1, state + r * n, n, t->decay, t->rate, t->value + r, t->key, t->query)[0];
}

#include "scan_chunks.h"

/* With a decay for each row of the state, tokens go one by one. */
static void scan_by_channel(const scan *s, int64_t head, int64_t t, float *state, float *spare) {
    const scan_op *m = s->mixer;
    const float *steps = s->projected + t * s->stride + m->step_columns[head];
    for (int64_t i = 0; i < m->key_width; i++) {
        float step = steps[i] + m->step_bias[head * m->key_width + i], rate = m->rates[head];
        float decay = expf(m->least_exponent ? m->least_exponent / (1 + expf(rate * step)) : rate * softplus(step));
        for (float *x = state + i * m->value_width, *end = x + m->value_width; x < end; x += LANES)
            store_up_to(x, load_up_to(x, end - x) * decay, end - x);
    }
    scan_token token = delta_token(s, head, t, spare);
    token.decay = 1;
    delta_step(m, &token, state);
}

/* As in transformers, Mamba's step is not clamped for a sequence that adds one token to earlier ones. */
static void scan_head(const scan *s, int64_t sequence, int64_t head, void *scratch) {
    const scan_op *m = s->mixer;
    const scan_metadata *each = s->sequences;
    const int64_t size = m->key_width * m->value_width;
    const int64_t begin = each->bounds[sequence], end = each->bounds[sequence + 1];
    const int is_delta = m->rule == DELTA_RULE, is_step = end == begin + 1;
    float *state = slot(s->state, each->own[sequence]) + head * size;
    const chunk_memory memory = chunk_memory_in(m, scratch);
    if (!each->begins[sequence]) memset(state, 0, size * sizeof(float));
    for (int64_t i = 0; i < size; i += LINE / sizeof(float)) __builtin_prefetch(state + i, 0, 2);
    for (int64_t t = begin; m->rule == DELTA_BY_CHANNEL && t < end; t++) {
        scan_by_channel(s, head, t, state, memory.normalised);
        if (each->snapshots[t] >= 0) memcpy(slot(s->state, each->snapshots[t]) + head * size, state, 4 * size);
    }
    if (m->rule == DELTA_BY_CHANNEL) return;
    if (!is_step) move_state(m, state, memory.state, 1);
    for (int64_t t = begin; t < end;) {
        scan_token tokens[SCAN_TOKENS];
        int64_t count = 0;
        do {
            tokens[count] = is_delta ? delta_token(s, head, t, memory.normalised + 2 * count * m->key_width)
                                     : mamba_token(s, head, t, !each->begins[sequence] || !is_step);
            prefetch_floats(tokens[count++].value, m->value_width);
        } while (each->snapshots[t++] < 0 && t < end && count < SCAN_TOKENS);
        if (is_step) (is_delta ? delta_step : mamba_step)(m, tokens, state);
        else scan_chunk(m, tokens, count, memory);
        for (int64_t i = 0; !is_delta && i < count; i++)
            add_scaled(tokens[i].out, tokens[i].value, m->skips[head], m->value_width);
        if (!is_step && (t == end || each->snapshots[t - 1] >= 0)) move_state(m, state, memory.state, 0);
        if (each->snapshots[t - 1] >= 0)
            memcpy(slot(s->state, each->snapshots[t - 1]) + head * size, state, size * sizeof(float));
    }
}
