/* Slots, and the loads that fill them. A state machine: threads and time are its driver's.
 *
 * A slot is free, loading or cached, and the three always add up to the capacity. Demands come
 * before prefetches, and wait for a slot rather than fail, so one slot is enough for any layer. */
#include "cache/cache.h"

enum {
    MOST_SPECULATIVE = 2, /* loads: enough to keep a disk busy; more would only delay a demand */
    MOST_SCANNED_AHEAD = 8,
};

static const double QUIET_SECONDS = 0.05; /* without a step, after which the cache fills itself */

/* ---- Life ---- */

cache *moe_cache_new(const cache_layout *layout, cache_driver driver) {
    cache *c = calloc(1, sizeof *c);
    if (!c) return 0;
    int64_t keys = layout->keys + 1;
    c->driver = driver;
    c->policy = (policy){.sequences = 1, .unit = 1, .step_weight = 1, .total = 1};
#define ALLOCATED(field, count) (c->field = calloc(count, sizeof *c->field))
    if (!(ALLOCATED(entries, keys) && ALLOCATED(owners, keys) && ALLOCATED(touched, keys) &&
          ALLOCATED(free, keys) && ALLOCATED(lowest_free, keys) && ALLOCATED(demands, keys) &&
          ALLOCATED(expected, keys) && ALLOCATED(policy.scores, keys) &&
          ALLOCATED(prefetcher.votes, keys) && ALLOCATED(prefetcher.predictions, keys) &&
          ALLOCATED(prefetcher.successor, layout->layers + 1))) {
        moe_cache_free(c);
        return 0;
    }
    for (int64_t layer = 0; layer < layout->layers; layer++)
        for (int64_t i = 0, key = layout->layer[layer].first_key; i < layout->layer[layer].count; i++)
            c->entries[key + i] = (entry){.layer = layer, .slot = NONE}, c->owners[key + i] = NONE;
    c->layout = *layout;
    prefetcher_start(c);
    if (!policy_lay_out(c)) return c;
    moe_cache_free(c);
    return 0;
}

void moe_cache_free(cache *c) {
    void *parts[] = {
        c->entries, c->owners, c->touched, c->free, c->lowest_free, c->demands, c->expected,
        c->policy.scores, c->policy.trees,
        c->prefetcher.votes, c->prefetcher.predictions, c->prefetcher.successor, c,
    };
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) free(parts[i]);
}

/* Beside a demand's, any other read would only take a share of the disk from it. */
static int may_speculate(const cache *c) {
    return c->stats.loading == c->speculative && c->speculative < MOST_SPECULATIVE;
}

static int may_prefetch(const cache *c) { return c->next_expected < c->expected_count && may_speculate(c); }

int moe_cache_has_work(const cache *c) { return c->demand_count || may_prefetch(c); }

void unlock(cache *c) {
    if (c->driver.unlock) c->driver.unlock(c->driver.context, moe_cache_has_work(c));
}

static void wait_for_a_load(cache *c) { c->driver.wait(c->driver.context, moe_cache_has_work(c)); }

void moe_cache_close(cache *c) {
    lock(c);
    c->closed = 1;
    unlock(c);
}

cache_stats moe_cache_stats(cache *c) {
    lock(c);
    cache_stats stats = c->stats;
    for (int64_t size = 0; size < c->layout.sizes; size++) stats.free += c->free[size];
    unlock(c);
    return stats;
}

/* ---- Slots ---- */

static int64_t slot_bytes(const cache *c, int64_t slot) {
    return c->layout.offsets[slot + 1] - c->layout.offsets[slot];
}

static void give_slot(cache *c, int64_t slot) {
    int64_t size = c->layout.slot_sizes[slot];
    c->owners[slot] = NONE;
    if (slot >= c->stats.capacity) return;
    c->free[size]++;
    c->lowest_free[size] = MIN(c->lowest_free[size], slot);
}

/* The lowest of the least size that will do: memory fills from the bottom. */
static int64_t free_slot(cache *c, int64_t size) {
    for (; size < c->layout.sizes; size++) {
        if (!c->free[size]) continue;
        int64_t *slot = &c->lowest_free[size];
        while (c->owners[*slot] != NONE || c->layout.slot_sizes[*slot] != size) ++*slot;
        return *slot;
    }
    return NONE;
}

static void occupy(cache *c, int64_t slot, int64_t key) {
    c->free[c->layout.slot_sizes[slot]]--;
    c->owners[slot] = key, c->entries[key].slot = slot;
}

static void touch(cache *c, int64_t slot) {
    if (!c->touched[slot]) c->stats.resident_bytes += slot_bytes(c, slot);
    c->touched[slot] = 1;
}

