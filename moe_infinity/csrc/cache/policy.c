/* Evict the expert whose next use is expected latest.
 *
 * That is the distance to its layer, plus the whole steps expected to pass it by. In a large batch
 * nearly every expert is used at each step, so the layer just left goes first, which is the best
 * order for a loop. For one stream, how often it was used lately decides.
 *
 * Old activations are not decayed: new ones weigh more. So a step touches only the experts that it
 * uses. Keys are in the order of their layers, so a tree of the least scores bounds the wait of a
 * whole range of them, and a search passes over nearly all. */
#include "cache/cache.h"

enum {
    HALF_LIFE = 12,   /* steps after which an activation counts half */
    PROMPT_STEPS = 4, /* a prompt counts as this many steps at most, however long it is */
};

static double *tree_of(const cache *c, int64_t size) {
    return c->policy.trees + size * 2 * c->policy.leaves;
}

/* Of a cache that is empty. Returns whether memory ran out. */
int policy_lay_out(cache *c) {
    policy *p = &c->policy;
    for (p->leaves = 1; p->leaves < c->layout.keys;) p->leaves *= 2;
    int64_t nodes = MAX(1, c->layout.sizes) * 2 * p->leaves;
    free(p->trees);
    p->trees = malloc(nodes * sizeof(double));
    for (int64_t i = 0; p->trees && i < nodes; i++) p->trees[i] = INFINITY;
    return !p->trees;
}

void policy_refresh(cache *c, int64_t key) {
    const entry *e = &c->entries[key];
    if (e->slot == NONE) return;
    double *tree = tree_of(c, c->layout.slot_sizes[e->slot]);
    double score = e->above ? 0 : c->policy.scores[key];
    double least = e->state == CACHED && !e->pins && !e->expected ? score : INFINITY;
    for (int64_t node = c->policy.leaves + key; node && tree[node] != least; node /= 2) {
        tree[node] = least;
        least = MIN(least, tree[node ^ 1]);
    }
}

void policy_begin_step(cache *c, int64_t tokens, int64_t sequences) {
    policy *p = &c->policy;
    double steps = MIN((double)tokens / sequences, PROMPT_STEPS);
    p->sequences = sequences;
    p->unit *= exp2(steps / HALF_LIFE);
    if (p->unit > 1e100) {
        for (int64_t key = 0; key < c->layout.keys; key++) p->scores[key] /= p->unit, policy_refresh(c, key);
        p->total /= p->unit, p->unit = 1;
    }
    p->step_weight = p->unit * steps;
    p->total += p->step_weight;
}

/* One of the step's `tokens` has chosen this key. */
void policy_count(cache *c, int64_t key, int64_t tokens) {
    c->policy.scores[key] += c->policy.step_weight / tokens;
    policy_refresh(c, key);
}

void moe_cache_suggest(cache *c, const double *chances, double steps) {
    lock(c);
    policy *p = &c->policy;
    p->total += p->unit * steps;
    for (int64_t key = 0; key < c->layout.keys; key++)
        p->scores[key] += chances[key] * p->unit * steps, policy_refresh(c, key);
    unlock(c);
}

/* Some keys of one tree, and the most steps that any of them is expected to wait. */
typedef struct {
    int64_t node, first, count;
    double wait;
} range;

static range range_of(const cache *c, const double *tree, int64_t node, int64_t first, int64_t count) {
    if (tree[node] == INFINITY) return (range){node, first, count, -1};
    const policy *p = &c->policy;
    int64_t layers = c->layout.layers, lowest = c->entries[first].layer;
    int64_t highest = c->entries[MIN(first + count, c->layout.keys) - 1].layer;
    int64_t farthest = lowest <= p->layer && p->layer <= highest ? p->layer : highest;
    double ahead = (farthest - p->layer - 1 + layers) % layers + 1;
    double unused = pow(MAX(0, 1 - tree[node] / p->total), p->sequences);
    return (range){node, first, count, ahead / layers + unused / (1.001 - unused)};
}

static void search(const cache *c, const double *tree, range r, range *best) {
    if (r.wait <= best->wait) return;
    if (r.count == 1) {
        *best = r;
        return;
    }
    int64_t half = r.count / 2;
    range left = range_of(c, tree, 2 * r.node, r.first, half);
    range right = range_of(c, tree, 2 * r.node + 1, r.first + half, half);
    search(c, tree, left.wait < right.wait ? right : left, best);
    search(c, tree, left.wait < right.wait ? left : right, best);
}

/* A key whose slot has this size or a larger one, or NONE if all are pinned or expected. */
int64_t policy_victim(const cache *c, int64_t size) {
    range best = {.first = NONE, .wait = -1};
    for (; size < c->layout.sizes; size++) {
        const double *tree = tree_of(c, size);
        search(c, tree, range_of(c, tree, 1, 0, c->policy.leaves), &best);
    }
    return best.first;
}
