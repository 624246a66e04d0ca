/* Layer after layer with no Python between them, for as long as their experts are in memory. */
#include "ops/layer.h"

typedef struct {
    const block *block;
    const router *router;
    const expert_spec *spec;
    const expert *const *experts; /* [E], null for those that are not in memory */
    const expert *shared;         /* may be null */
} layer;

enum { DONE, NO_MEMORY, ABSENT };

void moe_add_scaled(float *y, const float *x, float scale, int64_t n) {
    cpu.vectors->add_scaled(y, x, scale, n);
}

/* x becomes the layer's output; or, if an expert is ABSENT, the sum before its experts. */
static int run_layer(const layer *l, const void *memory, const rotation *turn, float *x,
                     float *normed, int64_t *routes, float *spare) {
    const router *r = l->router;
    int64_t tokens = turn->tokens, size = tokens * l->block->output.outputs;
    int64_t columns = r->top_k + r->shared, count = 0;
    float *result = spare, *outputs = result + size, *shares = outputs + size * columns;
    if (moe_block(l->block, memory, turn, x, result, normed) ||
        moe_route(r, normed, size / tokens, tokens, routes, shares))
        return NO_MEMORY;
    memcpy(x, result, size * sizeof(float));

    expert used[r->experts + 1];
    int64_t ids[r->experts + 1];
    char listed[r->experts];
    memset(listed, 0, sizeof listed);
    if (l->shared) ids[count] = SHARED, used[count++] = *l->shared;
    for (const int64_t *id = routes; id < routes + tokens * r->top_k; listed[*id++] = 1) {
        if (!l->experts[*id]) return ABSENT;
        if (!listed[*id]) ids[count] = *id, used[count++] = *l->experts[*id];
    }
    if (moe_experts(used, ids, count, l->spec, normed, routes, shares, tokens, r->top_k, columns,
                    outputs, result))
        return NO_MEMORY;
    moe_add_scaled(x, result, l->block->residual_scale, size);
    return DONE;
}

/* The layers have the same K. Returns how many were done, or -1 if memory ran out; routes[L, T, K]
 * has their choices. If that is not all of them, x and `normed` are as `moe_block` leaves them for
 * the next. */
int64_t moe_stack(const layer *layers, const void *const *memories, int64_t count,
                  const rotation *turn, float *x, float *normed, int64_t *routes) {
    int64_t tokens = turn->tokens, top_k = layers->router->top_k, done = 0;
    float *spare = scratch(tokens * (top_k + 2) * (layers->block->output.outputs + 1) * sizeof(float));
    int status = spare ? DONE : NO_MEMORY;
    for (; status == DONE && done < count; done += status == DONE, routes += tokens * top_k)
        status = run_layer(&layers[done], memories[done], turn, x, normed, routes, spare);
    free(spare);
    return status == NO_MEMORY ? -1 : done;
}
