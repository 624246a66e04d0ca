/* x86-64 with AVX2. */
#include "extensions.h"
#if defined(__x86_64__)
TARGET("avx2,fma,f16c")
#include "avx2.h"

#define ISA isa_avx2
#include "isa.h"

INLINE ivec dot_add(ivec sums, bytes quants, bytes x) {
    return (ivec)((halves)sums + (halves)_mm256_maddubs_epi16((__m256i)quants, (__m256i)x));
}

INLINE ivec dot_words(ivec sums) {
    return (ivec)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

enum { HALF_SUMS = 1, TOP_QUANT = 128, TILE_QUANT = 32 };
#define DOT bytes_avx2
#include "dot.h"
END_TARGET
#endif
