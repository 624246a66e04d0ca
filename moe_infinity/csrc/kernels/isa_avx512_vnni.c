/* Integer dot products with AVX-512 VNNI. */
#include "extensions.h"
#if defined(__x86_64__) && EXTENSIONS
TARGET("avx512f,avx512bw,avx512vnni")
#include "avx512.h"

INLINE ivec dot_add(ivec sums, bytes quants, bytes x) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)quants, (__m512i)x);
}

INLINE ivec dot_words(ivec sums) { return sums; }
enum { HALF_SUMS = 0, TOP_QUANT = 255, TILE_QUANT = 255 };
#define DOT bytes_avx512_vnni
#include "dot.h"
#endif
