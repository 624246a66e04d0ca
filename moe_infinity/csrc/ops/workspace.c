/* Scratch memory, out of the caller's buffer. */
#include "ops/ops.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(...)
#define ASAN_UNPOISON_MEMORY_REGION(...)
#endif

/* A spare line follows each buffer. It spreads them over a cache's sets, and shows overruns. */
void *take(workspace *w, int64_t bytes) {
    int64_t at = w->used, size = round_up(bytes, LINE);
    w->used += size + LINE;
    if (is_planning(*w)) {
        *w->most = MAX(*w->most, w->used);
        return 0;
    }
    if (w->used > w->size) abort(); /* the plan was of another step */
    ASAN_UNPOISON_MEMORY_REGION(w->base + at, size);
    ASAN_POISON_MEMORY_REGION(w->base + at + size, LINE);
    return w->base + at;
}

void end_workspace(workspace w) { ASAN_UNPOISON_MEMORY_REGION(w.base, w.size); }

/* Each begins with a line that says whether it is lent. */
thread_buffers take_for_threads(workspace *w, int64_t bytes) {
    thread_buffers each = {0, round_up(bytes, LINE) + LINE, w->threads};
    each.data = take(w, each.stride * each.count);
    for (int64_t i = 0; each.data && i < each.count; i++) each.data[i * each.stride] = 0;
    return each;
}

void *borrow(const thread_buffers *each) {
    static _Thread_local int64_t last; /* which is in this core's cache */
    for (;; last++) {
        uint8_t *lent = each->data + last % each->count * each->stride;
        if (!__atomic_test_and_set(lent, __ATOMIC_ACQUIRE)) return lent + LINE;
    }
}

void give_back(void *buffer) { __atomic_clear((uint8_t *)buffer - LINE, __ATOMIC_RELEASE); }
