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

INLINE ivec dot_signed(ivec sums, bytes quants, bytes x) {
    __m512i flipped = _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)quants), (__m512i){0}, (__m512i)x);
    return dot_add(sums, (bytes)_mm512_abs_epi8((__m512i)quants), (bytes)flipped);
}

INLINE ivec dot_shorts(ivec sums, ivec a, ivec b) { return sums + (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

#define HALF_SUMS 1
#define TOP_QUANT 128
#define DOT bytes_avx512
#include "integers.h"
END_TARGET
#endif
