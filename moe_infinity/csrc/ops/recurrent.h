/* Recurrent mixers, between their projections. recurrent.py says what the fields mean. */
#pragma once

#include "core.h"

enum { DELTA_RULE, MAMBA_2 };

typedef struct {
    int64_t kind, heads, groups, key_width, value_width, taps, run, channels, norm_width;
    const int64_t *run_columns, *gate_columns, *step_columns, *beta_columns;
    const float *conv_weights, *conv_bias, *step_bias, *rates, *skips, *norm_weights;
    float eps, least_step, most_step;
} mixer;

/* One state for each slot. The stride counts floats. */
typedef struct {
    float *data;
    int64_t stride;
} slots;

/* Sequence s has tokens [bounds[s], bounds[s + 1]), and its states in slot own[s], unless it is
 * `fresh`. The states after token t also go to slot snapshots[t], unless that is negative. */
typedef struct {
    const int64_t *bounds, *own, *fresh, *snapshots;
    int64_t sequences;
} sequences;

typedef struct scan {
    const mixer *mixer;
    const sequences *sequences;
    slots conv, state;
    const float *projected; /* [T][stride] */
    int64_t stride;
    float *convolved, *out; /* [T][channels], [T][heads][value_width] */
    _Atomic int *failed;
} scan;

int moe_scan(const mixer *, const sequences *, const slots *conv, const slots *state,
             const float *projected, int64_t stride, float *out);
