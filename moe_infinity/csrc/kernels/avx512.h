/* x86-64 with AVX-512 F and BW. portable.h says what each primitive means. */
#define LANES 16
#include "vector.h"

INLINE __m128i load16(const uint8_t *p) { return _mm_loadu_si128((const void *)p); }
INLINE __m256i load32(const uint8_t *p) { return _mm256_loadu_si256((const void *)p); }
INLINE vec madd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE ivec widen_i8(const uint8_t *p) { return (ivec)_mm512_cvtepi8_epi32(load16(p)); }
INLINE uvec widen_u16(const uint8_t *p) { return (uvec)_mm512_cvtepu16_epi32(load32(p)); }
INLINE vec widen_f16(const uint8_t *p) { return _mm512_cvtph_ps(load32(p)); }
INLINE halves widen_bytes(const uint8_t *p) { return (halves)_mm512_cvtepu8_epi16(load32(p)); }

INLINE bytes shifted_twice(const uint8_t *p, int part, int a, int b) {
    (void)part;
    uvec both = (uvec)_mm512_broadcast_i64x4(load32(p));
    return (bytes)(both >> (uvec){a, a, a, a, a, a, a, a, b, b, b, b, b, b, b, b});
}

INLINE bytes block_nibbles(const uint8_t *p, int64_t step, int part) {
    (void)part;
    __m512i both = _mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(load16(p)), 0xff00, load16(p + step));
    return (bytes)((uvec)both >> (uvec){0, 0, 0, 0, 4, 4, 4, 4, 0, 0, 0, 0, 4, 4, 4, 4}) & 15;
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

INLINE vec zip_words_low(vec a, vec b) { return _mm512_unpacklo_ps(a, b); }
INLINE vec zip_words_high(vec a, vec b) { return _mm512_unpackhi_ps(a, b); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE float largest(vec v) { return _mm512_reduce_max_ps(v); }

INLINE vec gather_quads(const uint8_t *p, int64_t step) {
    __m512i v = _mm512_castsi128_si512(load16(p));
    v = _mm512_inserti32x4(v, load16(p + step), 1);
    v = _mm512_inserti32x4(v, load16(p + 2 * step), 2);
    return (vec)_mm512_inserti32x4(v, load16(p + 3 * step), 3);
}

INLINE vec even_quads(vec a, vec b) { return _mm512_shuffle_f32x4(a, b, 0x88); }
INLINE vec odd_quads(vec a, vec b) { return _mm512_shuffle_f32x4(a, b, 0xdd); }

INLINE vec spread(const float *p, int group) {
    ivec index = (ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} / (group / 4);
    __m512i few = _mm512_castsi128_si512(load16((const uint8_t *)p));
    return _mm512_permutexvar_ps((__m512i)index, (vec)few);
}
