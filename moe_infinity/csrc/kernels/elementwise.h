/* Functions of each element, and of one row. */

/* e^x up to x = 88, within two units in the last place: 2^n times a Taylor polynomial of the rest. */
INLINE vec exponential(vec x) {
    ivec vanishes = x < -87.0f;
    vec shifted = madd(x, splat(1.44269504f), splat(0x1.8p23f)); /* n, in the low mantissa bits */
    vec n = shifted - 0x1.8p23f;
    vec r = madd(n, splat(-1.42860682e-6f), madd(n, splat(-0.693145752f), x)); /* ln 2, in two */
    static const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec series = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = madd(series, r, splat(terms[i]));
    return choose(vanishes, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

INLINE vec smaller(vec a, float limit) { return choose(a > limit, splat(limit), a); }
INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(smaller(-x, 88))); }
INLINE float lane_sum(vec v) { return sums(v, v, v, v)[0]; }

INLINE vec apply(int64_t function, float sharpness, vec x) {
    vec positive = choose(x < 0, splat(0), x);
    switch (function) {
    case SILU: return x * sigmoid(x * sharpness);
    case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case RELU: return positive;
    case RELU_SQUARED: return positive * positive;
    case SIGMOID: return sigmoid(x);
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

/* tanh. Near zero, where the sigmoid's form would lose digits, it is a Taylor polynomial. */
INLINE vec tangent(vec x) {
    vec s = x * x, near = x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
    return choose(s < 0.09f, near, 2 * sigmoid(2 * x) - 1);
}
