/* Vector types of LANES floats. An instruction set's header sets LANES, includes this, and defines
 * the few primitives that compilers do not find alone. */
#include "scalar.h"

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef uint8_t bytes __attribute__((vector_size(LANES * 4)));
typedef uint16_t halves __attribute__((vector_size(LANES * 4)));
typedef int16_t shorts __attribute__((vector_size(LANES * 4)));
typedef float quad __attribute__((vector_size(16)));

enum {
    VECS = BLOCK / LANES,       /* vectors of floats in a block */
    PARTS = VECS / 4,           /* vectors of bytes in a block */
    DEPTH = 128,                /* words of each row in a panel */
    WIDE = LANES == 16 ? 4 : 2, /* a tile's vectors of outputs */
    TILE = 6,                   /* and its tokens: what the registers hold */
};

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

INLINE vec load_up_to(const float *p, int64_t n) { return n >= LANES ? load(p) : load_first(p, n); }

INLINE void store_up_to(float *p, vec v, int64_t n) {
    if (n >= LANES) store(p, v);
    else store_first(p, v, n);
}

/* Keeps GCC from making each address that derives from x a variable of its own, and spilling them. */
#define OPAQUE(x) __asm__("" : "+r"(x))

/* Integer sums may be reordered, and GCC would put all the additions last, with their terms spilled. */
INLINE ivec settled(ivec v) {
#if defined(__x86_64__) && !defined(EMULATE)
    __asm__("" : "+v"(v));
#elif defined(__aarch64__)
    __asm__("" : "+w"(v));
#endif
    return v;
}

INLINE uvec splat_word(const uint8_t *p) { return u32_at(p, 0) + (uvec){0}; }

INLINE void prefetch(lookahead *ahead) {
    __builtin_prefetch((const void *)ahead->at, 0, 2);
    ahead->at += ahead->stride;
}

INLINE void write_group(const product *p, int64_t token, int64_t row, quad total) {
    int64_t at = p->column + row, rows = MIN(GROUP, p->weights->rows - row);
    if (rows == GROUP && !p->bias) {
        memcpy(p->y[token] + at, &total, sizeof total);
        return;
    }
    for (int64_t r = 0; r < rows; r++)
        p->y[token][at + r] = p->bias ? total[r] + p->bias[at + r] : total[r];
}

/* The TILE tokens from `first`, or the last so many. Null if there are too few to need prefetching. */
INLINE const input *tile_from(const input *x, int64_t first, int64_t tokens) {
    return tokens > TILE ? x + MIN(first, tokens - TILE) : 0;
}

/* A long prompt's activations outgrow L2, and a tile reads too little of each token's for the
 * hardware to prefetch. */
INLINE void prefetch_tile(const input *x, int format, int64_t offset) {
    UNROLL for (int t = 0; x && t < TILE; t++) __builtin_prefetch(x[t].as[format] + offset, 0, 2);
}

/* Calls tile(n, first) so as to cover the tokens, with each n a constant. */
#define EACH_TILE_OF(most, tokens, tile)                                                           \
    for (int64_t first = 0, left; (left = (tokens) - first) > 0;) {                                \
        if (most == 6 && (left == 6 || left > 8)) tile(6, first), first += 6;                      \
        else if (most >= 4 && left >= 4 && left != 5) tile(4, first), first += 4;                  \
        else if (left >= 3) tile(3, first), first += 3;                                            \
        else if (left == 2) tile(2, first), first += 2;                                            \
        else tile(1, first), first += 1;                                                           \
    }
#define EACH_TILE(tokens, tile) EACH_TILE_OF(TILE, tokens, tile)
