/* 64-bit Arm. */
#ifdef __aarch64__
#include "neon.h"

#define ISA isa_neon
#include "isa.h"

INLINE ivec dot_add(ivec sums, bytes quants, bytes x) {
    int8x16_t a = (int8x16_t)quants, b = (int8x16_t)x;
    int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b)), high = vmull_high_s8(a, b);
    return vpadalq_s16(sums, vpaddq_s16(low, high));
}

INLINE ivec dot_signed(ivec sums, bytes quants, bytes x) { return dot_add(sums, quants, x); }

#define HALF_SUMS 0
#define TOP_QUANT 127
#define DOT bytes_neon
#include "integers.h"
#endif
