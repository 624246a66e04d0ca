/* The parts of a Llama-style layer. */
#pragma once

#include "ops/attention.h"
#include "ops/recurrent.h"

/* Each token's `angles` cosines and sines. */
typedef struct {
    const float *cos, *sin;
    int64_t tokens, angles;
} rotation;

enum { GROUPED, LATENT, RECURRENT };

/* block.py says what the fields mean, and those of each `kind` of mixer. */
typedef struct {
    linear input, output;
    const float *input_norm, *output_norm;
    const void *mixer;
    int64_t kind;
    float eps, residual_scale, input_scale;
} block;

/* What a block is told of its sequences: the first for attention, the second for a scan. */
typedef struct {
    pages keys, values;
    reach reach;
    const int64_t *places;
} paged_memory;

typedef struct {
    sequences sequences;
    slots conv, state;
} slot_memory;

/* Each makes mixed[T][any] from projected[T][stride], which it may change. */
int mix_grouped(const void *mixer, const paged_memory *, const rotation *, float *projected,
                int64_t stride, float *mixed);
int mix_latent(const void *mixer, const paged_memory *, const rotation *, float *projected,
               int64_t stride, float *mixed);

typedef struct {
    linear logits; /* one for each expert, and then one for a shared expert's gate, if it has one */
    const float *correction; /* may be null */
    int64_t experts, top_k, scoring, groups, top_groups, group_best, normalise, shared;
    float scale;
} router;

enum { SHARED = -2 }; /* the id of an expert that every token passes through */

typedef struct {
    linear up, down;
} expert;

/* What a layer's experts have in common. The biases, [E][outputs], may be null. */
typedef struct {
    activation activation;
    const float *up_bias, *down_bias;
} expert_spec;

int moe_block(const block *, const void *memory, const rotation *, const float *x, float *total,
              float *normed);
int moe_route(const router *, const float *x, int64_t stride, int64_t tokens, int64_t *routes,
              float *shares);
int moe_experts(const expert *, const int64_t *ids, int64_t count, const expert_spec *,
                const float *x, const int64_t *routes, const float *shares, int64_t tokens,
                int64_t top_k, int64_t columns, float *outputs, float *mixed);
