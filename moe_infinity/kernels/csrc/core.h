/* What the threaded entry points (core.c) and the per-instruction-set code (isa_*.c) share.
 *
 * Shapes: T tokens, H hidden size, I expert width, K experts per token, D head size.
 * Activations are float32. Weights are widened to float32 in registers, never in memory. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* The same numbers as `Encoding` in matrix.py. docs/storage.md describes the layouts. */
enum { F32, BF16, F16, PACKED, INT8, INT4, FP8, MXFP4, GPTQ, E8M0 };

enum {
    BLOCK = 64,        /* weights of one row that are decoded together */
    GROUP = 4,         /* rows that are multiplied together */
    PACKED_BYTES = 96, /* a packed block: 64 low bytes, then 64 four-bit table indices */
};

/* A row-major matrix as it is stored. abi.py mirrors every struct that Python fills. */
typedef struct {
    int64_t encoding, rows, cols;
    int64_t transposed;                         /* rows are inputs, not outputs */
    int64_t scale_type, scale_rows, scale_cols; /* weights that share a scale */
    int64_t zero_offset;                        /* GPTQ: added to each stored zero point */
    int64_t size;                               /* bytes at `data` */
    const uint8_t *data, *scales, *zeros, *row_groups;
} matrix;

/* y[i][column + n] = bias[column + n] + sum over k of x[i][k] * weights[n][k], for i < tokens. */
typedef struct {
    const matrix *weights;
    int64_t tokens;
    const float *const *x;
    float *const *y;
    int64_t column;
    const float *bias; /* may be null */
} product;

typedef struct {
    const char *name;
    /* Outputs [begin, end) of a product; `begin` is a multiple of BLOCK. */
    void (*multiply)(const product *, int64_t begin, int64_t end);
    /* The same for a transposed matrix, added to what y holds, without the bias. */
    void (*accumulate)(const product *, int64_t begin, int64_t end);
    void (*swiglu)(float *gate, const float *up, int64_t n);
    /* x = exp(x - the largest of x and sink), in place. Returns the sum, with the sink's term. */
    float (*exponentiate)(float *x, int64_t n, float sink);
    void (*rms_norm)(const float *x, const float *weight, float eps, float *y, int64_t n);
} isa;

extern const isa isa_portable, isa_avx2, isa_avx512, isa_neon;
extern const isa *active_isa;

int moe_linear(const matrix *matrices, int64_t count, const float *x, int64_t tokens,
               int64_t inputs, const float *bias, float *y, int64_t outputs, int64_t threads);
void moe_rms_norm(const float *x, const float *weight, float eps, float *y, int64_t rows,
                  int64_t width, int64_t threads);

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t outputs_of(const matrix *m) { return m->transposed ? m->cols : m->rows; }

/* Checkpoints promise no alignment, so scalars are read through memcpy. */
INLINE uint16_t u16_at(const uint8_t *p, int64_t i) {
    uint16_t v;
    memcpy(&v, p + 2 * i, 2);
    return v;
}

INLINE uint32_t u32_at(const uint8_t *p, int64_t i) {
    uint32_t v;
    memcpy(&v, p + 4 * i, 4);
    return v;
}

INLINE float from_bits(uint32_t bits) {
    float v;
    memcpy(&v, &bits, 4);
    return v;
}

INLINE uint32_t to_bits(float v) { return u32_at((const uint8_t *)&v, 0); }

INLINE float from_f16(uint16_t h) {
    uint32_t sign = (uint32_t)(h & 0x8000) << 16, rest = h & 0x7fff;
    if (rest >= 0x7c00) return from_bits(sign | 0x7f800000 | rest << 13);
    if (rest < 0x0400) return from_bits(sign | to_bits((float)rest * 0x1p-24f));
    return from_bits(sign | ((rest << 13) + (112u << 23)));
}

/* Element i of an array of F32, BF16, F16 or E8M0. */
INLINE float float_at(int64_t type, const uint8_t *p, int64_t i) {
    switch (type) {
    case F32: return from_bits(u32_at(p, i));
    case BF16: return from_bits((uint32_t)u16_at(p, i) << 16);
    case F16: return from_f16(u16_at(p, i));
    default: return p[i] ? from_bits((uint32_t)p[i] << 23) : 0x1p-127f;
    }
}

/* Where weight i of a block sits among its 64 low bytes. The order is the one that two byte
 * interleaves and a shift undo, in every 16-byte lane of a vector of any width. */
INLINE int packed_position(int i) {
    int quad = i / 16, lane = i / 4 % 4, word = i % 4;
    return lane * 16 + quad / 2 * 8 + word * 2 + quad % 2;
}

/* After a packed matrix's blocks: 16 high bytes, each GROUP's first exception, the exceptions. */
INLINE int64_t packed_table_at(int64_t rows, int64_t cols) {
    return rows * (cols / BLOCK) * PACKED_BYTES;
}

INLINE int64_t packed_exceptions_at(int64_t rows, int64_t cols) {
    return packed_table_at(rows, cols) + 16 + 4 * (ceil_div(rows, GROUP) + 1);
}
