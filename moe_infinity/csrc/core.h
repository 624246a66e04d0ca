/* What the ops and the vector kernels share. moe.h has the legend of shapes. */
#pragma once

#include "moe.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif
#define UNROLL _Pragma("GCC unroll 16")
#define ALIGNED __attribute__((aligned(64)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/* ---- Weights ---- */

/* The same numbers as `Encoding` in kernels/encodings.py. docs/storage.md describes the layouts. */
enum {
    F32, BF16, F16, PACKED, INT8, INT4, FP8, MXFP4, GPTQ, E8M0, UINT4, NVFP4, AWQ,
    Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, GGML_MXFP4, GGML_NVFP4, Q1_0, Q2_0,
    Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS, TQ1_0, TQ2_0,
    IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ1_S, IQ1_M,
    ENCODINGS
};

enum {
    LINE = 64,         /* bytes in a cache line */
    BLOCK = 64,        /* weights of one row that are decoded together */
    GROUP = 4,         /* rows that are streamed together */
    PACKED_BYTES = 96, /* a packed block: 64 low bytes, then 64 four-bit table indices */
    STRIP = 16,        /* rows of an integer encoding that are interleaved */
    SUPER = 256,       /* weights in one of GGUF's large blocks */
    MOST_PAIRED = 2048,
};

INLINE int64_t inputs_of(const matrix *m) { return m->transposed ? m->rows : m->cols; }
INLINE int64_t outputs_of(const matrix *m) { return m->transposed ? m->cols : m->rows; }

/* Part of a row of bfloat16 weights, as PAIRS. The spare line spreads rows over a cache's sets. */
typedef struct {
    float words[(MOST_PAIRED * 2 + LINE) / 4];
} ALIGNED paired;

/* ---- Activations ---- */

/* PAIRS are bfloat16, with columns c and c + 16 in one word. BYTES are int8 with a scale for so many,
 * in `token_block`s. SPLIT is BYTES_32 with the even columns of each eight before the odd ones. The REST
 * is what BYTES_32 rounded off, in the same form. */
enum { FLOATS, PAIRS, BYTES_256, BYTES_32, SPLIT, REST, FORMATS };

/* Weights' offsets multiply the sums of groups of 16 or 32. */
typedef struct {
    int8_t quants[SUPER];
    union {
        struct {
            int16_t sums_16[16], sums_32[8]; /* in the order 0, 2, 1, 3, 4, 6... */
            float scale;
        };
        struct {
            float scales[8], totals_32[8], totals_16[16]; /* a total is a sum times its scale */
        };
    };
} token_block;

INLINE int64_t prepared_bytes(int format, int64_t n) {
    return (format == PAIRS ? round_up(2 * n, LINE) : ceil_div(n, SUPER) * (int64_t)sizeof(token_block)) + LINE;
}

/* Beside the error of fewer bits, a REST would not be noticed. */
INLINE int takes_rest(const matrix *m) { return m->sensitive && (m->encoding == INT8 || m->encoding == Q8_0); }

/* One token's activations, in those formats that its products need. */
typedef struct {
    const uint8_t *as[FORMATS];
} input;

/* y[t][column + n] = bias[column + n] + the sum over k of x[t][k] * weights[n][k] */
typedef struct {
    const matrix *weights;
    int64_t tokens;
    const input *x;
    float *const *y;
    int64_t column;
    const float *bias; /* may be null */
    int format;
} product;

/* Bytes to prefetch while something else is computed. They may lie past any buffer's end. */
typedef struct {
    uintptr_t at, stride;
} lookahead;

/* The same numbers as `Function` in model/ops.py. */
enum { SILU, GELU_TANH, GELU, RELU, RELU_SQUARED, SIGMOID, SQRT_SOFTPLUS, TANH };

INLINE activation plain(int function, int gated) {
    return (activation){function, gated, 0, 1, INFINITY, INFINITY, INFINITY, 0};
}

/* ---- Instruction sets ---- */

struct attention_task;
struct scan;
struct unpacked;

/* Kernels for one width of vector. */
typedef struct {
    /* The format that a matrix multiplies so many tokens in, if activations may be narrowed. */
    int (*narrow_format)(const matrix *, int64_t tokens);
    void (*prepare)(int format, const float *x, int64_t n, uint8_t *to);
    /* Outputs [begin, end) of a product; ops/products.c says what `begin` is a multiple of. */
    void (*multiply)(const product *, int64_t begin, int64_t end);
    void (*decode_row)(const matrix *, int64_t row, float *to);
    /* y may be `gate`. An interleaved activation has both in `gate`. */
    void (*activate)(const activation *, const float *gate, const float *up, float *y, int64_t n);
    void (*softmax)(float *x, int64_t n);
    float (*dot)(const float *a, const float *b, int64_t n);
    void (*rms_norm)(const float *x, const float *weight, float eps, float *y, int64_t n);
    void (*add_scaled)(float *y, const float *x, float scale, int64_t n);
    void (*round_to_f16)(const float *x, int64_t n, uint16_t *to);
    void (*attend)(const struct attention_task *, void *scratch);
    void (*convolve)(const struct scan *, int64_t sequence, int64_t run);
    void (*scan_head)(const struct scan *, int64_t sequence, int64_t head, void *scratch);
} isa;

/* A panel is some rows of weights, transposed so that each vector has one word of each row. Its tile
 * kernels add the products of `depth` words, from column `col` of each token, to sums[t]. */
typedef struct {
    const void *words;
    int64_t col, depth;
} panel;

typedef void tile_kernel(const panel *, const input *x, int64_t tokens, float *sums, lookahead *);

typedef void task(const void *context, int64_t begin, int64_t end);

enum { DOTS = 3 << 20 };

/* What multiplies integers. */
typedef struct {
    /* As an `isa`'s, with activations as BYTES. */
    void (*multiply)(const product *, int64_t begin, int64_t end);
    /* Up to SUPER columns of a STRIP, from a multiple of each. `to` gets one for each vector of rows. */
    void (*unpack)(const matrix *, int64_t row, int64_t col, struct unpacked *to);
    void (*interleave)(const matrix *, uint8_t *spare);
    task *busy; /* each item is DOTS multiplies */
    /* As an `isa`'s, in int16. Null where that is no faster. */
    void (*attend)(const struct attention_task *, void *scratch);
} byte_kernels;

/* Add the products of n columns of a GROUP, from `col` of each token, to y[T, GROUP]. */
typedef void pair_stream(const paired *rows, const input *x, int64_t tokens, int64_t col, int64_t n,
                         float *y, lookahead *);

/* Dot products of bfloat16. */
typedef struct {
    int most_streamed; /* tokens, past which a panel pays */
    tile_kernel *tile;
    pair_stream *stream;
} pair_kernels;

typedef struct {
    const char *name;
    const isa *vectors;
    const byte_kernels *bytes;
    const pair_kernels *pairs; /* null without bfloat16 instructions */
} instruction_set;

extern instruction_set cpu;

/* ---- Threads and memory ---- */

/* Call `work` on items [0, count), in runs of `least` to `most`. */
void run_phase(const char *name, task *work, const void *context, int64_t count, int64_t least, int64_t most);
#define parallel(work, ...) run_phase(#work, work, __VA_ARGS__)
void prefer_huge_pages(void *start, int64_t bytes);
