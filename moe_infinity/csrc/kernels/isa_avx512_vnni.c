/* Integer dot products with AVX-512 VNNI. */
#include "extensions.h"
#if defined(__x86_64__) && EXTENSIONS
TARGET("avx512f,avx512bw,avx512vnni")
#include "avx512.h"

INLINE ivec dot_add(ivec sums, bytes quants, bytes x) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)quants, (__m512i)x);
}

INLINE ivec dot_shorts(ivec sums, ivec a, ivec b) {
    return (ivec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

#define HALF_SUMS 0
#define TOP_QUANT 255
#define DOT bytes_avx512_vnni
#include "integers.h"
#endif
