/* x86-64 with AVX2, FMA and F16C. portable.h says what each primitive means. */
#define LANES 8
#include "vector.h"

INLINE __m128i load16(const uint8_t *p) { return _mm_loadu_si128((const void *)p); }
INLINE vec madd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE ivec widen_i8(const uint8_t *p) { return (ivec)_mm256_cvtepi8_epi32(_mm_loadu_si64(p)); }
INLINE uvec widen_u16(const uint8_t *p) { return (uvec)_mm256_cvtepu16_epi32(load16(p)); }
INLINE vec widen_f16(const uint8_t *p) { return _mm256_cvtph_ps(load16(p)); }

INLINE bytes shifted_twice(const uint8_t *p, int part, int a, int b) {
    return (bytes)((uvec)load(p) >> (part ? b : a));
}

INLINE bytes zip_low(bytes a, bytes b) {
    return (bytes)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b);
}

INLINE bytes zip_high(bytes a, bytes b) {
    return (bytes)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b);
}

INLINE quad sums(vec a, vec b, vec c, vec d) {
    __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

INLINE vec zip_words_low(vec a, vec b) { return _mm256_unpacklo_ps(a, b); }
INLINE vec zip_words_high(vec a, vec b) { return _mm256_unpackhi_ps(a, b); }
INLINE void store_f16(uint16_t *p, vec v) { _mm_storeu_si128((void *)p, _mm256_cvtps_ph(v, 0)); }
INLINE vec square_root(vec v) { return _mm256_sqrt_ps(v); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }

INLINE float largest(vec v) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ps(half, _mm_shuffle_ps(half, half, 1)));
}

INLINE vec quads_at(const uint8_t *const *from, int64_t at) {
    return (vec)_mm256_inserti128_si256(_mm256_castsi128_si256(load16(from[0] + at)), load16(from[1] + at), 1);
}

INLINE bytes sixteen_each(const uint8_t *p) { return (bytes)_mm256_broadcastsi128_si256(load16(p)); }
INLINE bytes shuffle_bytes(bytes v, bytes index) { return (bytes)_mm256_shuffle_epi8((__m256i)v, (__m256i)index); }

INLINE vec from_halves(uvec v) {
    __m256i low = (__m256i)(v & 0xffff);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE bytes odd_where(bytes v, bytes bits, bytes mask) {
    return v | (bytes)_mm256_min_epu8((__m256i)(bits & mask), _mm256_set1_epi8(1));
}

/* The gather instruction is slower than this on AMD, and on Intel where it is patched for Downfall. */
INLINE uvec look_up_words(const uint8_t *table, const uint16_t *indices) {
#define WORD(i) (__m256i)splat_word(table + 4 * (size_t)indices[2 * (i)])
#define TWO_WORDS(i) _mm256_blend_epi32(WORD(i), WORD(i + 1), 0xaa)
#define FOUR_WORDS(i) _mm256_blend_epi32(TWO_WORDS(i), TWO_WORDS(i + 2), 0xcc)
    return (uvec)_mm256_blend_epi32(FOUR_WORDS(0), FOUR_WORDS(4), 0xf0);
}

#include "shuffles.h"
