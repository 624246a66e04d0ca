/* x86's vector instructions on any CPU: SIMDe's intrinsics, and in plain C those that its older
 * releases lack. The dot products and tiles follow the pseudocode of Intel's manual. */
#pragma once
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/fma.h>

#include "kernels/scalar.h"

#define CONVERSION(name, result, argument, count, from, to, convert)                                 \
    static inline result name(argument packed) {                                                   \
        from narrow[count];                                                                        \
        to wide[count];                                                                            \
        result all;                                                                                \
        memcpy(narrow, &packed, sizeof narrow);                                                    \
        for (int i = 0; i < count; i++) wide[i] = convert(narrow[i]);                              \
        memcpy(&all, wide, sizeof all);                                                            \
        return all;                                                                                \
    }

#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi16
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm256_cvtph_ps
CONVERSION(_mm512_cvtepi8_epi32, __m512i, __m128i, 16, int8_t, int32_t, +)
CONVERSION(_mm512_cvtepu8_epi16, __m512i, __m256i, 32, uint8_t, int16_t, +)
CONVERSION(_mm512_cvtepu16_epi32, __m512i, __m256i, 16, uint16_t, int32_t, +)
CONVERSION(_mm512_cvtph_ps, __m512, __m256i, 16, uint16_t, float, from_f16)
CONVERSION(_mm256_cvtph_ps, __m256, __m128i, 8, uint16_t, float, from_f16)

#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtps_ph
#undef _mm256_cvtps_ph
CONVERSION(_mm512_cvtepi32_epi16, __m256i, __m512i, 16, uint32_t, uint16_t, (uint16_t))
CONVERSION(sixteen_to_f16, __m256i, __m512, 16, float, uint16_t, to_f16)
CONVERSION(eight_to_f16, __m128i, __m256, 8, float, uint16_t, to_f16)
#define _mm512_cvtps_ph(v, nearest) sixteen_to_f16(v)
#define _mm256_cvtps_ph(v, nearest) eight_to_f16(v)

#define __mmask32 uint32_t
#define __mmask64 uint64_t
#undef _mm512_dpwssd_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm512_dpwssd_epi32(sums, a, b) _mm512_add_epi32(sums, _mm512_madd_epi16(a, b))
#define _mm256_dpwssd_avx_epi32(sums, a, b) _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))

#undef _mm512_madd_epi16 /* its alias has the masked form's arguments */
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#undef _mm512_reduce_max_ps
static inline float _mm512_reduce_max_ps(__m512 v) {
    float top = v[0];
    for (int i = 1; i < 16; i++) top = MAX(top, v[i]);
    return top;
}

#define DOT_BYTES(name, type)                                                                      \
    static inline type name(type sums, type a, type b) {                                           \
        int32_t words[sizeof sums / 4];                                                            \
        memcpy(words, &sums, sizeof sums);                                                         \
        for (size_t i = 0; i < sizeof sums; i++) words[i / 4] += ((uint8_t *)&a)[i] * ((int8_t *)&b)[i]; \
        return memcpy(&sums, words, sizeof sums), sums;                                            \
    }

#undef _mm512_dpbusd_epi32
#undef _mm256_dpbusd_avx_epi32
DOT_BYTES(_mm512_dpbusd_epi32, __m512i)
DOT_BYTES(_mm256_dpbusd_avx_epi32, __m256i)

static inline float dot_pair(const void *a, const void *b) {
    return float_at(BF16, a, 1) * float_at(BF16, b, 1) + float_at(BF16, a, 0) * float_at(BF16, b, 0);
}

#undef _mm512_dpbf16_ps
#define __m512bh __m512i
static inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512i a, __m512i b) {
    for (int i = 0; i < 16; i++) sums[i] += dot_pair((char *)&a + 4 * i, (char *)&b + 4 * i);
    return sums;
}

/* Only full tiles, of 16 rows of 64 bytes, and only between a configuration and a release. */
static float tiles[8][16][16];
static int tiles_configured;

static inline void _tile_loadconfig(const void *config) {
    const uint8_t *bytes = config;
    tiles_configured = bytes[0] == 1;
    for (int t = 0; t < 8; t++) tiles_configured &= u16_at(bytes + 16, t) == 64 && bytes[48 + t] == 16;
}

static inline void _tile_release(void) { tiles_configured = 0; }

static inline void _tile_loadd(int tile, const void *from, int64_t stride) {
    if (!tiles_configured) abort();
    for (int r = 0; r < 16; r++) memcpy(tiles[tile][r], (const char *)from + r * stride, 64);
}

static inline void _tile_stored(int tile, void *to, int64_t stride) {
    for (int r = 0; r < 16; r++) memcpy((char *)to + r * stride, tiles[tile][r], 64);
}

static inline void _tile_dpbf16ps(int c, int a, int b) {
    for (int m = 0; m < 16; m++)
        for (int k = 0; k < 16; k++)
            for (int n = 0; n < 16; n++) tiles[c][m][n] += dot_pair(&tiles[a][m][k], &tiles[b][k][n]);
}

#undef _mm512_shuffle_f32x4
static inline __m512 _mm512_shuffle_f32x4(__m512 a, __m512 b, int choices) {
    char from[2][4][16], to[4][16];
    memcpy(from[0], &a, sizeof a), memcpy(from[1], &b, sizeof b);
    for (int i = 0; i < 4; i++) memcpy(to[i], from[i / 2][choices >> 2 * i & 3], 16);
    memcpy(&a, to, sizeof a);
    return a;
}
