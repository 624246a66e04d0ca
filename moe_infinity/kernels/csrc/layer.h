/* The parts of a Llama-style layer. */
#pragma once

#include "attention.h"

/* A gated block's query projection has a gate after each head's query. */
typedef struct {
    linear qkv, output;
    const float *input_norm, *output_norm;
    const float *q_norm, *k_norm, *sinks; /* each may be null */
    int64_t heads, width, gated;
    float eps, scale, residual_scale, input_scale;
} block;

/* Each token's angles turn `pairs` features of a head with the next so many. The second of a pair
 * has an angle of its own if a token has twice as many. */
typedef struct {
    const float *cos, *sin;
    int64_t angles, pairs;
} rotation;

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

int moe_block(const block *, const float *x, const rotation *, const pages *keys,
              const pages *values, const int64_t *places, const reach *, float *total, float *normed);
int moe_route(const router *, const float *x, int64_t stride, int64_t tokens, int64_t *routes,
              float *shares);
int moe_experts(const expert *, const int64_t *ids, int64_t count, const expert_spec *,
                const float *x, const int64_t *routes, const float *shares, int64_t tokens,
                int64_t top_k, int64_t columns, float *outputs, float *mixed);
