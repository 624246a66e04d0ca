/* Decide which of a router's early predictions are worth a read.
 *
 * Every prediction is scored when its layer comes, whether it was read or not. So the depth follows
 * the precision that this model and this traffic really give, in both directions. Predictions are
 * about equally good if they have the same best rank, and as many tokens agree on them. */
#include "cache/cache.h"

static const double UNTRIED = 0.8;
static const double PRECISION_MEMORY = 0.02, TIME_MEMORY = 0.25; /* weights of the newest */
/* Of a wrong read, beside the delay: the cores and the memory bus that it takes, and the expert that
 * it evicts. It is in reads hidden. On a virtual disk, a read slows the arithmetic beside it by about
 * as long as it would have stalled it. */
static const double SIDE_COST = 1;

enum { DENSE_AHEAD = 8 }; /* units of streamed dense layers to have on their way */

void prefetcher_start(cache *c) {
    prefetcher *p = &c->prefetcher;
    for (int rank = 0; rank < RANKS; rank++)
        for (int votes = 0; votes < AGREEMENTS; votes++) p->precision[rank][votes] = UNTRIED;
    for (int64_t layer = 0; layer < c->layout.layers; layer++) {
        p->successor[layer] = (layer + 1) % c->layout.layers;
        p->has_dense |= !c->layout.layer[layer].routed;
    }
    p->previous = NONE, p->bytes_before = -1;
}

/* Predicting takes time, so it stops after a step of decoding that read nothing. */
void prefetcher_begin_step(cache *c, int is_prefill) {
    prefetcher *p = &c->prefetcher;
    int64_t bytes = c->stats.bytes_read;
    p->is_reading = c->stats.cached < c->layout.keys && (is_prefill || bytes != p->bytes_before);
    p->bytes_before = bytes;
}

int moe_cache_wants_prefetch(const cache *c) { return c->layout.prefetch && c->prefetcher.is_reading; }

/* NONE for another rank's expert, and for a route that leads nowhere. */
int64_t moe_cache_key(const cache *c, int64_t layer, int64_t expert) {
    const cache_layer *l = &c->layout.layer[layer];
    int64_t own = expert - l->first_expert;
    return 0 <= own && own < l->count ? l->first_key + own : NONE;
}

static double *precision_of(prefetcher *p, prediction x) {
    return &p->precision[MIN(x.rank, RANKS - 1)][MIN(x.votes, AGREEMENTS) - 1];
}

static void count_votes(cache *c, int64_t layer, const int64_t *experts, int64_t count, int vote) {
    for (int64_t i = 0, key; i < count; i++)
        if ((key = moe_cache_key(c, layer, experts[i])) != NONE) c->prefetcher.votes[key] += vote;
}

static void score_predictions(cache *c, int64_t layer, const int64_t *routes, int64_t count) {
    prefetcher *p = &c->prefetcher;
    count_votes(c, layer, routes, count, 1);
    for (const prediction *x = p->predictions; x < p->predictions + p->prediction_count; x++) {
        double *precision = precision_of(p, *x);
        if (c->entries[x->key].layer == layer)
            *precision += PRECISION_MEMORY * ((p->votes[x->key] > 0) - *precision);
    }
    count_votes(c, layer, routes, count, -1);
    p->prediction_count = 0;
}

static void count_routes(cache *c, int64_t layer, const int64_t *routes, int64_t tokens, int64_t top_k) {
    for (int64_t i = 0, key; i < tokens * top_k; i++) {
        if ((key = moe_cache_key(c, layer, routes[i])) == NONE) continue;
        policy_count(c, key, tokens);
        c->entries[key].used_in = c->steps;
    }
}

