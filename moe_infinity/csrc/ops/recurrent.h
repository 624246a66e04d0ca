/* Recurrent mixers, between their projections. model/ops.py says what the fields mean. */
#pragma once

#include "core.h"

enum { DELTA_RULE, MAMBA_2 };
enum { SCAN_TOKENS = 32 }; /* that the delta rule takes at once */

typedef struct scan {
    const scan_op *mixer;
    const scan_metadata *sequences;
    slots conv, state;
    const float *projected; /* [T][stride] */
    int64_t stride;
    float *convolved, *out; /* [T][channels], [T][heads][value_width] */
} scan;

/* What the delta rule's kernel needs: for each row of the state, two vectors, and some tokens'
 * queries and keys. */
INLINE int64_t scan_scratch(const scan_op *m) {
    return m->key_width * (2 * LINE + 2 * SCAN_TOKENS * sizeof(float));
}
