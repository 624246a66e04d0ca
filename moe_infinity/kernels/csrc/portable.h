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

/* Vector `part` of the 64 nibbles in 32 bytes: the low ones first, then the high ones. */
INLINE bytes nibbles(const uint8_t *p, int part) {
    return (bytes)load(p + part % 2 * 16) >> (part / 2 * 4) & 15;
}

/* table[index], for a table of 16 bytes. */
INLINE bytes lookup(const uint8_t *table, bytes index) { EACH_LANE(bytes, 16, table[index[i]]); }

/* a0 b0 a1 b1 ..., from the first or the second half of each 16-byte lane. */
INLINE bytes zip_low(bytes a, bytes b) { EACH_LANE(bytes, 16, (i % 2 ? b : a)[i / 2]); }
INLINE bytes zip_high(bytes a, bytes b) { EACH_LANE(bytes, 16, (i % 2 ? b : a)[8 + i / 2]); }

INLINE float sum(vec v) { return (v[0] + v[1]) + (v[2] + v[3]); }

/* The sums of four vectors. */
INLINE quad sums(vec a, vec b, vec c, vec d) { return (quad){sum(a), sum(b), sum(c), sum(d)}; }

#define ISA isa_portable
#define ISA_NAME "portable"
#include "isa.h"
