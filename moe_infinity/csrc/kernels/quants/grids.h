/* GGUF's encodings of one to three bits, whose weights are looked up four or eight at a time.
 *
 * The matrix's `scales` point at the grid, which kernels/encodings.py makes. It has the ranks of the
 * weights' magnitudes, in two forms. An entry of 32 bits has twice those of weights i and i + 4 in the
 * nibbles of byte i. After all of those, an entry of 16 bits has them packed, for AVX-512.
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

INLINE int grid_size(int encoding) {
    return encoding >= IQ1_S ? 2048 : encoding == IQ2_S ? 1024 : encoding == IQ2_XS || encoding == IQ3_S ? 512 : 256;
}

/* By twice the rank, plus 1 for a negative weight. IQ1 has -1, 0 and 1, an eighth up or down. */
static const uint8_t iq2_quants[16] = {51, 35, 68, 18, 86, 0};
static const uint8_t iq3_xxs_quants[16] = {66, 58, 74, 50, 82, 42, 90, 34, 98, 26, 106, 18, 114, 10, 124, 0};
static const uint8_t iq3_s_quants[16] = {16, 14, 18, 12, 20, 10, 22, 8, 24, 6, 26, 4, 28, 2, 30, 0};
static const uint8_t iq1_quants[16] = {2, 0, 10, 8, 18, 16};

/* 32 weights. The ith eight have byte i of `signs`. A word's four indices give two `pairs`: its first
 * and third, and its second and fourth. */
typedef struct {
    uvec signs;
#if LANES == 16
    uvec pairs[4]; /* of entries */
#else
    uvec entries; /* those last looked up */
    const uint8_t *grid;
    const uint16_t (*indices)[2 * LANES];
#endif
} looked_up;

typedef struct {
    uint16_t pairs[SUPER / 32][4][2 * LANES];
} ALIGNED grid_indices;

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

INLINE int index_pairs(int encoding) { return is_iq3(encoding) ? 4 : 2; } /* for 32 weights */

/* Without AVX-512, indices go through memory. A load that soon follows its store waits for it, so a whole
 * block's are stored first. */
INLINE void store_indices(int encoding, block b, grid_indices *to) {
    if (LANES == 16 || !has_grid(encoding)) return;
    UNROLL for (int g = 0; g < SUPER / 32; g++) {
        UNROLL for (int i = 0; i < index_pairs(encoding); i++) {
            uvec indices = two_indices(encoding, b, g, i);
            memcpy(to->pairs[g][i], &indices, sizeof indices);
        }
    }
}

INLINE looked_up look_up(int encoding, block b, int g, const grid_indices *stored) {
    looked_up found = {signs_of(encoding, b, g)};
#if LANES == 16
    const int size = grid_size(encoding);
    UNROLL for (int i = 0; i < index_pairs(encoding); i++)
        found.pairs[i] = look_up_halves(b.grid + 4 * size, size, two_indices(encoding, b, g, i));
#else
    OPAQUE(stored); /* loads are cheaper than moves out of a vector */
    found.grid = b.grid, found.indices = stored->pairs[g];
#endif
    return found;
}

/* Twice the ranks of weights [4k, 4k + 4), which are in `entry`. k goes up from 0. */
INLINE bytes ranks_of(int encoding, looked_up *found, int entry, int k) {
    const int pair = entry / 4 * 2 + entry % 2, is_second = entry / 2 % 2;
#if LANES == 16
    uvec both = found->pairs[pair];
    uvec nibbles = is_second ? both >> 16 | (both >> 4 & 0xffff0000) : (both & 0xffff) | (both << 12 & 0xffff0000);
    return is_iq3(encoding) ? field(nibbles, 1, 3, 1) : field(nibbles, k % 2 * 2, 2, 1);
#else
    const uint16_t *indices = found->indices[pair] + is_second;
    if (is_iq3(encoding)) return (bytes)look_up_words(found->grid, indices);
    if (k % 2 == 0) found->entries = look_up_words(found->grid, indices);
    return field(found->entries, k % 2 * 4, 4, 0);
#endif
}

/* Quants [4k, 4k + 4) of those. */
INLINE bytes grid_quants(int encoding, looked_up *found, int k) {
    int eight = k / 2;
    if (encoding == IQ2_XS) eight = eight / 2 + eight % 2 * 2; /* it has neighbours in a word */
    bytes ranks = ranks_of(encoding, found, is_iq3(encoding) ? k : eight, k);
    bytes signs = pick_bytes(found->signs, eight * 0x01010101);
    const uint8_t *quants = encoding >= IQ1_S ? iq1_quants : encoding == IQ3_S ? iq3_s_quants
                            : encoding == IQ3_XXS ? iq3_xxs_quants : iq2_quants;
    return lookup(quants, odd_where(ranks, signs, (bytes)((uvec){0} + (0x08040201u << k % 2 * 4))));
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
