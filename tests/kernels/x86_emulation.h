/* AVX-512 on any CPU: SIMDe's intrinsics, and in plain C the three that its older releases lack. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "core.h"

#define WIDENING(name, result, argument, from, to, convert)                                        \
    static inline result name(argument packed) {                                                   \
        from narrow[16];                                                                           \
        to wide[16];                                                                               \
        result all;                                                                                \
        memcpy(narrow, &packed, sizeof narrow);                                                    \
        for (int i = 0; i < 16; i++) wide[i] = convert(narrow[i]);                                 \
        memcpy(&all, wide, sizeof all);                                                            \
        return all;                                                                                \
    }

#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
WIDENING(_mm512_cvtepi8_epi32, __m512i, __m128i, int8_t, int32_t, +)
WIDENING(_mm512_cvtepu16_epi32, __m512i, __m256i, uint16_t, int32_t, +)
WIDENING(_mm512_cvtph_ps, __m512, __m256i, uint16_t, float, from_f16)
