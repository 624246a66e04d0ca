/* Where the system puts our memory. */
#define _GNU_SOURCE
#include "core.h"

#include <sys/mman.h>
#ifdef __linux__
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

enum { HUGE_PAGE = 2 << 20, MOST_NODES = 1024 };

/* Large buffers come fresh from the system, and small pages would each cost a fault. */
void prefer_huge_pages(void *start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    int64_t skipped = -(uintptr_t)start % HUGE_PAGE;
    if (bytes >= 16 * HUGE_PAGE)
        madvise((char *)start + skipped, (bytes - skipped) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
}

void moe_spread(void *start, int64_t bytes, const int64_t *nodes, int64_t count) {
#ifdef __linux__
    uint64_t mask[MOST_NODES / 64] = {0};
    int policy;
    if (syscall(SYS_get_mempolicy, &policy, 0L, 0L, 0L, 0L) || policy != MPOL_DEFAULT) return;
    for (const int64_t *node = nodes; node < nodes + count; node++)
        if (*node < MOST_NODES) mask[*node / 64] |= 1ull << *node % 64;
    syscall(SYS_mbind, start, bytes, (long)MPOL_INTERLEAVE, mask, MOST_NODES + 1L, 0L);
#endif
}
