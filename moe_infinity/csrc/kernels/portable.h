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

/* Vector `part` of the nibbles of two blocks of 16 bytes, `step` apart: each one's low ones first. */
INLINE bytes block_nibbles(const uint8_t *p, int64_t step, int part) {
    return (bytes)((uvec)load(p + part / 2 * step) >> part % 2 * 4) & 15;
}

/* table[index], for a table of 16 bytes. */
static __attribute__((noinline, unused)) bytes lookup(const uint8_t *table, bytes index) {
    EACH_LANE(bytes, 16, table[index[i]]);
}

/* a0 b0 a1 b1 ..., from the first or the second half of each 16-byte lane. */
INLINE bytes zip_low(bytes a, bytes b) { EACH_LANE(bytes, 16, (i % 2 ? b : a)[i / 2]); }
INLINE bytes zip_high(bytes a, bytes b) { EACH_LANE(bytes, 16, (i % 2 ? b : a)[8 + i / 2]); }

INLINE float sum(vec v) { return (v[0] + v[1]) + (v[2] + v[3]); }

/* The sums of four vectors. */
INLINE quad sums(vec a, vec b, vec c, vec d) { return (quad){sum(a), sum(b), sum(c), sum(d)}; }

INLINE halves widen_bytes(const uint8_t *p) { EACH_LANE(halves, 2 * LANES, p[i]); }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE float largest(vec v) { return MAX(MAX(v[0], v[1]), MAX(v[2], v[3])); }

/* As `zip_low` and `zip_high`, for words of four bytes. */
INLINE vec zip_words_low(vec a, vec b) { return (vec){a[0], b[0], a[1], b[1]}; }
INLINE vec zip_words_high(vec a, vec b) { return (vec){a[2], b[2], a[3], b[3]}; }

/* Each 16-byte lane from `step` bytes after the one before. */
INLINE vec gather_quads(const uint8_t *p, int64_t step) { return (void)step, load(p); }

/* For each word of a vector of bytes, the float of its `group` of bytes. It may read four. */
INLINE vec spread(const float *p, int group) { return (void)group, splat(*p); }
