/* Seeded runs of the cache: `simulation alone|threads SEEDS`, or `simulation search LAYERS`.
 *
 * Each key's bytes are its own number, so a slot that is reused too early shows. Alone, this driver
 * ends loads in any order, and fails some. With threads, the real readers read a real file, through
 * a `pread` that fails, stops short and dawdles. Link it with --wrap=pread and --wrap=pow. */
#define _GNU_SOURCE
#include "cache/cache.h"

#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LAYERS = 4, EACH = 6, KEYS = LAYERS * EACH, UNIT = 512 };

static _Thread_local unsigned seed = 1;
static int64_t draw(int64_t n) { return rand_r(&seed) % n; }

static cache *c;
static uint8_t memory[KEYS * 3 * UNIT];
static int64_t key_bytes[KEYS], key_sizes[KEYS], slot_sizes[KEYS], offsets[KEYS + 1];
static cache_layer layers[LAYERS];
static cache_layout layout = {KEYS, LAYERS, 3, 1, layers, key_bytes, key_sizes, slot_sizes, offsets, memory};
static _Atomic int broken[KEYS]; /* its loads may fail */

static void lay_out(void) {
    for (int i = 0; i < LAYERS; i++) layers[i] = (cache_layer){i * EACH, EACH, i != 1, 0};
    for (int key = 0; key < KEYS; key++) {
        key_sizes[key] = key / EACH % 3, key_bytes[key] = (key_sizes[key] + 1) * UNIT;
        slot_sizes[key] = (int[]){2, 1, 0, 0}[key % 4];
        offsets[key + 1] = offsets[key] + (slot_sizes[key] + 1) * UNIT;
    }
}

static void check_bytes(int64_t key) {
    const uint8_t *slot = memory + moe_cache_offset(c, key);
    for (int64_t i = 0; i < key_bytes[key]; i++) assert(slot[i] == key);
}

/* ---- Alone ---- */

static cache_load flying[KEYS];
static int64_t flying_count, failures;
static double clock_time;

static double fake_now(void *unused) { return clock_time += 0.004; }

static void begin_loads(int64_t most) {
    for (cache_load next; most-- && (next = moe_cache_next_load(c)).key >= 0; flying[flying_count++] = next)
        memset(memory + next.offset, 255, key_bytes[next.key]);
}

static void end_any_load(void) {
    int64_t at = draw(flying_count);
    cache_load done = flying[at];
    flying[at] = flying[--flying_count];
    int succeeded = !broken[done.key] || draw(2);
    memset(memory + done.offset, done.key, succeeded ? key_bytes[done.key] : draw(UNIT));
    failures += !succeeded;
    moe_cache_finish_load(c, done.key, succeeded);
}

static void fake_wait(void *unused, int has_work) {
    if (has_work) begin_loads(1 + draw(4));
    assert(flying_count); /* or the wait would never end */
    end_any_load();
}

static void let_time_pass(void) {
    begin_loads(draw(3));
    while (flying_count && draw(2)) end_any_load();
}

static void check_books(void) {
    int64_t undelivered = 0, resident = 0;
    for (int key = 0; key < KEYS; key++) {
        const entry *e = &c->entries[key];
        assert(e->state != FAILED && (e->slot == NONE) == (e->state == ABSENT));
        if (e->state == CACHED) check_bytes(key);
        if (e->slot != NONE) assert(e->slot < c->stats.capacity && c->owners[e->slot] == key);
        if (e->slot != NONE) assert(slot_sizes[e->slot] >= key_sizes[key]);
        undelivered += e->state == CACHED && e->unused && e->reason == DEMAND;
        resident += c->touched[key] * (offsets[key + 1] - offsets[key]);
    }
    assert(!undelivered && !c->undelivered && c->stats.loading == flying_count);
    assert(resident == c->stats.resident_bytes && resident <= offsets[c->stats.capacity]);
}

