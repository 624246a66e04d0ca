/* The encodings that have a float scale for each group. */
#pragma once

#include "strips.h"

/* Twice an FP4 value, plus 12. */
static const uint8_t fp4_quants[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
static const uint8_t iq4_quants[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                       129, 141, 153, 166, 181, 197, 217, 241};

/* Where quants are taken as signed, the compiler cancels the last step against that. */
INLINE bytes from_iq4(bytes nibbles) {
    return TOP_QUANT < 255 ? shuffle_bytes(sixteen_each(iq4_quants) ^ 128, nibbles) ^ 128 : lookup(iq4_quants, nibbles);
}

/* Of 32 nibbles in the four words from `first`: the low ones, and then the high ones. */
INLINE bytes low_then_high(block b, int first, int k) { return field(word(b, first + k % 4), k / 4 * 4, 4, 0); }

/* The same for each word by itself. */
INLINE bytes split_nibbles(block b, int k) { return field(word(b, k / 2), k % 2 * 4, 4, 0); }

/* The product moves each of four bits to a byte of its own. */
INLINE bytes fifth_bits(uvec bits, int k) { return (bytes)((bits >> 4 * k & 15) * 0x02040810 & 0x10101010); }

/* Quants [4k, 4k + 4) of the gth 32. */
INLINE bytes small_quants(int encoding, block b, int g, int k) {
    switch (encoding) {
    case INT8: case Q8_0: return (bytes)word(b, k) ^ 128;
    case INT4: return field(word(b, k), g % 2 * 4, 4, 0) ^ 8;
    case UINT4: return split_nibbles(b, k);
    case MXFP4: case NVFP4: return lookup(fp4_quants, split_nibbles(b, k));
    case Q4_0: return low_then_high(b, 0, k);
    case Q4_1: return low_then_high(b, 1, k);
    case Q5_0: return low_then_high(b, 1, k) | fifth_bits(word(b, 0), k);
    case Q5_1: return low_then_high(b, 2, k) | fifth_bits(word(b, 1), k);
    case IQ4_NL: return from_iq4(low_then_high(b, 0, k));
    case GGML_NVFP4: return lookup(fp4_quants, field(word(b, 1 + g % 2 * 4 + k / 4 * 2 + k % 2), k / 2 % 2 * 4, 4, 0));
    case Q1_0: return field((uvec)fifth_bits(word(b, g % 4), k), 4, 1, 1);
    case Q2_0: return (bytes)four_fields(word(b, g % 2 * 2 + k / 4) >> k % 4 * 8, 2);
    default: return lookup(fp4_quants, low_then_high(b, 0, k));
    }
}

typedef struct {
    vec scale, offset;
} affine;

/* FP8 without a sign, whose NaN counts as zero, under the matrix's own scale. FP4's quants are doubled. */
INLINE vec nvfp4_scale(const span *s, uvec bits) {
    return choose(bits == 127, splat(0), from_halves(bits << 7)) * (0x1p7f * float_at(F32, s->grid, 0));
}

INLINE affine small_scale(int encoding, const span *s, block b, int part, int64_t group) {
    if (!layouts[encoding].zero) return (affine){from_halves(word(b, 0)), from_halves(word(b, 0) >> 16)};
    vec scale = has_scales_apart(encoding) ? load(s->scales[group] + part * LANES)
                : encoding == GGML_NVFP4   ? nvfp4_scale(s, word(b, 0) >> group % 4 * 8 & 127)
                : encoding == GGML_MXFP4   ? from_e8m0((uvec)widen_i8(b.heads) & 255) * 0.5f
                                           : widen_f16(b.heads);
    return (affine){scale, scale * (float)-layouts[encoding].zero};
}
