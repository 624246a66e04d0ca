/* The kernels, written once over the primitives of whichever isa_*.c file includes this. */
#include "decode.h"
#include "matmul.h"

/* e^x within two units in the last place: 2^n times a Taylor polynomial of what is left. */
INLINE vec exponential(vec x) {
    ivec vanishes = x < -87.0f;
    x = choose(vanishes, splat(-87.0f), choose(x > 88.0f, splat(88.0f), x));
    vec shifted = madd(x, splat(1.44269504f), splat(0x1.8p23f)); /* n, in the low mantissa bits */
    vec n = shifted - 0x1.8p23f;
    vec r = madd(n, splat(-1.42860682e-6f), madd(n, splat(-0.693145752f), x)); /* ln 2, in two */
    static const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec series = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = madd(series, r, splat(terms[i]));
    return choose(vanishes, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

INLINE vec silu(vec x) { return x / (1.0f + exponential(-x)); }
INLINE float lane_sum(vec v) { return sums(v, v, v, v)[0]; }

static void swiglu(float *gate, const float *up, int64_t n) {
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) store(gate + i, silu(load(gate + i)) * load(up + i));
    if (i < n)
        store_first(gate + i, silu(load_first(gate + i, n - i)) * load_first(up + i, n - i), n - i);
}

static float exponentiate(float *x, int64_t n, float sink) {
    int64_t whole = n - n % LANES;
    vec tops = splat(sink), total = {0};
    for (int64_t i = 0; i < whole; i += LANES) tops = choose(load(x + i) > tops, load(x + i), tops);
    float top = sink;
    for (int i = 0; i < LANES; i++) top = MAX(top, tops[i]);
    for (int64_t i = whole; i < n; i++) top = MAX(top, x[i]);
    for (int64_t i = 0; i < whole; i += LANES) {
        vec e = exponential(load(x + i) - top);
        store(x + i, e);
        total += e;
    }
    float rest = expf(sink - top);
    for (int64_t i = whole; i < n; i++) rest += x[i] = expf(x[i] - top);
    return lane_sum(total) + rest;
}

static void rms_norm(const float *x, const float *weight, float eps, float *y, int64_t n) {
    int64_t whole = n - n % LANES;
    vec last = load_first(x + whole, n - whole), squares = last * last;
    for (int64_t i = 0; i < whole; i += LANES) squares = madd(load(x + i), load(x + i), squares);
    float scale = 1 / sqrtf(lane_sum(squares) / (float)n + eps);
    for (int64_t i = 0; i < n; i++) y[i] = weight[i] * (x[i] * scale);
}

const isa ISA = {ISA_NAME, multiply, accumulate, swiglu, exponentiate, rms_norm};
