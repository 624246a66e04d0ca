/* Where each integer encoding keeps its quants, for the unpackers and for the kernels that multiply
 * them straight from memory. `encoding` is a constant wherever these are inlined. */
#pragma once

enum { SUPER = 256 }; /* weights in one of GGUF's large blocks */

/* Twice an FP4 value, plus 12. */
static const uint8_t fp4_quants[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
static const uint8_t iq4_quants[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                       129, 141, 153, 166, 181, 197, 217, 241};

/* Vector `part` of the 64 nibbles in 32 bytes: the low ones first, then the high ones. */
INLINE bytes nibbles(const uint8_t *p, int part) { return shifted_twice(p, part, 0, 4) & 15; }

INLINE vec widen_e8m0(const uint8_t *p) {
    ivec exponents = widen_i8(p) & 255;
    return choose(exponents == 0, splat(0x1p-127f), (vec)(exponents << 23));
}

/* Bytes that 32 weights take in a row, or SUPER of them. */
INLINE int stored_bytes(int encoding) {
    switch (encoding) {
    case INT8: return 32;
    case Q8_0: return 34;
    case Q4_0: case IQ4_NL: return 18;
    case Q4_1: return 20;
    case Q5_0: return 22;
    case Q5_1: return 24;
    case GGML_MXFP4: return 17;
    case Q2_K: return 84;
    case Q3_K: return 110;
    case Q4_K: return 144;
    case Q5_K: return 176;
    case Q6_K: return 210;
    case IQ4_XS: return 136;
    default: return 16;
    }
}

/* Vector `part` of the quants of the BLOCK weights at p, where groups have scales of their own.
 * GGUF's blocks end in their nibbles, and have any fifth bits just before those. */
INLINE bytes block_quants(int encoding, const uint8_t *p, int part) {
    const int size = stored_bytes(encoding), at = part * sizeof(bytes);
    ivec weight; /* the first of each word */
    UNROLL for (int i = 0; i < LANES; i++) weight[i] = at + 4 * i;
    switch (encoding) {
    case INT8: return (bytes)load(p + at) ^ 128;
    case INT4: return nibbles(p, part) ^ 8;
    case MXFP4: case UINT4: case NVFP4: {
        halves both = widen_bytes(p + at / 2);
        bytes quants = (bytes)((both | both << 4) & 0x0f0f);
        return encoding == UINT4 ? quants : lookup(fp4_quants, quants);
    }
    case Q8_0: return (bytes)choose(weight < 32, load(p + 2 + at), load(p + 4 + at)) ^ 128;
    }
    bytes quants = block_nibbles(p += size - 16, size, part);
    if (encoding == Q5_0 || encoding == Q5_1) {
        uvec bits = (uvec)choose(weight < 32, (vec)splat_word(p - 4), (vec)splat_word(p - 4 + size));
        /* The product moves each of four bits to a byte of its own. */
        return quants | (bytes)((bits >> (uvec)(weight & 31) & 15) * 0x02040810 & 0x10101010);
    }
    if (encoding == IQ4_NL) return lookup(iq4_quants, quants);
    return encoding == GGML_MXFP4 ? lookup(fp4_quants, quants) : quants;
}

/* Bits [shift, shift + width) of 32 bytes and then the next `width`, moved up to bit `place`. */
INLINE bytes bit_fields(const uint8_t *p, int part, int shift, int width, int place) {
    uvec fields = (uvec)shifted_twice(p, part, shift, shift + width) << place;
    return (bytes)(fields & (((1 << width) - 1) << place) * 0x01010101);
}

/* The same for BLOCK j of the SUPER weights at p. ggml.h lists each block's fields. */
INLINE bytes super_quants(int encoding, const uint8_t *p, int j, int part) {
    const int half = j / 2 * 32, shift = j % 2 * 4;
    switch (encoding) {
    case Q2_K: return bit_fields(p + 16 + half, part, shift, 2, 0);
    case Q3_K: return bit_fields(p + 32 + half, part, shift, 2, 0) | bit_fields(p, part, 2 * j, 1, 2);
    case Q4_K: return nibbles(p + 16 + 32 * j, part);
    case Q5_K: return nibbles(p + 48 + 32 * j, part) | bit_fields(p + 16, part, 2 * j, 1, 4);
    case Q6_K: {
        uvec low = (uvec)load(p + 2 * half + part * sizeof(bytes)) >> shift;
        return (bytes)(low & 0x0f0f0f0f) | bit_fields(p + 128 + half, part, shift, 2, 4);
    }
    default: return lookup(iq4_quants, block_nibbles(p + 8 + 32 * j, 16, part));
    }
}

/* The eight scales and eight mins of six bits in a Q4_K or Q5_K block, as bytes. */
INLINE void six_bit_words(const uint8_t *block, uint32_t *scales, uint32_t *mins) {
    uint32_t a = u32_at(block, 1), b = u32_at(block, 2), rest = u32_at(block, 3);
    scales[0] = a & 0x3f3f3f3f, scales[1] = (rest & 0x0f0f0f0f) | (a >> 2 & 0x30303030);
    mins[0] = b & 0x3f3f3f3f, mins[1] = (rest >> 4 & 0x0f0f0f0f) | (b >> 2 & 0x30303030);
}

/* A Q3_K block's 16 scales, as signed bytes. */
INLINE void q3_k_scales(const uint8_t *block, void *to) {
    UNROLL for (int i = 0; i < 4; i++) {
        uint32_t low = u32_at(block + 96, i % 2) >> i / 2 * 4, high = u32_at(block + 96, 2) >> 2 * i;
        uint32_t four = (((low & 0x0f0f0f0f) | (high & 0x03030303) << 4) + 0x60606060) ^ 0x80808080;
        memcpy((uint8_t *)to + 4 * i, &four, 4); /* each less 32 */
    }
}
