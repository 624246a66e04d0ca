/* GGUF's blocks of SUPER weights, each of which is d * scale * quant - d_min * min. Where there are
 * no mins, the scale times the zero quant serves, under d.
 *
 *   Q2_K    16 scales with their mins, 64 bytes of two bits, d, d_min
 *   Q3_K    32 bytes of third bits, 64 of two bits, 16 scales of six bits, d
 *   Q4_K    d, d_min, 8 scales and 8 mins of six bits, 128 bytes of nibbles
 *   Q5_K    the same, with 32 bytes of fifth bits before the nibbles
 *   Q6_K    128 bytes of nibbles, 64 of their two upper bits, 16 scales, d
 *   IQ4_XS  d, the scales' two upper bits, their nibbles, 128 bytes of nibbles
 *   TQ1_0   48 bytes of five digits in base 3, 4 bytes of four, d; every scale is 1
 *   TQ2_0   64 bytes of two bits, d; the same */
#pragma once

#include "grids.h"
#include "small.h"

/* A byte is a fraction of 256, whose digits are those of weights that lie 32, 16 or 4 apart. */
INLINE bytes ternary_digits(block b, int g, int k) {
    static const uint8_t powers[] = {1, 3, 9, 27, 81};
    const int later = 8 * (g - 5) + k;
    const int index = g < 5 ? k : later < 20 ? 8 + k % 4 : 12, digit = g < 5 ? g : later < 20 ? later / 4 : k % 4;
    bytes fraction = (bytes)word(b, index) * powers[digit];
    return (bytes)-(fraction > 85) + (bytes)-(fraction > 170);
}

/* Quants [4k, 4k + 4) of the gth 32. With a grid, those have been `found`. */
INLINE bytes super_quants(int encoding, block b, looked_up *found, int g, int k) {
    const int nibbles = g / 2 * 8 + k, nibble = g % 2 * 4, crumbs = g / 4 * 8 + k, crumb = g % 4 * 2;
    switch (encoding) {
    case Q2_K: return field(word(b, 4 + crumbs), crumb, 2, 0);
    case Q3_K: return field(word(b, 8 + crumbs), crumb, 2, 0) | field(word(b, k), g, 1, 2);
    case Q4_K: return field(word(b, 4 + nibbles), nibble, 4, 0);
    case Q5_K: return field(word(b, 12 + nibbles), nibble, 4, 0) | field(word(b, 4 + k), g, 1, 4);
    case Q6_K:
        return field(word(b, g / 4 * 16 + g % 2 * 8 + k), g % 4 / 2 * 4, 4, 0)
            | field(word(b, 32 + crumbs), crumb, 2, 4);
    case IQ4_XS: return from_iq4(low_then_high(b, 2 + 4 * g, k));
    case TQ1_0: return ternary_digits(b, g, k);
    case TQ2_0: return field(word(b, crumbs), crumb, 2, 0);
    default: return grid_quants(encoding, found, k);
    }
}

/* Scales or mins [4w, 4w + 4) of Q4_K or Q5_K. */
INLINE bytes six_bits(block b, int w, int is_min) {
    uvec own = word(b, 1 + is_min);
    return w ? field(word(b, 3), 4 * is_min, 4, 0) | field(own, 6, 2, 4) : field(own, 0, 6, 0);
}

/* Scales [4w, 4w + 4), a signed byte each. */
INLINE bytes super_scales(int encoding, block b, int w) {
    switch (encoding) {
    case Q2_K: return field(word(b, w), 0, 4, 0);
    case Q3_K: return (field(word(b, 24 + w % 2), w / 2 * 4, 4, 0) | field(word(b, 26), 2 * w, 2, 4)) - 32;
    case Q4_K: case Q5_K: return six_bits(b, w, 0);
    case Q6_K: return (bytes)word(b, 48 + w);
    case IQ4_XS:
        return (bytes)(four_fields(half_at(b, 1, w), 4) | four_fields(word(b, 0) >> (16 + 8 * w), 2) << 4) - 32;
    case TQ1_0: case TQ2_0: return (bytes){0} + 1;
    default: return (bytes)grid_scales(encoding, b, w);
    }
}

/* Signed bytes 0 and 2 of each word as two int16, or 1 and 3. */
INLINE ivec every_other(bytes v, int odd) { return (ivec)((shorts)((halves)v << 8 * !odd) >> 8); }

/* Two of mins [4w, 4w + 4), in the order of a `token_block`'s sums. */
INLINE ivec super_mins(int encoding, block b, int w, int odd) {
    const short zero = layouts[encoding].zero;
    if (zero) return (ivec)((shorts)every_other(super_scales(encoding, b, w), odd) * zero);
    return every_other(encoding == Q2_K ? field(word(b, w), 4, 4, 0) : six_bits(b, w, 1), odd);
}

/* d, and d_min. */
INLINE affine super_d(int encoding, block b) {
    uvec both = word(b, encoding == Q2_K ? 20 : 0);
    if (!layouts[encoding].zero) return (affine){from_halves(both), from_halves(both >> 16)};
    vec d = has_grid(encoding) ? grid_d(encoding, b) : encoding == IQ4_XS ? from_halves(both) : widen_f16(b.heads);
    return (affine){d, d};
}
