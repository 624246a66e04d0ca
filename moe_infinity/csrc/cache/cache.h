/* The cache's state. Everything here runs under the driver's lock. */
#pragma once

#include "core.h"

enum { ABSENT, LOADING, CACHED, FAILED };
enum { NONE = -1 }; /* as a key, a slot or a layer */
enum { RANKS = 32, AGREEMENTS = 3 };

typedef struct {
    int32_t layer, slot, pins;
    uint8_t state, reason; /* the `reason` of its last load */
    uint8_t queued;        /* among the demands */
    uint8_t expected;      /* soon, so it is evicted only as a last resort */
    uint8_t unused;        /* since it was loaded */
    uint8_t above;         /* a cache nearer to the arithmetic has it, so it is evicted first */
    int64_t used_in;       /* the last step that was routed to it */
    int64_t read_in;       /* and the one in which, or after which, it was last loaded */
} entry;

/* policy.c */
typedef struct {
    double *scores; /* by key */
    double *trees;  /* for each size of slot: a tournament of the evictable keys' scores */
    int64_t leaves, layer, sequences;
    double unit, step_weight, total;
} policy;

typedef struct {
    int32_t key, rank, votes;
} prediction;

/* prefetch.c */
typedef struct {
    double precision[RANKS][AGREEMENTS];
    prediction *predictions; /* of absent keys, to be scored when their layer comes */
    int64_t prediction_count;
    int32_t *votes;     /* by key; zero between calls */
    int64_t *successor; /* which layer ran after which, last time */
    int64_t previous, has_dense, is_reading, bytes_before;
    double clock, layer_seconds;   /* without stalls */
    double read_seconds, bytes_read; /* lately, into memory that had been touched */
} prefetcher;

struct cache {
    cache_layout layout;
    cache_driver driver;
    cache_stats stats;
    policy policy;
    prefetcher prefetcher;
    entry *entries;
    int64_t *owners;               /* by slot: its key, or NONE */
    uint8_t *touched;              /* by slot: whether it takes memory */
    int64_t *free, *lowest_free;   /* by size; no free slot lies below the second */
    int64_t *demands, first_demand, demand_count; /* a ring */
    int64_t *expected, expected_count, next_expected;
    int64_t speculative, undelivered, untouched_loads, fill_slots;
    int64_t streams, in_step, paused, closed;
    int64_t steps, reached; /* the layer after the last that this step has observed */
    double quiet_from, noted_at;
};

INLINE void lock(cache *c) {
    if (c->driver.lock) c->driver.lock(c->driver.context);
}

INLINE double time_now(const cache *c) {
    return c->driver.now ? c->driver.now(c->driver.context) : 0;
}

void unlock(cache *);
void expect(cache *, int64_t key);
void forget_expected(cache *);

int policy_lay_out(cache *);
void policy_begin_step(cache *, int64_t tokens, int64_t sequences);
void policy_count(cache *, int64_t key, int64_t tokens);
void policy_refresh(cache *, int64_t key); /* after any change to whether it may be evicted */
int64_t policy_victim(const cache *, int64_t size);

void prefetcher_start(cache *);
void prefetcher_note_read(cache *, int64_t bytes);
void prefetcher_begin_step(cache *, int is_prefill);
