/* Share work among threads that may lose their core at any moment.
 *
 * Each thread has a range of a phase's items, so that it reads memory in order, and what it prefetches
 * is what it needs next. When that is done, it takes from the ends of the others'.
 *
 * A phase ends when its items are done, whichever threads took part. So the caller waits only for
 * an item that another thread has begun, and it gives up its core if that takes long.
 *
 * While torch computes on several threads too, its OpenMP team does the work in place of ours: two
 * teams would spin on each other's cores. */
#define _GNU_SOURCE
#include "core.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#ifdef _OPENMP
#include <omp.h>
#else
static int omp_get_max_threads(void) { return 1; }
static int omp_get_thread_num(void) { return 0; }
static void omp_set_num_threads(int count) { (void)count; }
#endif

enum {
    WORKER_PATIENCE = 2000000, /* nanoseconds: longer than the Python between two steps */
    CALLER_PATIENCE = 150000,
    MOST_RANGES = 64,          /* further threads share them */
};

/* Items that nobody has claimed: the first in the lower half, and the end in the upper. */
typedef struct {
    _Atomic uint64_t items ALIGNED;
} range;

typedef struct {
    _Atomic int64_t number ALIGNED, least, most, threads;
    task *work;
    const void *context;
    _Atomic int64_t unfinished ALIGNED;
    range ranges[MOST_RANGES];
} job;

static struct {
    job job;
    pthread_mutex_t in_use, lock;
    pthread_cond_t posted, finished;
    _Atomic int sleepers ALIGNED, caller_sleeps, caller_cpu;
    int64_t workers;
#ifdef __linux__
    cpu_set_t cpus;        /* the caller's, under `lock` */
    _Atomic int64_t moves; /* times that they have changed */
#endif
} pool;

static void empty_the_pool(void) {
    pool = (typeof(pool)){
        .in_use = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .posted = PTHREAD_COND_INITIALIZER,
        .finished = PTHREAD_COND_INITIALIZER,
    };
}

/* A forked child starts afresh: it has none of the workers, and would wait for them for ever. */
__attribute__((constructor)) static void set_up_the_pool(void) {
    empty_the_pool();
    pthread_atfork(0, 0, empty_the_pool);
}

static _Thread_local int own_threads; /* taken from torch */
static _Thread_local int may_have_moved;
static _Atomic int64_t shared_time;

int64_t moe_shared_time(void) { return shared_time; }

int64_t moe_take_threads(int64_t take) {
    int count = (int)moe_thread_count(), before = own_threads > 0;
    omp_set_num_threads(take ? 1 : count);
    own_threads = take ? count : 0, may_have_moved = 1;
    return before;
}

int64_t moe_thread_count(void) { return own_threads ? own_threads : omp_get_max_threads(); }

static int64_t now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000 + t.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void wake(pthread_cond_t *condition) {
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(condition);
    pthread_mutex_unlock(&pool.lock);
}

static void post(job *j, task *work, const void *context, int64_t count, int64_t least, int64_t most,
                 int64_t threads) {
    const uint64_t ranges = MIN(threads, MOST_RANGES);
    j->work = work, j->context = context;
    atomic_store_explicit(&j->least, least, memory_order_relaxed);
    atomic_store_explicit(&j->most, most, memory_order_relaxed);
    atomic_store_explicit(&j->threads, threads, memory_order_relaxed);
    atomic_store_explicit(&j->unfinished, count, memory_order_relaxed);
    for (uint64_t i = 0; i < ranges; i++) {
        uint64_t items = ceil_div(count * i, ranges) | (uint64_t)ceil_div(count * (i + 1), ranges) << 32;
        atomic_store_explicit(&j->ranges[i].items, items, memory_order_release);
    }
    j->number++;
}

/* Long runs come first, and short ones last, so that the threads end together. A job cannot end
 * while a run of it is claimed, so only then is the rest of it read. */
static void take_from(job *j, range *r, int is_own) {
    for (uint64_t items; items = r->items, (uint32_t)items < items >> 32;) {
        int64_t begin = (uint32_t)items, end = items >> 32, left = end - begin, least = j->least, most = j->most;
        uint64_t run = MIN(left, MAX(least, MIN(most, left / 3)));
        if (!atomic_compare_exchange_weak(&r->items, &items, is_own ? items + run : items - (run << 32))) continue;
        j->work(j->context, is_own ? begin : end - (int64_t)run, is_own ? begin + (int64_t)run : end);
        if (atomic_fetch_sub(&j->unfinished, run) == (int64_t)run && pool.caller_sleeps) wake(&pool.finished);
    }
}

static void take_part(job *j, int64_t thread) {
    int64_t threads = j->threads, ranges = MIN(threads, MOST_RANGES);
    for (int64_t i = 0; i < ranges && thread < threads; i++) take_from(j, &j->ranges[(thread + i) % ranges], !i);
}

