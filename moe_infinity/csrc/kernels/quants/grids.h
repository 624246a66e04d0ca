/* GGUF's encodings of one to three bits, whose weights are looked up four or eight at a time.
 *
 * The matrix's `scales` point at the grid. An entry has 16 bits: a nibble for each of four weights,
 * or for weights i and i + 4, which gives the rank of its magnitude. See kernels/encodings.py.
 *
 *   IQ2_XXS  d; for each 32, four indices, and a word of their signs and a scale
 *   IQ2_XS   d, 32 indices of nine bits with their signs, 16 scales
 *   IQ2_S    d, 32 indices, their signs, their two upper bits, 16 scales
 *   IQ3_XXS  d, 64 indices; for each 32, a word of signs and a scale
 *   IQ3_S    d, 64 indices, their ninth bits, signs, 8 scales
 *   IQ1_S    d, 32 indices; for each 32, their three upper bits, a scale and a shift
 *   IQ1_M    32 indices, their three upper bits and shifts; four scales and a nibble of d, four times */
#pragma once

#include "strips.h"

INLINE int has_grid(int encoding) { return encoding >= IQ2_XXS; }
INLINE int is_iq3(int encoding) { return encoding == IQ3_XXS || encoding == IQ3_S; }

/* By rank, plus 8 for a negative weight. IQ1 has -1, 0 and 1, shifted up or down by an eighth. */
static const uint8_t iq2_quants[16] = {51, 68, 86, [8] = 35, 18, 0};
static const uint8_t iq3_xxs_quants[16] = {66, 74, 82, 90, 98, 106, 114, 124, 58, 50, 42, 34, 26, 18, 10, 0};
static const uint8_t iq3_s_quants[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};
static const uint8_t iq1_quants[16] = {2, 10, 18, [8] = 0, 8, 16};

/* 32 weights. The ith eight have byte i of `signs`. A word's four indices give two `entries`: its
 * first and third, and its second and fourth. */
typedef struct {
    uvec entries[4], signs;
} looked_up;

INLINE uvec half_at(block b, int first, int index) { return word(b, first + index / 2) >> index % 2 * 16; }
INLINE uvec byte_at(block b, int first, int index) { return word(b, first + index / 4) >> index % 4 * 8 & 255; }

/* Seven signs in each byte get an eighth, which makes the negative ones even in number. */
INLINE uvec with_parity(uvec signs) {
    static const uint8_t odd[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return signs | (uvec)lookup(odd, field(signs ^ signs >> 4, 0, 4, 0));
}

/* Two indices' bits above their lowest eight, from fields `apart` bits from each other. */
INLINE uvec upper_bits(uvec fields, int first, int width, int apart) {
    return ((fields & 0xffff >> (16 - apart)) | fields >> apart << 16) << (8 - first) & ((1 << width) - 1) * 0x01000100;
}

INLINE uvec two_indices(int encoding, block b, int g, int i) {
    int at = is_iq3(encoding) ? 2 * g + i / 2 : encoding == IQ2_XXS ? 2 * g : g, odd = i % 2;
    uvec low = word(b, at) >> 8 * odd & 0x00ff00ff;
    switch (encoding) {
    case IQ2_XS: return word(b, 2 * g + i) & 0x01ff01ff;
    case IQ2_S: return low | upper_bits(byte_at(b, 16, g), 2 * odd, 2, 4);
    case IQ3_S: return low | upper_bits(byte_at(b, 16, g) >> i / 2 * 4, odd, 1, 2);
    case IQ1_S: return low | upper_bits(half_at(b, 8, g), 3 * odd, 3, 6);
    case IQ1_M: return low | upper_bits(half_at(b, 8, g), 4 * odd, 3, 8);
    default: return low;
    }
}

INLINE uvec signs_of(int encoding, block b, int g) {
    switch (encoding) {
    case IQ2_XXS: return with_parity(four_fields(word(b, 2 * g + 1), 7));
    case IQ2_XS: return with_parity((word(b, 2 * g) >> 9 & 0x007f007f) | (word(b, 2 * g + 1) >> 1 & 0x7f007f00));
    case IQ2_S: return word(b, 8 + g);
    case IQ3_XXS: return with_parity(four_fields(word(b, 16 + g), 7));
    case IQ3_S: return word(b, 18 + g);
    case IQ1_S: return (uvec)((ivec)(half_at(b, 8, g) << 16) >> 31);
    default: return (uvec)(((bytes)four_fields(half_at(b, 8, g), 4) & 8) != 0);
    }
}

INLINE looked_up look_up(int encoding, block b, int g) {
    const int size = encoding >= IQ1_S ? 2048 : encoding == IQ2_S ? 1024 : encoding == IQ2_XS || encoding == IQ3_S ? 512 : 256;
    looked_up found = {.signs = signs_of(encoding, b, g)};
    UNROLL for (int i = 0; i < 2 + 2 * is_iq3(encoding); i++)
        found.entries[i] = look_up_halves(b.grid, size, two_indices(encoding, b, g, i));
    return found;
}

/* Quants [4k, 4k + 4) of those. */
INLINE bytes grid_quants(int encoding, const looked_up *found, int k) {
    int eight = k / 2;
    if (encoding == IQ2_XS) eight = eight / 2 + eight % 2 * 2; /* it has neighbours in a word */
    int entry = is_iq3(encoding) ? k : eight;
    uvec both = found->entries[entry / 4 * 2 + entry % 2];
    uvec nibbles = entry & 2 ? both >> 16 | (both >> 4 & 0xffff0000) : (both & 0xffff) | (both << 12 & 0xffff0000);
    bytes ranks = is_iq3(encoding) ? field(nibbles, 0, 3, 0) : field(nibbles, k % 2 * 2, 2, 0);
    bytes signs = pick_bytes(found->signs, eight * 0x01010101);
    const uint8_t *quants = encoding >= IQ1_S ? iq1_quants : encoding == IQ3_S ? iq3_s_quants
                            : encoding == IQ3_XXS ? iq3_xxs_quants : iq2_quants;
    return lookup(quants, plus_8_where(ranks, signs, (bytes)((uvec){0} + (0x08040201u << k % 2 * 4))));
}

/* Scales [4w, 4w + 4), a byte each. */
INLINE uvec grid_scales(int encoding, block b, int w) {
    uvec small = {0};
    switch (encoding) {
    case IQ2_XS: small = four_fields(half_at(b, 16, w), 4); break;
    case IQ2_S: small = four_fields(half_at(b, 18, w), 4); break;
    case IQ3_S: small = four_fields(half_at(b, 26, w), 4); break;
    case IQ1_M: small = four_fields(half_at(b, 12, w), 3); break;
    default:
        UNROLL for (int i = 0, g = 4 * w; i < 4; i++, g++) {
            if (encoding == IQ1_S) small |= (half_at(b, 8, g) >> 12 & 7) << 8 * i;
            else small |= word(b, encoding == IQ2_XXS ? 2 * g + 1 : 16 + g) >> 28 << 8 * i;
        }
    }
    return 2 * small + 0x01010101;
}

INLINE vec grid_d(int encoding, block b) {
    if (encoding != IQ1_M) return widen_f16(b.heads) * (encoding == IQ3_S ? 1 : encoding == IQ3_XXS ? 0.25f : 0.125f);
    uvec d = {0};
    UNROLL for (int i = 0; i < 4; i++) d |= (half_at(b, 12, i) >> 12 & 15) << 4 * i;
    return from_halves(d) * 0.125f;
}
