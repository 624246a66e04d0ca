/* The usual case of a read. Whatever is amiss, the source's own `load` then deals with it. */
#define _GNU_SOURCE
#include "io/io.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#endif

#ifndef LEAST_AT_ONCE
#define LEAST_AT_ONCE (128 << 10) /* bytes. A queue takes milliseconds to close, so tiny models get none */
#endif

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

/* Returns 0, or why it failed. */
static int fill(int descriptor, const extent *x, uint8_t *to) {
    for (int64_t done = 0; done < x->needed;) {
        ssize_t count = pread(descriptor, to + done, x->size - done, x->offset + done);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return count ? errno : EIO;
        done += count;
    }
    return 0;
}

static int read_bytes(const source_file *file, const extent *x, uint8_t *to) {
    /* Some file systems accept O_DIRECT and then refuse the read, and all of them refuse to go on
     * from the middle of a block after a short one. */
    int error = file->direct < 0 ? EINVAL : fill(file->direct, x, to);
    if (error != EINVAL) return !error;
    error = fill(file->buffered, x, to);
#ifdef POSIX_FADV_DONTNEED
    posix_fadvise(file->buffered, x->offset, x->size, POSIX_FADV_DONTNEED);
#endif
    return !error;
}

static int64_t nanoseconds(struct timespec t) { return t.tv_sec * 1000000000 + t.tv_nsec; }

static int has_stamp(const source_file *file, stamp expected) {
    struct stat now;
    return !fstat(file->buffered, &now) && now.st_size == expected.size &&
           nanoseconds(now.st_mtim) == expected.mtime_ns && nanoseconds(now.st_ctim) == expected.ctime_ns;
}

#ifdef __linux__
/* Extents may lie on several disks, and one call for all wakes this thread once. Those that it does
 * not mark as read are left to `read_bytes`, as are all where the system has no such calls. */
static void read_at_once(io_queue *queue, const source *s, const read_plan *plan, uint8_t *unit, char *is_read) {
    const extent *each = s->extents + plan->first;
    struct iocb requests[MOST_EXTENTS], *listed[MOST_EXTENTS];
    struct io_event ends[MOST_EXTENTS];
    int64_t bytes = 0;
    for (int64_t i = 0; i < plan->count; bytes += each[i++].size) {
        *(listed[i] = &requests[i]) = (struct iocb){
            .aio_data = i, .aio_fildes = s->files[each[i].file].direct, .aio_offset = each[i].offset,
            .aio_buf = (uintptr_t)(unit + each[i].at), .aio_nbytes = each[i].size,
        };
    }
    if (plan->count == 1 || bytes < LEAST_AT_ONCE || (!*queue && syscall(SYS_io_setup, MOST_EXTENTS, queue))) return;
    for (long left = syscall(SYS_io_submit, *queue, plan->count, listed), count; left > 0; left -= MAX(count, 0)) {
        count = syscall(SYS_io_getevents, *queue, left, left, ends, 0);
        for (long i = 0; i < count; i++) is_read[ends[i].data] = ends[i].res >= each[ends[i].data].needed;
        if (count >= 0 || errno == EINTR) continue;
        close_queue(*queue); /* which waits for the rest */
        *queue = left = 0;
    }
}

void close_queue(io_queue queue) {
    if (queue) syscall(SYS_io_destroy, queue);
}
#else
#define read_at_once(...)
void close_queue(io_queue queue) {}
#endif

/* Returns whether its file is as it was. */
static int note_digest(const source_file *file, stamp expected, extent *x, uint8_t *bytes) {
    if (x->needed < LEAST_CHECKSUMMED) memset(bytes + x->needed, 0, LEAST_CHECKSUMMED - x->needed);
    uint64_t digest = moe_checksum(bytes, MAX(x->needed, LEAST_CHECKSUMMED));
    if (!has_stamp(file, expected)) return 0;
    x->digest = digest;
    __atomic_store_n(&x->has_digest, 1, __ATOMIC_SEQ_CST);
    return 1;
}

int read_unit(io_queue *queue, const source *s, const read_plan *plan, const stamp *stamps, uint8_t *unit) {
    extent *each = s->extents + plan->first;
    char is_read[MOST_EXTENTS] = {0};
    read_at_once(queue, s, plan, unit, is_read);
    for (int64_t i = 0; i < plan->count; i++) {
        const source_file *file = &s->files[each[i].file];
        if (!is_read[i] && !read_bytes(file, &each[i], unit + each[i].at)) return 0;
        int wants_digest = __atomic_load_n(&file->wants_digests, __ATOMIC_RELAXED) && !each[i].has_digest;
        if (wants_digest && !note_digest(file, stamps[i], &each[i], unit + each[i].at)) return 0;
    }
    /* If a file changes after this, whoever checks it will find the digests. */
    for (int64_t i = 0; i < plan->count; i++) {
        int is_checked = i && each[i].file == each[i - 1].file;
        if (!is_checked && !has_stamp(&s->files[each[i].file], stamps[i])) return 0;
    }
    return 1;
}
