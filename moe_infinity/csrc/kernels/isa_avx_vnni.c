/* Integer dot products with AVX-VNNI. */
#include "extensions.h"
#if defined(__x86_64__) && EXTENSIONS
TARGET("avx2,fma,f16c,avxvnni")
#include "avx2.h"

INLINE ivec dot_add(ivec sums, bytes quants, bytes x) {
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)quants, (__m256i)x);
}

INLINE ivec dot_shorts(ivec sums, ivec a, ivec b) {
    return (ivec)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}

#define HALF_SUMS 0
#define TOP_QUANT 255
#define DOT bytes_avx_vnni
#include "integers.h"
#endif
