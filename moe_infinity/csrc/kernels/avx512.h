/* x86-64 with AVX-512 F and BW. portable.h says what each primitive means. */
#define LANES 16
#include "vector.h"

INLINE __m128i load16(const uint8_t *p) { return _mm_loadu_si128((const void *)p); }
INLINE __m256i load32(const uint8_t *p) { return _mm256_loadu_si256((const void *)p); }
INLINE vec madd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE ivec widen_i8(const uint8_t *p) { return (ivec)_mm512_cvtepi8_epi32(load16(p)); }
INLINE uvec widen_u16(const uint8_t *p) { return (uvec)_mm512_cvtepu16_epi32(load32(p)); }
INLINE vec widen_f16(const uint8_t *p) { return _mm512_cvtph_ps(load32(p)); }

INLINE bytes shifted_twice(const uint8_t *p, int part, int a, int b) {
    (void)part;
    uvec both = (uvec)_mm512_broadcast_i64x4(load32(p));
    return (bytes)(both >> (uvec){a, a, a, a, a, a, a, a, b, b, b, b, b, b, b, b});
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
INLINE void store_f16(uint16_t *p, vec v) { _mm256_storeu_si256((void *)p, _mm512_cvtps_ph(v, 0)); }
INLINE vec square_root(vec v) { return _mm512_sqrt_ps(v); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE float largest(vec v) { return _mm512_reduce_max_ps(v); }

INLINE vec quads_at(const uint8_t *const *from, int64_t at) {
    __m512i v = _mm512_castsi128_si512(load16(from[0] + at));
    v = _mm512_inserti32x4(v, load16(from[1] + at), 1);
    v = _mm512_inserti32x4(v, load16(from[2] + at), 2);
    return (vec)_mm512_inserti32x4(v, load16(from[3] + at), 3);
}

/* 32 bytes from each; and every other 16 bytes of two vectors. */
INLINE vec two_halves(const uint8_t *low, const uint8_t *high) {
    return (vec)_mm512_inserti64x4(_mm512_castsi256_si512(load32(low)), load32(high), 1);
}

INLINE vec even_quads(vec a, vec b) { return _mm512_shuffle_f32x4(a, b, 0x88); }
INLINE vec odd_quads(vec a, vec b) { return _mm512_shuffle_f32x4(a, b, 0xdd); }

INLINE bytes sixteen_each(const uint8_t *p) { return (bytes)_mm512_broadcast_i32x4(load16(p)); }
INLINE bytes shuffle_bytes(bytes v, bytes index) { return (bytes)_mm512_shuffle_epi8((__m512i)v, (__m512i)index); }
INLINE vec from_halves(uvec v) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)v)); }

INLINE bytes odd_where(bytes v, bytes bits, bytes mask) {
    __mmask64 where = _mm512_test_epi8_mask((__m512i)bits, (__m512i)mask);
    return (bytes)_mm512_mask_add_epi8((__m512i)v, where, (__m512i)v, _mm512_set1_epi8(1));
}

/* table[index] for each half of each word. A permutation looks up 64 entries at once, and the
 * indices' upper bits choose among those. */
INLINE uvec look_up_halves(const uint8_t *table, int size, uvec indices) {
    __m512i found[32];
    __mmask32 is_upper[5];
    UNROLL for (int bit = 0; 128 << bit <= size; bit++)
        is_upper[bit] = _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16(64 << bit));
    _Pragma("GCC unroll 32") for (int i = 0; i < size / 64; i++) {
        __m512i own = _mm512_permutex2var_epi16((__m512i)load(table + 128 * i), (__m512i)indices,
                                                (__m512i)load(table + 128 * i + 64));
        UNROLL for (int bit = 0; bit < 5; bit++)
            if ((~i & ((2 << bit) - 1)) == 0) own = _mm512_mask_blend_epi16(is_upper[bit], found[i - (1 << bit)], own);
        found[i] = own;
    }
    return (uvec)found[size / 64 - 1];
}

#include "shuffles.h"
