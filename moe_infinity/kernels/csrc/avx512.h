/* x86-64 with AVX-512 F and BW. isa_portable.c says what each primitive means. */
#ifdef __x86_64__
#ifdef EMULATE_AVX512 /* the tests run this file on any CPU, through SIMDe's intrinsics */
#include "avx512_emulation.h"
#else
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw")
#endif
#endif

#define LANES 16
#include "vector.h"

INLINE __m128i load16(const uint8_t *p) { return _mm_loadu_si128((const void *)p); }
INLINE __m256i load32(const uint8_t *p) { return _mm256_loadu_si256((const void *)p); }
INLINE vec madd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE ivec widen_i8(const uint8_t *p) { return (ivec)_mm512_cvtepi8_epi32(load16(p)); }
INLINE uvec widen_u16(const uint8_t *p) { return (uvec)_mm512_cvtepu16_epi32(load32(p)); }
INLINE vec widen_f16(const uint8_t *p) { return _mm512_cvtph_ps(load32(p)); }
INLINE vec pick(vec table, ivec index) { return _mm512_permutexvar_ps((__m512i)index, table); }

INLINE bytes nibbles(const uint8_t *p, int part) {
    (void)part;
    __m256i low = load32(p), high = _mm256_srli_epi16(low, 4);
    return (bytes)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1) & 15;
}

INLINE bytes lookup(const uint8_t *table, bytes index) {
    return (bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load16(table)), (__m512i)index);
}

INLINE bytes zip_low(bytes a, bytes b) {
    return (bytes)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b);
}

INLINE bytes zip_high(bytes a, bytes b) {
    return (bytes)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b);
}

INLINE quad sums(vec a, vec b, vec c, vec d) {
    vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    vec all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    return (_mm512_extractf32x4_ps(all, 0) + _mm512_extractf32x4_ps(all, 1)) +
           (_mm512_extractf32x4_ps(all, 2) + _mm512_extractf32x4_ps(all, 3));
}

#define ISA isa_avx512
#define ISA_NAME "avx512"
#include "isa.h"

#if defined(__clang__) && !defined(EMULATE_AVX512)
#pragma clang attribute pop
#endif
#endif