static int current_cpu(void) {
#ifdef __linux__
    return sched_getcpu();
#else
    return -1;
#endif
}

static void note_the_caller_s_cpus(void) {
#ifdef __linux__
    cpu_set_t own;
    if (!sched_getaffinity(0, sizeof own, &own) && !CPU_EQUAL(&own, &pool.cpus)) {
        pthread_mutex_lock(&pool.lock);
        pool.cpus = own, pool.moves++;
        pthread_mutex_unlock(&pool.lock);
    }
#endif
    may_have_moved = 0;
}

static void take_the_caller_s_cpus(void) {
#ifdef __linux__
    static _Thread_local int64_t moves;
    if (moves == pool.moves) return;
    pthread_mutex_lock(&pool.lock);
    cpu_set_t cpus = pool.cpus;
    moves = pool.moves;
    pthread_mutex_unlock(&pool.lock);
    sched_setaffinity(0, sizeof cpus, &cpus);
#endif
}

/* Linux may wake a worker on its caller's core, and leave it there beside an idle one. */
static void leave_the_caller_s_core(void) {
#ifdef __linux__
    cpu_set_t allowed, others;
    int own = current_cpu();
    if (own != pool.caller_cpu || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    CPU_CLR(own, &others);
    if (CPU_COUNT(&others) && !sched_setaffinity(0, sizeof others, &others))
        sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

static int is_needed(int64_t worker, int64_t done) { return pool.job.number != done && worker < pool.job.threads; }

static void *serve(void *number) {
    for (int64_t worker = (intptr_t)number, done = 0;; take_part(&pool.job, worker)) {
        /* Yielding lets another process in now, when this thread holds no work. */
        for (int64_t spins = 1, start = now(); !is_needed(worker, done); spins++, relax()) {
            if (spins % 64) continue;
            sched_yield();
            if (now() - start < WORKER_PATIENCE) continue;
            pthread_mutex_lock(&pool.lock);
            pool.sleepers++;
            if (!is_needed(worker, done)) pthread_cond_wait(&pool.posted, &pool.lock);
            pool.sleepers--;
            pthread_mutex_unlock(&pool.lock);
            if (worker < pool.job.threads) start = now();
        }
        done = pool.job.number;
        take_the_caller_s_cpus();
        leave_the_caller_s_core();
    }
    return 0;
}

static void start_workers(int64_t count) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.workers < count; pool.workers++) {
        if (pthread_create(&thread, 0, serve, (void *)(intptr_t)(pool.workers + 1))) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void wait_for_the_rest(void) {
    for (int64_t spins = 1, start = now(); pool.job.unfinished; spins++, relax()) {
        if (spins % 64 || now() - start < CALLER_PATIENCE) continue;
        pthread_mutex_lock(&pool.lock);
        pool.caller_sleeps = 1;
        while (pool.job.unfinished) pthread_cond_wait(&pool.finished, &pool.lock);
        pool.caller_sleeps = 0;
        pthread_mutex_unlock(&pool.lock);
    }
}

static _Thread_local struct {
    timed_item *items;
    int64_t count, room;
} timing;

int64_t moe_time_items(timed_item *items, int64_t room) {
    int64_t count = timing.count;
    timing.items = items, timing.count = 0, timing.room = room;
    return count;
}

static void time_items(const char *name, task *work, const void *context, int64_t count, int64_t least) {
    for (int64_t at = 0; at < count; at += least) {
        int64_t start = now();
        work(context, at, MIN(count, at + least));
        if (timing.count < timing.room) timing.items[timing.count++] = (timed_item){name, at, now() - start};
    }
}

int64_t moe_time_dots(int64_t multiplies) {
    int64_t start = now();
    parallel(cpu.bytes->busy, 0, multiplies / DOTS, 1, 64);
    return now() - start;
}

void run_phase(const char *name, task *work, const void *context, int64_t count, int64_t least, int64_t most) {
    if (timing.items) return time_items(name, work, context, count, least);
    int64_t threads = count > least ? moe_thread_count() : 1;
    if (threads == 1) {
        if (count) work(context, 0, count);
        return;
    }
    if (!own_threads || pthread_mutex_trylock(&pool.in_use)) {
        job own = {0};
        post(&own, work, context, count, least, most, threads);
#pragma omp parallel num_threads(threads)
        take_part(&own, omp_get_thread_num());
        return;
    }
    if (may_have_moved) note_the_caller_s_cpus();
    if (pool.workers < threads - 1) start_workers(threads - 1);
    if (pool.caller_cpu != current_cpu()) pool.caller_cpu = current_cpu();
    int64_t start = now();
    post(&pool.job, work, context, count, least, most, threads);
    if (pool.sleepers > pool.workers - (threads - 1)) wake(&pool.posted);
    take_part(&pool.job, 0);
    wait_for_the_rest();
    shared_time += now() - start;
    pthread_mutex_unlock(&pool.in_use);
}
