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
INLINE vec load_up_to(const float *p, int64_t n) { return n >= LANES ? load(p) : load_first(p, n); }

INLINE void store_up_to(float *p, vec v, int64_t n) {
    if (n >= LANES) store(p, v);
    else store_first(p, v, n);
}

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

INLINE void prepare_bytes(int group, int is_rest, const float *x, int64_t n, uint8_t *restrict to) {
    float *scales = (float *)(to + n), *totals = (float *)(to + sums_at(n));
    for (int64_t g = 0; g < n / group; g++, x += group, to += group) {
        vec tops = {0}, total = {0}, rounded[32 / LANES];
        UNROLL for (int i = 0; i < group; i += LANES)
            tops = larger(tops, (vec)((uvec)load(x + i) & 0x7fffffff));
        float top = largest(tops), inverse = top > 1e-30f ? 127 / top : 0;
        UNROLL for (int i = 0; i < group / LANES; i++) {
            vec exact = load(x + i * LANES) * inverse;
            rounded[i] = exact + 0x1.8p23f; /* into the lowest byte */
            if (is_rest) rounded[i] = (exact - (rounded[i] - 0x1.8p23f)) * 254 + 0x1.8p23f;
            total += rounded[i] - 0x1.8p23f;
        }
        for (int i = 0; i < group; i++) to[i] = (uint8_t)u32_at((const uint8_t *)rounded, i);
        scales[g] = top / (is_rest ? 127 * 254 : 127), totals[g] = scales[g] * lane_sum(total);
    }
    memset(scales + n / group, 0, LINE), memset(totals + n / group, 0, LINE);
}

INLINE uvec rounded_to_bf16(const float *x) {
    uvec bits = (uvec)load(x);
    return (uvec)choose(load(x) == load(x), (vec)(bits + 0x7fff + (bits >> 16 & 1)), splat(NAN));
}

/* n is a multiple of BLOCK. */
static void prepare(int format, const float *x, int64_t n, uint8_t *to) {
    if (format == BYTES_32) prepare_bytes(32, 0, x, n, to);
    if (format == BYTES_16) prepare_bytes(16, 0, x, n, to);
    if (format == REST_32) prepare_bytes(32, 1, x, n, to);
    if (format == REST_16) prepare_bytes(16, 1, x, n, to);
    for (float *pairs = (float *)to; format == PAIRS && n > 0; n -= 32, x += 32, pairs += 16) {
        UNROLL for (int i = 0; i < 16; i += LANES) {
            uvec first = rounded_to_bf16(x + i), second = rounded_to_bf16(x + 16 + i);
            store(pairs + i, (vec)(first >> 16 | (second & 0xffff0000)));
        }
    }
}

/* tanh. Near zero, where the sigmoid's form would lose digits, it is a Taylor polynomial. */
INLINE vec tangent(vec x) {
    vec s = x * x, near = x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
    return choose(s < 0.09f, near, 2 * sigmoid(2 * x) - 1);
}
