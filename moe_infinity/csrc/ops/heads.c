/* Attention between its projections: norms, rotation, the writes to the pages, and gates. */
#include "ops/layer.h"

enum { HALVES, NEIGHBOURS, NEIGHBOURS_TO_HALVES }; /* as `Pairing` in block.py */

typedef struct {
    const float *q_norm, *k_norm, *sinks; /* each may be null */
    int64_t heads, width, gated;
    float eps, scale, pairs_per_angle;
} grouped;

typedef struct {
    linear query; /* of no matrices, if the first projection gives the queries themselves */
    const linear *absorb, *values; /* [heads] */
    const float *q_norm, *latent_norm;
    int64_t heads, key_width, pairing;
    float eps, scale;
} latent;

typedef struct {
    const void *mixer;
    const paged_memory *memory;
    const rotation *rotation;
    float *projected, *mixed;
    int64_t stride;
} step;

/* `to` may be `from` only for HALVES. The second of a pair has an angle of its own if a token has
 * twice as many. */
INLINE void rotate(const float *from, float *to, int64_t pairing, int64_t pairs, const rotation *r,
                   int64_t token) {
    const float *cos = r->cos + token * r->angles, *sin = r->sin + token * r->angles;
    int64_t second_angle = r->angles - pairs;
    for (int64_t i = 0; i < pairs; i++) {
        float first = from[pairing == HALVES ? i : 2 * i];
        float second = from[pairing == HALVES ? pairs + i : 2 * i + 1];
        to[pairing == NEIGHBOURS ? 2 * i : i] = first * cos[i] - second * sin[i];
        to[pairing == NEIGHBOURS ? 2 * i + 1 : pairs + i] =
            second * cos[second_angle + i] + first * sin[second_angle + i];
    }
}

static void place_tokens(const void *context, int64_t begin, int64_t end) {
    const step *s = context;
    const grouped *g = s->mixer;
    const paged_memory *m = s->memory;
    int64_t pairs = (int64_t)(s->rotation->angles * g->pairs_per_angle);
    for (int64_t t = begin; t < end; t++) {
        float *head = s->projected + t * s->stride;
        for (int64_t h = 0; h < g->heads + m->keys.heads; h++) {
            const float *norm = h < g->heads ? g->q_norm : g->k_norm;
            if (norm) cpu.vectors->rms_norm(head, norm, g->eps, head, g->width);
            rotate(head, head, HALVES, pairs, s->rotation, t);
            head += h < g->heads ? g->width << g->gated : g->width;
        }
        store_token(&m->keys, head - m->keys.heads * g->width, g->width, m->places[t]);
        store_token(&m->values, head, g->width, m->places[t]);
    }
}

static void gate_tokens(const void *context, int64_t begin, int64_t end) {
    const step *s = context;
    const grouped *g = s->mixer;
    const activation gating = plain(SIGMOID, 1);
    for (int64_t t = begin; t < end; t++) {
        for (int64_t h = 0; h < g->heads; h++) {
            const float *gate = s->projected + t * s->stride + (2 * h + 1) * g->width;
            float *y = s->mixed + (t * g->heads + h) * g->width;
            cpu.vectors->activate(&gating, gate, y, y, g->width);
        }
    }
}

int mix_grouped(const void *mixer, const paged_memory *m, const rotation *turn, float *projected,
                int64_t stride, float *mixed) {
    const grouped *g = mixer;
    step s = {g, m, turn, projected, mixed, stride};
    attention a = {m->keys, {0}, m->values, projected, g->sinks, g->heads, g->width << g->gated,
                   stride, g->scale, 0};
    parallel(place_tokens, &s, turn->tokens, 2, 64);
    if (moe_attend(&a, &m->reach, mixed)) return 1;
    if (g->gated) parallel(gate_tokens, &s, turn->tokens, 2, 64);
    return 0;
}

/* A token's projections end in its latent and its rotary key, which the pages have as their keys
 * and values. */
static void place_latents(const void *context, int64_t begin, int64_t end) {
    const step *s = context;
    const latent *l = s->mixer;
    const paged_memory *m = s->memory;
    int64_t rank = m->keys.width, rotary = m->values.width, before = s->stride - rank - rotary;
    float turned[rotary];
    for (int64_t t = begin; t < end; t++) {
        float *query = s->projected + t * s->stride, *own = query + before;
        if (l->query.count) cpu.vectors->rms_norm(query, l->q_norm, l->eps, query, before);
        cpu.vectors->rms_norm(own, l->latent_norm, l->eps, own, rank);
        rotate(own + rank, turned, l->pairing, rotary / 2, s->rotation, t);
        store_token(&m->keys, own, 0, m->places[t]);
        store_token(&m->values, turned, 0, m->places[t]);
    }
}

/* In the absorbed form, which layers/latent.py explains. */
int mix_latent(const void *mixer, const paged_memory *m, const rotation *turn, float *projected,
               int64_t stride, float *mixed) {
    const latent *l = mixer;
    int64_t rank = m->keys.width, rotary = m->values.width, tokens = turn->tokens;
    int64_t rows = tokens * l->heads, head = l->key_width + rotary, wide = rank + rotary;
    float *latents = scratch(rows * (rank + wide + head) * sizeof(float));
    if (!latents) return 1;
    float *absorbed = latents + rows * rank, *queries = l->query.count ? absorbed + rows * wide : projected;
    int64_t token_stride = l->query.count ? l->heads * head : stride;
    parallel(place_latents, &(step){l, m, turn, projected, mixed, stride}, tokens, 8, 64);
    int failed = l->query.count && moe_linear(&l->query, projected, stride, tokens, queries);
    failed = failed || moe_linear_each(l->absorb, l->heads, queries, token_stride, head, tokens, latents);
    for (int64_t row = 0; row < rows && !failed; row++) {
        const float *query = queries + row / l->heads * token_stride + row % l->heads * head;
        float *to = memcpy(absorbed + row * wide, latents + row * rank, rank * sizeof(float));
        rotate(query + l->key_width, to + rank, l->pairing, rotary / 2, turn, row / l->heads);
    }
    attention a = {m->keys, m->values, m->keys, absorbed, 0, l->heads, wide, l->heads * wide, l->scale, 0};
    failed = failed || moe_attend(&a, &m->reach, latents) ||
             moe_linear_each(l->values, l->heads, latents, l->heads * rank, rank, tokens, mixed);
    free(latents);
    return failed;
}
