/* Any CPU: the primitives as plain loops. */
#define LANES 4
#include "vector.h"

#define EACH_LANE(type, count, value)                                                              \
    type v;                                                                                        \
    UNROLL for (int i = 0; i < (count); i++) v[i] = (value);                                       \
    return v

/* a * b + c */
INLINE vec madd(vec a, vec b, vec c) { return a * b + c; }
INLINE ivec widen_i8(const uint8_t *p) { EACH_LANE(ivec, LANES, (int8_t)p[i]); }
INLINE uvec widen_u16(const uint8_t *p) { EACH_LANE(uvec, LANES, u16_at(p, i)); }
INLINE vec widen_f16(const uint8_t *p) { EACH_LANE(vec, LANES, from_f16(u16_at(p, i))); }

/* Vector `part` of 64 bytes: 32 shifted right by a, then the same by b. The bits that are shifted in
 * may be anything. */
INLINE bytes shifted_twice(const uint8_t *p, int part, int a, int b) {
    return (bytes)((uvec)load(p + part % 2 * 16) >> (part / 2 ? b : a));
}

/* a0 b0 a1 b1 ..., from the first or the second half of each 16-byte lane. */
INLINE bytes zip_low(bytes a, bytes b) { EACH_LANE(bytes, 16, (i % 2 ? b : a)[i / 2]); }
INLINE bytes zip_high(bytes a, bytes b) { EACH_LANE(bytes, 16, (i % 2 ? b : a)[8 + i / 2]); }

INLINE float sum(vec v) { return (v[0] + v[1]) + (v[2] + v[3]); }

/* The sums of four vectors. */
INLINE quad sums(vec a, vec b, vec c, vec d) { return (quad){sum(a), sum(b), sum(c), sum(d)}; }

INLINE void store_f16(uint16_t *p, vec v) { for (int i = 0; i < LANES; i++) p[i] = to_f16(v[i]); }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE float largest(vec v) { return MAX(MAX(v[0], v[1]), MAX(v[2], v[3])); }

/* As `zip_low` and `zip_high`, for words of four bytes. */
INLINE vec zip_words_low(vec a, vec b) { return (vec){a[0], b[0], a[1], b[1]}; }
INLINE vec zip_words_high(vec a, vec b) { return (vec){a[2], b[2], a[3], b[3]}; }

/* Each 16-byte lane from its own pointer, plus `at`. */
INLINE vec quads_at(const uint8_t *const *from, int64_t at) { return load(*from + at); }

/* The same 16 bytes in each such lane. */
INLINE bytes sixteen_each(const uint8_t *p) { return (bytes)load(p); }

/* from[index] within each 16-byte lane, or 0 for an index from 128. */
static __attribute__((noinline, unused)) bytes shuffle_bytes(bytes from, bytes index) {
    EACH_LANE(bytes, 16, index[i] < 128 ? from[index[i] % 16] : 0);
}

/* The float16 in the lower half of each word. */
static __attribute__((noinline, unused)) vec from_halves(uvec words) {
    EACH_LANE(vec, LANES, from_f16((uint16_t)words[i]));
}

/* v, which is even, plus 1 in each byte where `bits` has the one bit of `mask`. */
INLINE bytes odd_where(bytes v, bytes bits, bytes mask) { return v - (bytes)((bits & mask) == mask); }

/* The words of a table at every other index. */
INLINE uvec look_up_words(const uint8_t *table, const uint16_t *indices) {
    EACH_LANE(uvec, LANES, u32_at(table, indices[2 * i]));
}

#include "shuffles.h"