static void vacate(cache *c, int64_t key, int state) {
    entry *e = &c->entries[key];
    e->state = state;
    policy_refresh(c, key);
    give_slot(c, e->slot);
    e->slot = NONE;
}

static void evict(cache *c, int64_t key) {
    entry *e = &c->entries[key];
    c->stats.cached--;
    c->stats.prefetches_wasted += e->unused && e->reason == PREFETCH;
    vacate(c, key, ABSENT);
}

/* Returns whether a slot for `key` could be freed. Only a demand may take an expected key's. */
static int make_room(cache *c, int64_t key, int reason) {
    int64_t size = c->layout.key_sizes[key], victim = policy_victim(c, size);
    for (int64_t i = c->expected_count - 1; victim == NONE && reason == DEMAND && i >= 0; i--) {
        const entry *e = &c->entries[c->expected[i]];
        if (e->state == CACHED && !e->pins && c->layout.slot_sizes[e->slot] >= size)
            victim = c->expected[i];
    }
    if (victim != NONE) evict(c, victim);
    return victim != NONE;
}

/* The best experts stay, and move to the bottom, if the memory is ours to move. */
static void shrink(cache *c, int64_t before) {
    forget_expected(c);
    for (int64_t slot = c->stats.capacity; slot < before; slot++) {
        for (int64_t key; (key = c->owners[slot]) != NONE;) {
            int64_t lower = free_slot(c, c->layout.key_sizes[key]);
            if (lower == NONE || !c->layout.memory) {
                if (!c->layout.memory || !make_room(c, key, DEMAND)) evict(c, key);
                continue;
            }
            const int64_t *offsets = c->layout.offsets;
            memcpy(c->layout.memory + offsets[lower], c->layout.memory + offsets[slot], c->layout.key_bytes[key]);
            vacate(c, key, ABSENT), occupy(c, lower, key), touch(c, lower);
            c->entries[key].state = CACHED;
            policy_refresh(c, key);
        }
        c->stats.resident_bytes -= c->touched[slot] * slot_bytes(c, slot);
        c->touched[slot] = 0;
    }
}

static void resize(cache *c, int64_t capacity) {
    int64_t before = c->stats.capacity;
    if (capacity < before) {
        for (c->paused = 1; c->stats.loading;) wait_for_a_load(c);
        c->paused = 0;
    }
    c->stats.capacity = capacity;
    for (int64_t slot = before; slot < capacity; slot++) give_slot(c, slot);
    for (int64_t slot = capacity; slot < before; slot++)
        c->free[c->layout.slot_sizes[slot]] -= c->owners[slot] == NONE;
    if (capacity < before) shrink(c, before);
}

/* A driver that had nothing to fill is asleep. */
static void unlock_and_wake(cache *c) {
    if (c->driver.unlock) c->driver.unlock(c->driver.context, 1);
}

void moe_cache_resize(cache *c, int64_t capacity) {
    lock(c);
    resize(c, capacity);
    unlock_and_wake(c);
}

int moe_cache_lay_out(cache *c, const cache_layout *layout) {
    lock(c);
    resize(c, 0);
    c->layout = *layout;
    memset(c->lowest_free, 0, layout->keys * sizeof(int64_t));
    int failed = policy_lay_out(c);
    c->closed |= failed;
    unlock(c);
    return failed;
}

int64_t moe_cache_settle(cache *c) {
    lock(c);
    for (c->paused = 1; c->untouched_loads;) wait_for_a_load(c);
    c->paused = 0;
    c->quiet_from = time_now(c) + QUIET_SECONDS;
    int64_t bytes = c->stats.resident_bytes;
    unlock_and_wake(c);
    return bytes;
}

/* ---- What is wanted ---- */

void moe_cache_begin_step(cache *c, int64_t tokens, int64_t sequences, int64_t streams) {
    lock(c);
    c->in_step = 1, c->streams = streams < tokens ? streams : 0;
    c->steps++, c->reached = 0;
    policy_begin_step(c, tokens, sequences);
    prefetcher_begin_step(c, tokens > sequences);
    unlock(c);
}

void moe_cache_end_step(cache *c) {
    lock(c);
    c->in_step = c->streams = 0, c->quiet_from = time_now(c) + QUIET_SECONDS;
    unlock(c);
}

static void demand(cache *c, int64_t key) {
    if (c->entries[key].queued) return;
    c->entries[key].queued = 1;
    c->demands[(c->first_demand + c->demand_count++) % c->layout.keys] = key;
}

