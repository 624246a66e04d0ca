/* Recurrent mixers, between their projections. model/ops.py says what the fields mean. */
#pragma once

#include "core.h"

enum { DELTA_RULE, MAMBA_2, DELTA_BY_CHANNEL };
enum { SCAN_TOKENS = 24 }; /* in a chunk */

typedef struct scan {
    const scan_op *mixer;
    const scan_metadata *sequences;
    slots conv, state;
    const float *projected; /* [T][stride] */
    int64_t stride;
    float *convolved, *out; /* [T][channels], [T][heads][value_width] */
} scan;

/* Bytes of a `chunk_memory`. */
INLINE int64_t scan_scratch(const scan_op *m) {
    return m->key_width * ((round_up(m->value_width, BLOCK) + 3 * SCAN_TOKENS) * sizeof(float) + sizeof(input));
}