/* ---- With threads ---- */

static _Atomic int64_t faults, repairs;
static _Thread_local unsigned disk_seed = 7;
ssize_t __real_pread(int, void *, size_t, off_t);

ssize_t __wrap_pread(int descriptor, void *to, size_t size, off_t at) {
    int fate = rand_r(&disk_seed) % 16;
    if (fate < 2) usleep(rand_r(&disk_seed) % 200);
    if (fate == 2 || fate == 3) return faults++, errno = fate == 2 ? EIO : EINTR, -1;
    return __real_pread(descriptor, to, fate < 8 ? 1 + rand_r(&disk_seed) % size : size, at);
}

static int repair(int64_t key, int64_t offset) {
    repairs++;
    memset(memory + offset, broken[key] ? 255 : key, key_bytes[key]);
    return !broken[key];
}

static source_file file;
static extent extents[3 * KEYS];
static read_plan plans[KEYS];
static source disk = {&file, extents, plans, memory, repair};

/* Key 5 is damaged there, so only its checksum can keep it out. */
static void write_the_file(void) {
    int descriptor = fileno(tmpfile());
    for (int64_t key = 0, at = 0, count = 0; key < KEYS; at += key_bytes[key++]) {
        uint8_t bytes[3 * UNIT];
        memset(bytes, key, sizeof bytes);
        plans[key] = (read_plan){count, key % 7 == 6 ? 0 : key_bytes[key] / UNIT, key % 2 * key_bytes[key],
                                 moe_checksum(bytes, key_bytes[key])};
        for (int64_t i = 0; i < key_bytes[key]; i += UNIT) extents[count++] = (extent){0, at + i, UNIT, UNIT, i};
        bytes[9] ^= key == 5;
        assert(write(descriptor, bytes, key_bytes[key]) == key_bytes[key]);
    }
    struct stat s;
    fstat(descriptor, &s);
    file = (source_file){descriptor, descriptor, 1, {s.st_size, s.st_mtim.tv_sec * 1000000000 + s.st_mtim.tv_nsec,
                                             s.st_ctim.tv_sec * 1000000000 + s.st_ctim.tv_nsec}};
}

/* ---- What a model does ---- */

static void visit(int64_t layer, void (*pause)(void)) {
    int64_t keys[EACH], routes[EACH], predicted[2] = {draw(EACH), draw(EACH)}, count = 0;
    for (int64_t e = 0; e < EACH; e++)
        if (!layers[layer].routed || draw(2)) routes[count] = e, keys[count++] = layer * EACH + e;
    moe_cache_observe(c, layer, routes, count, 1);
    moe_cache_acquire(c, keys, count, 1);
    moe_cache_prefetch(c, (layer + 1) % LAYERS, predicted, draw(2), 2);
    int64_t *left = keys;
    while (count && draw(12)) { /* or the step is cancelled */
        pause();
        int64_t ready = moe_cache_next_ready(c, left, count, 1);
        if (!ready) {
            assert(broken[*left]);
            break;
        }
        pause();
        for (int64_t i = 0; i < ready; i++) check_bytes(left[i]);
        moe_cache_release(c, left, ready);
        left += ready, count -= ready;
    }
    moe_cache_release(c, left, count);
}