void moe_cache_acquire(cache *c, const int64_t *keys, int64_t count, int counted) {
    lock(c);
    for (const int64_t *key = keys; key < keys + count; key++) {
        entry *e = &c->entries[*key];
        c->stats.pinned += !e->pins++;
        policy_refresh(c, *key);
        if (counted) ++*(e->state == CACHED ? &c->stats.hits : &c->stats.misses);
        if (e->state == ABSENT) demand(c, *key);
    }
    unlock(c);
}

static void note_use(cache *c, entry *e) {
    if (!e->unused) return;
    c->undelivered -= e->reason == DEMAND;
    c->stats.prefetches_used += e->reason == PREFETCH;
    e->unused = 0;
}

int64_t moe_cache_next_ready(cache *c, int64_t *keys, int64_t count, int counted) {
    lock(c);
    int64_t ready = 0;
    while (!ready) {
        int64_t failed = NONE;
        for (int64_t i = 0; i < count; i++) {
            int64_t key = keys[i];
            if (c->entries[key].state == FAILED) failed = i;
            if (c->entries[key].state != CACHED) continue;
            note_use(c, &c->entries[key]);
            keys[i] = keys[ready], keys[ready++] = key;
        }
        if (ready) break;
        if (c->closed || failed != NONE) {
            int64_t key = keys[MAX(failed, 0)];
            keys[MAX(failed, 0)] = keys[0], keys[0] = key;
            break;
        }
        double start = time_now(c);
        wait_for_a_load(c);
        if (counted) c->stats.stall_seconds += time_now(c) - start;
    }
    unlock(c);
    return ready;
}

void moe_cache_release(cache *c, const int64_t *keys, int64_t count) {
    lock(c);
    for (const int64_t *key = keys; key < keys + count; key++) {
        entry *e = &c->entries[*key];
        if (--e->pins) continue;
        c->stats.pinned--;
        if (e->state == FAILED) e->state = ABSENT;
        if (e->state == CACHED && e->reason == DEMAND) note_use(c, e); /* its layer was given up */
        policy_refresh(c, *key);
    }
    unlock(c);
}

int64_t moe_cache_offset(const cache *c, int64_t key) { return c->layout.offsets[c->entries[key].slot]; }

int moe_cache_has(cache *c, int64_t key) {
    lock(c);
    int state = c->entries[key].state;
    unlock(c);
    return state == CACHED;
}

void forget_expected(cache *c) {
    while (c->expected_count) {
        int64_t key = c->expected[--c->expected_count];
        c->entries[key].expected = 0;
        policy_refresh(c, key);
    }
    c->next_expected = 0;
}

/* Half of the slots stay for demands. */
void expect(cache *c, int64_t key) {
    entry *e = &c->entries[key];
    if (e->expected || c->expected_count >= c->stats.capacity / 2) return;
    /* Waking a reader costs a core its place, so it is not woken for keys that are there. */
    c->next_expected += c->next_expected == c->expected_count && e->state != ABSENT;
    e->expected = 1, c->expected[c->expected_count++] = key;
    policy_refresh(c, key);
}

void moe_cache_expect(cache *c, const int64_t *keys, int64_t count) {
    lock(c);
    forget_expected(c);
    for (int64_t i = 0; i < count; i++) expect(c, keys[i]);
    unlock(c);
}

int64_t moe_cache_expected(cache *c, int64_t *keys) {
    lock(c);
    int64_t count = c->expected_count;
    memcpy(keys, c->expected, count * sizeof *keys);
    unlock(c);
    return count;
}

void moe_cache_fill(cache *c, int64_t slots) {
    lock(c);
    c->fill_slots = slots;
    unlock_and_wake(c);
}

/* ---- Beneath another cache ---- */

void moe_cache_lend(cache *c, int64_t key) {
    lock(c);
    c->entries[key].above = 1;
    policy_refresh(c, key);
    unlock(c);
}

int moe_cache_take_back(cache *c, int64_t key) {
    lock(c);
    entry *e = &c->entries[key];
    int64_t size = c->layout.key_sizes[key];
    int is_wanted = e->state == ABSENT && !e->pins && (free_slot(c, size) != NONE || make_room(c, key, FILL));
    if (is_wanted) {
        occupy(c, free_slot(c, size), key), touch(c, e->slot);
        e->state = CACHED, e->reason = FILL, e->unused = 0, e->pins = 1;
        c->stats.cached++, c->stats.pinned++;
    }
    e->above = 0;
    policy_refresh(c, key);
    unlock(c);
    return is_wanted;
}

/* ---- Loads ---- */

static int64_t next_demand(cache *c) {
    for (; c->demand_count; c->demand_count--, c->first_demand = (c->first_demand + 1) % c->layout.keys) {
        entry *e = &c->entries[c->demands[c->first_demand]];
        if (e->pins && e->state == ABSENT) return c->demands[c->first_demand];
        e->queued = 0;
    }
    return NONE;
}

