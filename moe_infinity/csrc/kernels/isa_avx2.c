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

INLINE ivec dot_signed(ivec sums, bytes quants, bytes x) {
    return dot_add(sums, (bytes)_mm256_abs_epi8((__m256i)quants), (bytes)_mm256_sign_epi8((__m256i)x, (__m256i)quants));
}

INLINE ivec dot_shorts(ivec sums, ivec a, ivec b) { return sums + (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

#define HALF_SUMS 1
#define TOP_QUANT 128
#define DOT bytes_avx2
#include "integers.h"
END_TARGET
#endif
