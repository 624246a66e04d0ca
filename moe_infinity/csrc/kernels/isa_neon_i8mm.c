/* Integer dot products with Arm's USDOT, of the i8mm extension. */
#include "extensions.h"
#if defined(__aarch64__) && EXTENSIONS
TARGET("arch=armv8.2-a+i8mm")
#include "neon.h"

INLINE ivec dot_add(ivec sums, bytes quants, bytes x) {
    return vusdotq_s32(sums, quants, (int8x16_t)x);
}


#define HALF_SUMS 0
#define TOP_QUANT 255
#define DOT bytes_i8mm
#include "integers.h"
#endif