static int64_t next_prefetch(cache *c) {
    for (; c->next_expected < c->expected_count; c->next_expected++) {
        int64_t key = c->expected[c->next_expected];
        if (c->entries[key].state == ABSENT) return key;
    }
    return NONE;
}

static int64_t likelier(const cache *c, int64_t known, int64_t key) {
    return known == NONE || c->policy.scores[key] > c->policy.scores[known] ? key : known;
}

/* The likeliest absent key for the lowest free slot, since a gap would take memory too, in huge
 * pages. But keys that have been used go before those that have not. */
static int64_t next_fill(cache *c) {
    int64_t slot = 0, best = NONE, smaller = NONE, any = NONE;
    while (c->owners[slot] != NONE) slot++;
    for (int64_t key = 0, size = c->layout.slot_sizes[slot]; key < c->layout.keys; key++) {
        if (c->entries[key].state != ABSENT || c->entries[key].above) continue;
        any = likelier(c, any, key);
        if (c->layout.key_sizes[key] == size) best = likelier(c, best, key);
        if (c->layout.key_sizes[key] < size) smaller = likelier(c, smaller, key);
    }
    if (best == NONE) best = smaller;
    if (best == NONE || c->policy.scores[best] > 0 || c->policy.scores[any] == 0) return best;
    return free_slot(c, c->layout.key_sizes[any]) == NONE ? best : any;
}

/* Before the number of loads changes. */
static void note_reading(cache *c) {
    double before = c->noted_at;
    c->noted_at = time_now(c);
    if (c->stats.loading) c->stats.read_seconds += c->noted_at - before;
    if (c->stats.loading && !c->untouched_loads) c->prefetcher.read_seconds += c->noted_at - before;
}

static cache_load begin_load(cache *c, int64_t key, int reason) {
    int64_t size = c->layout.key_sizes[key];
    if (free_slot(c, size) == NONE) {
        /* Beside streams, a prompt's experts pass through a few slots, and the rest stay. */
        int far_ahead = c->streams && c->stats.loading + c->undelivered >= MOST_SCANNED_AHEAD;
        if (reason == PREFETCH && far_ahead) return (cache_load){.key = NONE};
        if ((far_ahead && c->undelivered) || !make_room(c, key, reason)) {
            if (reason == PREFETCH) c->next_expected = c->expected_count;
            return (cache_load){.key = NONE};
        }
    }
    int64_t slot = free_slot(c, size);
    occupy(c, slot, key);
    note_reading(c);
    c->entries[key].state = LOADING, c->entries[key].reason = reason;
    c->stats.loading++, c->speculative += reason != DEMAND, c->untouched_loads += !c->touched[slot];
    return (cache_load){key, c->layout.offsets[slot], reason};
}

cache_load moe_cache_next_load(cache *c) {
    cache_load none = {.key = NONE};
    int64_t key = next_demand(c);
    if (c->paused || c->closed) return none;
    if (key != NONE) return begin_load(c, key, DEMAND);
    key = next_prefetch(c);
    if (!may_speculate(c)) return none;
    if (key != NONE) return begin_load(c, key, PREFETCH);
    if (c->stats.cached + c->stats.loading >= MIN(c->fill_slots, c->stats.capacity)) return none;
    if (c->in_step || time_now(c) < c->quiet_from) return (cache_load){.key = NONE, .retry_in = QUIET_SECONDS};
    return (key = next_fill(c)) == NONE ? none : begin_load(c, key, FILL);
}

void moe_cache_finish_load(cache *c, int64_t key, int succeeded) {
    entry *e = &c->entries[key];
    note_reading(c);
    if (!c->untouched_loads) prefetcher_note_read(c, c->layout.key_bytes[key]);
    c->stats.loading--, c->speculative -= e->reason != DEMAND, c->untouched_loads -= !c->touched[e->slot];
    touch(c, e->slot);
    if (!succeeded) {
        /* A failed prefetch is nobody's error yet. */
        vacate(c, key, e->pins && e->reason == DEMAND ? FAILED : ABSENT);
        if (e->pins && e->reason != DEMAND) demand(c, key);
        if (e->expected) forget_expected(c);
        if (e->reason == FILL) c->fill_slots = 0;
        return;
    }
    e->state = CACHED, e->unused = e->pins || e->reason != DEMAND, e->read_in = c->steps;
    c->undelivered += e->unused && e->reason == DEMAND;
    c->stats.cached++, c->stats.prefetches += e->reason == PREFETCH;
    c->stats.bytes_read += c->layout.key_bytes[key];
    if (e->reason == FILL) c->stats.bytes_filled += c->layout.key_bytes[key];
    policy_refresh(c, key);
}
