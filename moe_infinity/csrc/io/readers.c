/* The cache's driver: a lock, a clock, and threads that carry out its loads. */
#define _GNU_SOURCE
#include "io/io.h"

#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MOST_READERS = 32 };

struct readers {
    pthread_mutex_t lock;
    pthread_cond_t work, progress;
    pthread_t threads[MOST_READERS];
    int64_t count, stopped;
    int64_t generation; /* of the files' stamps */
    cache *cache;
    source *source;
};

static double now(void *unused) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static void lock(void *self) { pthread_mutex_lock(&((readers *)self)->lock); }

static void unlock(void *self, int has_work) {
    readers *r = self;
    pthread_mutex_unlock(&r->lock);
    if (has_work) pthread_cond_signal(&r->work);
}

static void wait_for_progress(void *self, int has_work) {
    readers *r = self;
    if (has_work) pthread_cond_signal(&r->work);
    pthread_cond_wait(&r->progress, &r->lock);
}

static void wait_for_work(readers *r, double most_seconds) {
    struct timespec until;
    if (!most_seconds) {
        pthread_cond_wait(&r->work, &r->lock);
        return;
    }
    clock_gettime(CLOCK_REALTIME, &until);
    int64_t nanoseconds = until.tv_nsec + (int64_t)(most_seconds * 1e9);
    until.tv_sec += nanoseconds / 1000000000, until.tv_nsec = nanoseconds % 1000000000;
    pthread_cond_timedwait(&r->work, &r->lock, &until);
}

/* It has the lock before and after. */
static void carry_out(readers *r, cache_load load, io_queue *queue) {
    const source *s = r->source;
    read_plan *plan = &s->plans[load.key];
    uint8_t *unit = s->memory + load.offset;
    int64_t generation = r->generation, is_planned = 0 < plan->count && plan->count <= MOST_EXTENTS;
    stamp stamps[MOST_EXTENTS];
    for (int64_t i = 0; is_planned && i < plan->count; i++)
        stamps[i] = s->files[s->extents[plan->first + i].file].stamp;
    /* Each reader wakes the next, so that the step wakes only one. */
    unlock(r, load.reason == FILL || moe_cache_has_work(r->cache));
    int is_right = is_planned && read_unit(queue, s, plan, stamps, unit);
    if (is_right && plan->checksummed && plan->checked_in != generation) {
        is_right = moe_checksum(unit, plan->checksummed) == plan->checksum;
        if (is_right) plan->checked_in = generation;
    }
    is_right = is_right || s->load(load.key, load.offset);
    lock(r);
    moe_cache_finish_load(r->cache, load.key, is_right);
    pthread_cond_broadcast(&r->progress);
}

/* A reader works for microseconds, on cores that are all busy. Since Linux 6.12, a thread that asks
 * for short slices runs as soon as it wakes; otherwise it would wait out another's milliseconds. */
static void ask_for_short_slices(void) {
#ifdef SYS_sched_setattr
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice, priority;
        uint64_t runtime, deadline, period;
    } attributes;
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) || attributes.policy != SCHED_OTHER) return;
    attributes.runtime = 100000;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
#endif
}

static void *serve(void *self) {
    readers *r = self;
    io_queue queue = 0;
    ask_for_short_slices();
    lock(r);
    while (!r->stopped) {
        cache_load next = moe_cache_next_load(r->cache);
        if (next.key < 0) wait_for_work(r, next.retry_in);
        else carry_out(r, next, &queue);
    }
    unlock(r, 0);
    close_queue(queue);
    return 0;
}

readers *moe_readers_new(void) {
    readers *r = malloc(sizeof *r);
    if (r)
        *r = (readers){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER,
                       .generation = 1};
    return r;
}

cache_driver moe_readers_driver(readers *r) { return (cache_driver){r, now, lock, unlock, wait_for_progress}; }

int moe_readers_serve(readers *r, cache *c, source *s, int64_t threads) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    lock(r);
    r->cache = c, r->source = s;
    while (r->count < MIN(threads, MOST_READERS) && !pthread_create(&r->threads[r->count], 0, serve, r))
        pthread_setname_np(r->threads[r->count++], "moe-reader");
    unlock(r, 0);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    return !r->count;
}

void moe_readers_trust(readers *r, source_file *file, stamp current, int wants_digests) {
    lock(r);
    if (memcmp(&file->stamp, &current, sizeof current)) file->stamp = current, r->generation++;
    __atomic_store_n(&file->wants_digests, wants_digests, __ATOMIC_RELAXED);
    unlock(r, 0);
}

void moe_readers_stop(readers *r) {
    if (r->cache) moe_cache_close(r->cache);
    lock(r);
    r->stopped = 1;
    pthread_cond_broadcast(&r->work);
    pthread_cond_broadcast(&r->progress);
    unlock(r, 0);
    for (int64_t i = 0; i < r->count; i++) pthread_join(r->threads[i], 0);
    r->count = 0;
}

void moe_readers_free(readers *r) { free(r); }
