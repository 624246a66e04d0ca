/* x86-64 with AVX-512. */
#include "extensions.h"
#if defined(__x86_64__)
TARGET("avx512f,avx512bw")
#include "avx512.h"

#define ISA isa_avx512
#include "isa.h"

INLINE ivec dot_add(ivec sums, bytes quants, bytes x) {
    return (ivec)((halves)sums + (halves)_mm512_maddubs_epi16((__m512i)quants, (__m512i)x));
}

INLINE ivec dot_words(ivec sums) {
    return (ivec)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}

enum { HALF_SUMS = 1, TOP_QUANT = 128, TILE_QUANT = 32 };
#define DOT bytes_avx512
#include "dot.h"
END_TARGET
#endif