void moe_cache_observe(cache *c, int64_t layer, const int64_t *routes, int64_t tokens, int64_t top_k) {
    lock(c);
    prefetcher *p = &c->prefetcher;
    const cache_layer *l = &c->layout.layer[layer];
    if (l->routed) {
        count_routes(c, layer, routes, tokens, top_k);
        /* A prompt's many tokens must not outvote the streams beside it. */
        count_routes(c, layer, routes, MIN(c->streams, tokens), top_k);
        score_predictions(c, layer, routes, tokens * top_k);
        double before = p->clock;
        p->clock = time_now(c) - c->stats.stall_seconds;
        if (p->previous != NONE && layer > p->previous)
            p->layer_seconds += TIME_MEMORY * (p->clock - before - p->layer_seconds);
    } else {
        for (int64_t i = 0; i < l->count; i++) policy_count(c, l->first_key + i, 1);
    }
    if (p->previous != NONE) p->successor[p->previous] = layer;
    c->policy.layer = p->previous = layer, c->reached = layer + 1;
    unlock(c);
}

void prefetcher_note_read(cache *c, int64_t bytes) {
    prefetcher *p = &c->prefetcher;
    p->bytes_read = (p->bytes_read + bytes) * (1 - PRECISION_MEMORY), p->read_seconds *= 1 - PRECISION_MEMORY;
}

/* How many reads fit in the time that a layer has lately computed for. */
static double idle_reads(const cache *c, int64_t layer) {
    const prefetcher *p = &c->prefetcher;
    double bandwidth = p->bytes_read ? p->bytes_read / p->read_seconds : c->stats.bytes_read / c->stats.read_seconds;
    if (!c->stats.bytes_read) return 1;
    return c->prefetcher.layer_seconds * bandwidth / c->layout.key_bytes[c->layout.layer[layer].first_key];
}

/* A right prediction saves the part of its read that fits in the disk's idle time, and a wrong one
 * delays the layer by the rest. */
static int is_worth_reading(double precision, double idle) {
    double hidden = MIN(1, MAX(0.1, idle));
    return precision * hidden > (1 - precision) * (1 - hidden + SIDE_COST);
}

static void expect_dense(cache *c) {
    int64_t layer = c->prefetcher.previous;
    for (int hop = 0; hop < DENSE_AHEAD && layer != NONE; hop++) {
        const cache_layer *l = &c->layout.layer[layer = c->prefetcher.successor[layer]];
        for (int64_t i = 0; !l->routed && i < l->count && c->expected_count < DENSE_AHEAD; i++)
            expect(c, l->first_key + i);
    }
}

static void expect_experts(cache *c, int64_t layer, const int64_t *routes, int64_t tokens, int64_t top_k) {
    prefetcher *p = &c->prefetcher;
    double idle = idle_reads(c, layer);
    p->prediction_count = 0;
    count_votes(c, layer, routes, tokens * top_k, 1);
    for (int64_t rank = 0; rank < top_k; rank++) {
        for (int64_t t = 0; t < tokens; t++) {
            int64_t key = moe_cache_key(c, layer, routes[t * top_k + rank]);
            if (key == NONE || !p->votes[key]) continue;
            prediction x = {key, rank, p->votes[key]};
            p->votes[key] = 0;
            /* Only absent keys are scored: they are the rarer experts, and predicted less well. */
            if (c->entries[key].state != CACHED) {
                p->predictions[p->prediction_count++] = x;
                if (!is_worth_reading(*precision_of(p, x), idle)) continue;
                idle--;
            }
            expect(c, key);
        }
    }
}

void moe_cache_prefetch(cache *c, int64_t layer, const int64_t *routes, int64_t tokens, int64_t top_k) {
    lock(c);
    forget_expected(c);
    if (c->prefetcher.has_dense) expect_dense(c);
    if (tokens) expect_experts(c, layer, routes, tokens, top_k);
    /* Experts were predicted for later than the dense layers between, so they stay expected. */
    for (int64_t i = 0; !tokens && i < c->prefetcher.prediction_count; i++) {
        int64_t key = c->prefetcher.predictions[i].key;
        if (c->entries[key].state != ABSENT) expect(c, key);
    }
    unlock(c);
}
