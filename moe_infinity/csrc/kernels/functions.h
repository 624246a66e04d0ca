/* Functions of a vector of floats. */
#pragma once

INLINE vec widen(int type, const uint8_t *p, int64_t i) {
    if (type == F32) return load(p + 4 * i);
    return type == BF16 ? (vec)(widen_u16(p + 2 * i) << 16) : widen_f16(p + 2 * i);
}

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

/* Minus infinity in the lanes whose bits are clear. */
INLINE vec masked(vec scores, uint64_t bits) {
    uvec own;
    UNROLL for (int i = 0; i < LANES; i++) own[i] = 1u << i;
    return choose((own & (uint32_t)bits) != 0, scores, splat(-INFINITY));
}

/* tanh. Near zero, where the sigmoid's form would lose digits, it is a Taylor polynomial. */
INLINE vec tangent(vec x) {
    vec s = x * x, near = x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
    return choose(s < 0.09f, near, 2 * sigmoid(2 * x) - 1);
}
