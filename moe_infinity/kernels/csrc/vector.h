/* Vector types of LANES floats. An isa_*.c file sets LANES, includes this, defines the few
 * primitives that compilers do not find alone, and includes isa.h for the kernels themselves. */
#include "core.h"

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef uint8_t bytes __attribute__((vector_size(LANES * 4)));
typedef float quad __attribute__((vector_size(16)));

enum { VECS = BLOCK / LANES }; /* vectors in a block */

INLINE vec load(const void *p) {
    vec v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE vec load_first(const float *p, int64_t n) {
    vec v = {0};
    memcpy(&v, p, 4 * n);
    return v;
}

INLINE void store(float *p, vec v) { memcpy(p, &v, sizeof v); }
INLINE void store_first(float *p, vec v, int64_t n) { memcpy(p, &v, 4 * n); }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec to_float(ivec v) { return __builtin_convertvector(v, vec); }
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}
