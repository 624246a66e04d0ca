/* 64-bit Arm. portable.h says what each primitive means. */
#include <arm_neon.h>

#define LANES 4
#include "vector.h"

INLINE vec madd(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }

INLINE ivec widen_i8(const uint8_t *p) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(u32_at(p, 0))))));
}

INLINE uvec widen_u16(const uint8_t *p) { return vmovl_u16(vreinterpret_u16_u8(vld1_u8(p))); }
INLINE vec widen_f16(const uint8_t *p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }

INLINE bytes shifted_twice(const uint8_t *p, int part, int a, int b) {
    return (bytes)((uvec)load(p + part % 2 * 16) >> (part / 2 ? b : a));
}

INLINE bytes zip_low(bytes a, bytes b) { return vzip1q_u8(a, b); }
INLINE bytes zip_high(bytes a, bytes b) { return vzip2q_u8(a, b); }

INLINE quad sums(vec a, vec b, vec c, vec d) {
    return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}

INLINE vec zip_words_low(vec a, vec b) { return vzip1q_f32(a, b); }
INLINE vec zip_words_high(vec a, vec b) { return vzip2q_f32(a, b); }
INLINE void store_f16(uint16_t *p, vec v) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(v))); }
INLINE vec larger(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE float largest(vec v) { return vmaxvq_f32(v); }
INLINE vec quads_at(const uint8_t *const *from, int64_t at) { return load(*from + at); }
INLINE bytes sixteen_each(const uint8_t *p) { return (bytes)load(p); }
INLINE bytes shuffle_bytes(bytes v, bytes index) { return vqtbl1q_u8(v, index); }
INLINE vec from_halves(uvec v) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(v))); }
INLINE bytes odd_where(bytes v, bytes bits, bytes mask) { return vsubq_u8(v, vtstq_u8(bits, mask)); }

INLINE uvec look_up_words(const uint8_t *table, const uint16_t *indices) {
    uvec words = {0};
    UNROLL for (int i = 0; i < LANES; i++) words[i] = u32_at(table, indices[2 * i]);
    return words;
}

INLINE ivec dot_shorts(ivec sums, ivec a, ivec b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sums + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

#include "shuffles.h"
