/* Integer dot products with Arm's SDOT, which takes quants as signed. */
#include "extensions.h"
#if defined(__aarch64__) && EXTENSIONS
TARGET("arch=armv8.2-a+dotprod")
#include "neon.h"

INLINE ivec dot_add(ivec sums, bytes quants, bytes x) {
    return vdotq_s32(sums, (int8x16_t)quants, (int8x16_t)x);
}

INLINE ivec dot_signed(ivec sums, bytes quants, bytes x) { return dot_add(sums, quants, x); }

#define HALF_SUMS 0
#define TOP_QUANT 127
#define DOT bytes_dotprod
#include "integers.h"
#endif
