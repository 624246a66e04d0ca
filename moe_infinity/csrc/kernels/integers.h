/* The kernels over an instruction set's integer dot products, which quants/dot.h lists. DOT names them. */
#include "quants/tiles.h"

/* The compiler must compute `result`, and may not assume that `input` stays the same. */
#if defined(__x86_64__) && !defined(EMULATE)
#define CONSUME(result, input) __asm__ volatile("" : "+v"(input) : "v"(settled(result)))
#elif defined(__aarch64__)
#define CONSUME(result, input) __asm__ volatile("" : "+w"(input) : "w"(settled(result)))
#else
#define CONSUME(result, input) input = *(volatile ivec *)&result
#endif

/* Nothing but `dot_add`, in enough chains to hide its latency. */
static void keep_busy(const void *context, int64_t begin, int64_t end) {
    enum { CHAINS = 12 };
    ivec acc[CHAINS], quants = (ivec){0} + 1;
    UNROLL for (int i = 0; i < CHAINS; i++) acc[i] = (ivec){0};
    for (int64_t left = (end - begin) * DOTS; left > 0; left -= CHAINS * sizeof(bytes)) {
        UNROLL for (int i = 0; i < CHAINS; i++) {
            acc[i] = dot_add(acc[i], (bytes)quants, (bytes)quants);
            CONSUME(acc[i], quants);
        }
    }
}

#if LANES > 4
#include "flash_shorts.h"
const byte_kernels DOT = {multiply_quants, unpack, interleave, keep_busy, attend_shorts};
#else
const byte_kernels DOT = {multiply_quants, unpack, interleave, keep_busy};
#endif
