/* Choose each token's experts. */
#include "ops/ops.h"

enum { SOFTMAX = -1 }; /* a scoring, beside the functions of an activation */

typedef struct {
    const router *router;
    float *logits, *weights;
    int64_t *routes;
    const int64_t *tokens, every;
} routing;

/* The indices of the k largest, best first. Any k are chosen among scores that are not numbers. */
static void top(const float *scores, int64_t n, int64_t k, int64_t *best) {
    for (int64_t i = 0; i < n; i++) {
        int64_t at = MIN(i, k);
        for (; at > 0 && scores[i] > scores[best[at - 1]]; at--)
            if (at < k) best[at] = best[at - 1];
        if (at < k) best[at] = i;
    }
}

static void keep_best_groups(const router *r, float *choice) {
    int64_t size = r->experts / r->groups, best[MAX(r->groups, r->group_best)];
    float scores[r->groups];
    for (int64_t g = 0; g < r->groups; g++) {
        top(choice + g * size, size, r->group_best, best);
        scores[g] = 0;
        for (int64_t i = 0; i < r->group_best; i++) scores[g] += choice[g * size + best[i]];
    }
    top(scores, r->groups, r->groups, best);
    for (int64_t i = r->top_groups; i < r->groups; i++)
        for (int64_t e = 0; e < size; e++) choice[best[i] * size + e] = -INFINITY;
}

static void route_tokens(const void *context, int64_t begin, int64_t end) {
    const routing *work = context;
    const router *r = work->router;
    const activation squash = plain((int)r->scoring, 0);
    float choice[r->experts];
    for (int64_t t = begin; t < end; t++) {
        float *scores = work->logits + t * r->logits.outputs, total = 1e-20f;
        int64_t *routes = work->routes + t * r->top_k;
        if (r->scoring == SOFTMAX) cpu.vectors->softmax(scores, r->experts);
        else cpu.vectors->activate(&squash, scores, 0, scores, r->experts);
        for (int64_t e = 0; e < r->experts; e++)
            choice[e] = r->correction ? scores[e] + r->correction[e] : scores[e];
        if (r->top_groups < r->groups) keep_best_groups(r, choice);
        if (r->table) memcpy(routes, r->table + work->tokens[t * work->every] * r->top_k, r->top_k * sizeof *routes);
        else top(choice, r->experts, r->top_k, routes);
        if (!work->weights) continue;
        float *weights = work->weights + t * (r->top_k + r->shared);
        for (int64_t k = 0; k < r->top_k; k++) total += weights[k] = scores[routes[k]];
        for (int64_t k = 0; k < r->top_k; k++) weights[k] *= r->normalise ? r->scale / total : r->scale;
        for (int64_t k = 0; r->expert_scales && k < r->top_k; k++) weights[k] *= r->expert_scales[routes[k]];
        int gated = r->logits.outputs > r->experts;
        if (r->shared) weights[r->top_k] = gated ? 1 / (1 + expf(-scores[r->experts])) : 1;
    }
}

/* Activations are never narrowed here: it would tip close choices. `weights` may be null. */
void route(const router *r, const step *s, rows x, int64_t every, int64_t *routes, float *weights, workspace w) {
    int64_t tokens = ceil_div(s->rows, every), hidden = inputs_of(r->logits.matrices);
    x.stride *= every;
    if (r->norm.weight) {
        x = (rows){TAKE(&w, float, tokens * hidden), hidden};
        if (!is_planning(w)) norm_rows(&r->norm, (rows){s->residual, every * hidden}, tokens, hidden, x);
    }
    float *logits = TAKE(&w, float, tokens * r->logits.outputs);
    int64_t narrow = moe_narrow(0);
    apply_linear(&r->logits, x, tokens, (rows){logits, r->logits.outputs}, w);
    moe_narrow(narrow);
    if (is_planning(w)) return;
    parallel(route_tokens, &(routing){r, logits, weights, routes, s->tokens, every}, tokens, 8, 64);
}
