/* Numbers in memory, one at a time. */
#pragma once

#include "core.h"

/* Checkpoints promise no alignment, so scalars are read through memcpy. */
INLINE uint16_t u16_at(const uint8_t *p, int64_t i) {
    uint16_t v;
    memcpy(&v, p + 2 * i, 2);
    return v;
}

INLINE uint32_t u32_at(const uint8_t *p, int64_t i) {
    uint32_t v;
    memcpy(&v, p + 4 * i, 4);
    return v;
}

INLINE float from_bits(uint32_t bits) {
    float v;
    memcpy(&v, &bits, 4);
    return v;
}

INLINE uint32_t to_bits(float v) { return u32_at((const uint8_t *)&v, 0); }

INLINE float from_f16(uint16_t h) {
    uint32_t sign = (uint32_t)(h & 0x8000) << 16, rest = h & 0x7fff;
    if (rest >= 0x7c00) return from_bits(sign | 0x7f800000 | rest << 13);
    if (rest < 0x0400) return from_bits(sign | to_bits((float)rest * 0x1p-24f));
    return from_bits(sign | ((rest << 13) + (112u << 23)));
}

/* Element i of an array of F32, BF16, F16 or E8M0. */
INLINE float float_at(int64_t type, const uint8_t *p, int64_t i) {
    switch (type) {
    case F32: return from_bits(u32_at(p, i));
    case BF16: return from_bits((uint32_t)u16_at(p, i) << 16);
    case F16: return from_f16(u16_at(p, i));
    default: return p[i] ? from_bits((uint32_t)p[i] << 23) : 0x1p-127f;
    }
}

/* Both round to nearest, ties to even. */
INLINE uint16_t to_bf16(float v) {
    uint32_t bits = to_bits(v);
    return v != v ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE uint16_t to_f16(float v) {
    uint32_t sign = to_bits(v) >> 16 & 0x8000, bits = to_bits(v) & 0x7fffffff;
    if (v != v) return 0x7e00;
    if (fabsf(v) >= 65520.0f) return sign | 0x7c00;
    if (fabsf(v) < 0x1p-14f) return sign | (to_bits(fabsf(v) + 0.5f) & 0x7ff);
    return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
