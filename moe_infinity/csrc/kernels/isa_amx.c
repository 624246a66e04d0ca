/* The tile kernel for bfloat16, with AMX. A panel of PAIRS is already in the layout that it takes. */
#include "extensions.h"
#if defined(__x86_64__) && EXTENSIONS
TARGET("avx512f,avx512bw,amx-tile,amx-bf16")
#include "avx512.h"

enum { SIDE = 16 }; /* a tile register has so many rows, of so many words */

static const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} ALIGNED shapes = {
    .palette = 1,
    .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
    .rows = {SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE},
};

/* GCC's tile intrinsics do not say which memory they use. */
#define SETTLE_MEMORY() __asm__ volatile("" ::: "memory")

/* Registers 0 to 3 hold the sums of SIDE tokens, 4 their activations, and 6 and 7 weights. `sums`
 * has room for a multiple of SIDE tokens. */
static void tile_pairs(const panel *w, const input *x, int64_t tokens, float *sums, lookahead *ahead) {
    float rows[SIDE][DEPTH] ALIGNED;
    const int64_t stride = BLOCK * sizeof(float);
    uintptr_t all_ahead = ahead->stride * ceil_div(tokens, TILE) * w->depth;
    lookahead lines = {ahead->at, LINE};
    int64_t lines_each = ceil_div(all_ahead, LINE * ceil_div(tokens, SIDE) * (w->depth / SIDE));
    _tile_loadconfig(&shapes);
    for (int64_t first = 0; first < tokens; first += SIDE, sums += SIDE * BLOCK) {
        for (int64_t t = 0; t < SIDE; t++) {
            const uint8_t *from = x[MIN(first + t, tokens - 1)].as[PAIRS] + 2 * w->col;
            for (int64_t k = 0; k < w->depth; k += LANES) store(rows[t] + k, load(from + 4 * k));
        }
        SETTLE_MEMORY();
        _tile_loadd(0, sums, stride);
        _tile_loadd(1, sums + SIDE, stride);
        _tile_loadd(2, sums + 2 * SIDE, stride);
        _tile_loadd(3, sums + 3 * SIDE, stride);
        for (int64_t k = 0; k < w->depth; k += SIDE) {
            const float *words = (const float *)w->words + k * BLOCK;
            _tile_loadd(4, *rows + k, sizeof *rows);
            _tile_loadd(6, words, stride);
            _tile_dpbf16ps(0, 4, 6);
            _tile_loadd(7, words + SIDE, stride);
            _tile_dpbf16ps(1, 4, 7);
            _tile_loadd(6, words + 2 * SIDE, stride);
            _tile_dpbf16ps(2, 4, 6);
            _tile_loadd(7, words + 3 * SIDE, stride);
            _tile_dpbf16ps(3, 4, 7);
            for (int64_t i = 0; i < lines_each; i++) prefetch(&lines);
        }
        _tile_stored(0, sums, stride);
        _tile_stored(1, sums + SIDE, stride);
        _tile_stored(2, sums + 2 * SIDE, stride);
        _tile_stored(3, sums + 3 * SIDE, stride);
        SETTLE_MEMORY();
    }
    _tile_release();
    ahead->at += all_ahead;
}

pair_stream stream_pairs_avx512;
const pair_kernels pairs_amx = {TILE, tile_pairs, stream_pairs_avx512};
#endif
