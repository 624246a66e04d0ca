/* Any CPU. Its loops over lanes would take minutes to optimise in full. */
#ifdef __OPTIMIZE__
#pragma GCC optimize("O1")
#endif
#include "portable.h"

#define ISA isa_portable
#include "isa.h"

INLINE ivec dot_add(ivec sums, bytes quants, bytes x) {
    UNROLL for (int i = 0; i < 4 * LANES; i++) sums[i / 4] += quants[i] * (int8_t)x[i];
    return sums;
}

INLINE ivec dot_words(ivec sums) { return sums; }
enum { HALF_SUMS = 0, TOP_QUANT = 255, TILE_QUANT = 0 };
#define DOT bytes_portable
#include "dot.h"
