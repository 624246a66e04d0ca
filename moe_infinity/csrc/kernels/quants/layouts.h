/* The integer encodings, whose weights are unsigned quants times their group's scale, plus its
 * offset. `encoding` is a constant wherever speed matters. */
#pragma once

#include "core.h"

typedef struct {
    int weights, size; /* in a block, and its bytes */
    int head, head_at; /* bytes of a scale that lies outside the block's whole words, and where */
    int group;         /* weights that share a scale */
    int top_quant;
    int zero; /* the quant that stands for 0; or 0, if groups have offsets of their own */
} layout;

static const layout layouts[ENCODINGS] = {
    /* These have their scales apart. */
    [INT8] = {32, 32, 0, 0, 32, 255, 128},
    [INT4] = {64, 32, 0, 0, 32, 15, 8},
    [MXFP4] = {32, 16, 0, 0, 32, 24, 12},
    [UINT4] = {32, 16, 0, 0, 32, 15, 8},
    [NVFP4] = {32, 16, 0, 0, 16, 24, 12},
    /* These have a float scale in each block. */
    [Q8_0] = {32, 34, 2, 0, 32, 255, 128},
    [Q4_0] = {32, 18, 2, 0, 32, 15, 8},
    [Q4_1] = {32, 20, 0, 0, 32, 15, 0},
    [Q5_0] = {32, 22, 2, 0, 32, 31, 16},
    [Q5_1] = {32, 24, 0, 0, 32, 31, 0},
    [IQ4_NL] = {32, 18, 2, 0, 32, 241, 128},
    [GGML_MXFP4] = {32, 17, 1, 0, 32, 24, 12},
    [GGML_NVFP4] = {64, 36, 0, 0, 16, 24, 12},
    [Q1_0] = {128, 18, 2, 0, 32, 2, 1},
    [Q2_0] = {64, 18, 2, 0, 32, 3, 1},
    /* These have small integer scales, under one float for the block. */
    [Q2_K] = {SUPER, 84, 0, 0, 16, 3, 0},
    [Q3_K] = {SUPER, 110, 2, 108, 16, 7, 4},
    [Q4_K] = {SUPER, 144, 0, 0, 32, 15, 0},
    [Q5_K] = {SUPER, 176, 0, 0, 32, 31, 0},
    [Q6_K] = {SUPER, 210, 2, 208, 16, 63, 32},
    [IQ4_XS] = {SUPER, 136, 0, 0, 32, 241, 128},
    [TQ1_0] = {SUPER, 54, 2, 52, 32, 2, 1},
    [TQ2_0] = {SUPER, 66, 2, 64, 32, 3, 1},
    [IQ2_XXS] = {SUPER, 66, 2, 0, 32, 86, 43},
    [IQ2_XS] = {SUPER, 74, 2, 0, 16, 86, 43},
    [IQ2_S] = {SUPER, 82, 2, 0, 16, 86, 43},
    [IQ3_XXS] = {SUPER, 98, 2, 0, 32, 124, 62},
    [IQ3_S] = {SUPER, 110, 2, 0, 32, 30, 15},
    [IQ1_S] = {SUPER, 50, 2, 0, 32, 18, 9},
    [IQ1_M] = {SUPER, 56, 0, 0, 16, 18, 9},
};

#define EACH_SMALL(f)                                                                              \
    f(INT8) f(INT4) f(MXFP4) f(UINT4) f(NVFP4) f(Q8_0) f(Q4_0) f(Q4_1) f(Q5_0) f(Q5_1) f(IQ4_NL)   \
    f(GGML_MXFP4) f(GGML_NVFP4) f(Q1_0) f(Q2_0)
#define EACH_SUPER(f)                                                                              \
    f(Q2_K) f(Q3_K) f(Q4_K) f(Q5_K) f(Q6_K) f(IQ4_XS) f(IQ2_XXS) f(IQ2_XS) f(IQ2_S) f(IQ3_XXS)     \
    f(IQ3_S) f(IQ1_S) f(IQ1_M) f(TQ1_0) f(TQ2_0)

INLINE int has_quants(int64_t encoding) { return layouts[encoding].weights > 0; }
INLINE int is_super(int64_t encoding) { return layouts[encoding].weights == SUPER; }
/* A byte has two neighbours, so they are unpacked in the order of SPLIT. */
INLINE int is_split(int64_t encoding) { return encoding == MXFP4 || encoding == UINT4 || encoding == NVFP4; }
INLINE int has_scales_apart(int64_t encoding) { return encoding < Q8_0; }

/* That so many weights of a row take. */
INLINE int64_t stored_bytes(int64_t encoding, uint64_t weights) {
    return weights / layouts[encoding].weights * layouts[encoding].size;
}
