/* Functions of each element, and of one row. */
#include "functions.h"

INLINE vec apply(int64_t function, float sharpness, vec x) {
    vec positive = choose(x < 0, splat(0), x);
    switch (function) {
    case SILU: return x * sigmoid(x * sharpness);
    case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case RELU: return positive;
    case RELU_SQUARED: return positive * positive;
    case SIGMOID: return sigmoid(x);
    case TANH: return tangent(x);
    }
    for (int i = 0; i < LANES; i++)
        x[i] = function == GELU ? x[i] * erfcf(-0.707106781f * x[i]) / 2 : sqrtf(softplus(x[i]));
    return x;
}

static void activate(const activation *described, const float *gate, const float *up, float *y,
                     int64_t n) {
    const activation a = *described;
    float gates[BLOCK] = {0}, ups[BLOCK] = {0};
    for (int64_t at = 0; at < n; at += BLOCK) {
        int64_t count = MIN(BLOCK, n - at);
        for (int64_t i = 0; a.interleaved && i < count; i++)
            gates[i] = gate[2 * (at + i)], ups[i] = gate[2 * (at + i) + 1];
        for (int64_t i = 0; i < count; i += LANES) {
            vec v = a.interleaved ? load(gates + i) : load_up_to(gate + at + i, count - i);
            v = smaller(apply(a.function, a.sharpness, smaller(v, a.limit_before)), a.limit_after);
            if (a.gated) {
                vec u = a.interleaved ? load(ups + i) : load_up_to(up + at + i, count - i);
                v *= a.up_offset - smaller(-smaller(u, a.up_limit), a.up_limit);
            }
            store_up_to(y + at + i, v, count - i);
        }
    }
}

static void softmax(float *x, int64_t n) {
    float top = -INFINITY, total = 0;
    for (int64_t i = 0; i < n; i++) top = MAX(top, x[i]);
    for (int64_t i = 0; i < n; i += LANES)
        store_up_to(x + i, exponential(load_up_to(x + i, n - i) - top), n - i);
    for (int64_t i = 0; i < n; i++) total += x[i];
    for (int64_t i = 0; i < n; i++) x[i] /= total;
}

INLINE float dot(const float *a, const float *b, int64_t n) {
    vec total = {0};
    for (int64_t i = 0; i < n; i += LANES)
        total = madd(load_up_to(a + i, n - i), load_up_to(b + i, n - i), total);
    return lane_sum(total);
}

static void rms_norm(const float *x, const float *weight, float eps, float *y, int64_t n) {
    float scale = 1 / sqrtf(dot(x, x, n) / (float)n + eps);
    for (int64_t i = 0; i < n; i++) y[i] = weight[i] * (x[i] * scale);
}

static void add_scaled(float *restrict y, const float *x, float scale, int64_t n) {
    for (int64_t i = 0; i < n; i++) y[i] += scale * x[i];
}

static void round_to_f16(const float *x, int64_t n, uint16_t *to) {
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) store_f16(to + i, load(x + i));
    for (; i < n; i++) to[i] = to_f16(x[i]);
}
