/* Any CPU. Its loops over lanes would take minutes to optimise in full. */
#ifdef __OPTIMIZE__
#pragma GCC optimize("O1")
#endif
#include "portable.h"

#define ISA isa_portable
#include "isa.h"

static __attribute__((noinline)) ivec dot_add(ivec sums, bytes quants, bytes x) {
    UNROLL for (int i = 0; i < 4 * LANES; i++) sums[i / 4] += quants[i] * (int8_t)x[i];
    return sums;
}

static __attribute__((noinline)) ivec dot_shorts(ivec sums, ivec a, ivec b) {
    UNROLL for (int i = 0; i < 2 * LANES; i++) sums[i / 2] += ((shorts)a)[i] * ((shorts)b)[i];
    return sums;
}

#define HALF_SUMS 0
#define TOP_QUANT 255
#define DOT bytes_portable
#include "integers.h"