static void act(void (*pause)(void)) {
    double chances[KEYS];
    switch (draw(14)) {
    case 0: moe_cache_resize(c, 1 + draw(KEYS)); break;
    case 1: moe_cache_fill(c, draw(2) * KEYS), clock_time += 1; break;
    case 2: broken[draw(KEYS)] = !draw(4); break;
    case 3: moe_cache_settle(c); break;
    case 4:
        for (int key = 0; key < KEYS; key++) chances[key] = draw(100) / 100.0;
        moe_cache_suggest(c, chances, 3);
        break;
    case 5:
        if (!draw(4)) assert(!moe_cache_lay_out(c, &layout)), moe_cache_resize(c, 1 + draw(KEYS));
        break;
    case 6: moe_cache_lend(c, draw(KEYS)); break;
    case 7: {
        int64_t key = draw(KEYS);
        if (!moe_cache_take_back(c, key)) break;
        memset(memory + moe_cache_offset(c, key), key, key_bytes[key]);
        moe_cache_release(c, &key, 1);
        break;
    }
    default:
        moe_cache_begin_step(c, 1 + draw(40), 1, draw(2));
        for (int64_t layer = 0; layer < LAYERS; layer++) visit(layer, pause);
        moe_cache_end_step(c);
    }
    pause();
    cache_stats s = moe_cache_stats(c);
    assert(!s.pinned && s.free + s.loading + s.cached == s.capacity);
}

static void no_pause(void) {}

static void run(int with_threads) {
    readers *r = with_threads ? moe_readers_new() : 0;
    c = moe_cache_new(&layout, r ? moe_readers_driver(r) : (cache_driver){0, fake_now, 0, 0, fake_wait});
    flying_count = 0;
    for (int key = 0; key < KEYS; key++) broken[key] = 0, plans[key].checked_in = 0;
    if (r) assert(!moe_readers_serve(r, c, &disk, 5));
    moe_cache_resize(c, 3);
    for (int i = 0; i < 150; i++) {
        if (!r) {
            act(let_time_pass), check_books();
        } else if (draw(12)) {
            int before[KEYS]; /* a load that has failed may be reported after its key is mended */
            for (int key = 0; key < KEYS; key++) before[key] = broken[key];
            act(no_pause);
            for (int key = 0; key < KEYS; key++) broken[key] |= before[key];
        } else {
            stamp other = file.stamp;
            other.size++;
            stamp real = file.stamp;
            moe_readers_trust(r, &file, other, 0), moe_readers_trust(r, &file, real, 1);
        }
    }
    if (r) moe_readers_stop(r);
    moe_cache_free(c), moe_readers_free(r);
}

/* ---- The cost of an eviction ---- */

static int64_t bounds_computed;
double __real_pow(double, double);
double __wrap_pow(double x, double y) {
    if (!layout.memory) bounds_computed++;
    return __real_pow(x, y);
}

/* Bounds computed for each miss, with a quarter of 128 experts a layer cached. */
static double search_cost(int64_t count) {
    int64_t keys = 128 * count, *zeros = calloc(keys + 1, sizeof(int64_t));
    cache_layer each[count];
    for (int64_t i = 0; i < count; i++) each[i] = (cache_layer){128 * i, 128, 1, 0};
    layout = (cache_layout){keys, count, 1, 0, each, zeros, zeros, zeros, zeros, 0};
    c = moe_cache_new(&layout, (cache_driver){0});
    moe_cache_resize(c, keys / 4);
    for (int step = 0; step < 300; step++) {
        moe_cache_begin_step(c, 1, 1, 0);
        for (int64_t layer = 0; layer < count; layer++) {
            int64_t expert = draw(1 + draw(128)), key = 128 * layer + expert;
            moe_cache_observe(c, layer, &expert, 1, 1), moe_cache_acquire(c, &key, 1, 1);
            if (moe_cache_next_load(c).key == key) moe_cache_finish_load(c, key, 1);
            moe_cache_release(c, &key, 1);
        }
    }
    double cost = (double)bounds_computed / (c->stats.misses - keys / 4);
    moe_cache_free(c), free(zeros);
    return cost;
}

int main(int count, char **arguments) {
    int number = atoi(arguments[2]), with_threads = !strcmp(arguments[1], "threads");
    if (!strcmp(arguments[1], "search")) return printf("%f", search_cost(number)), 0;
    lay_out();
    write_the_file();
    for (int i = 0; i < number; i++) seed = i, run(with_threads);
    printf("%ld", with_threads ? MIN(faults, repairs) : failures);
}
