/* The kernels for bfloat16, with AVX-512's dot product of pairs. */
#include "extensions.h"
#if defined(__x86_64__) && EXTENSIONS
TARGET("avx512f,avx512bw,avx512bf16")
#include "avx512.h"

INLINE void pair_tile(int tokens, const panel *w, const input *x, const input *next, float *sums,
                      lookahead *ahead) {
    const uint8_t *from[TILE];
    vec acc[TILE][WIDE], weights[WIDE];
    UNROLL for (int t = 0; t < tokens; t++) {
        from[t] = x[t].as[PAIRS] + 2 * w->col;
        UNROLL for (int j = 0; j < WIDE; j++) acc[t][j] = load(sums + t * BLOCK + j * LANES);
    }
    lookahead own = *ahead;
    const float *words = w->words;
    for (int64_t k = 0, depth = w->depth; k < depth; k++, words += BLOCK) {
        prefetch(&own);
        if (k % (LINE / 4) == 0) prefetch_tile(next, PAIRS, 2 * w->col + 4 * k);
        UNROLL for (int j = 0; j < WIDE; j++) weights[j] = load(words + j * LANES);
        UNROLL for (int t = 0; t < tokens; t++) {
            __m512bh pair = (__m512bh)splat_word(from[t] + 4 * k);
            UNROLL for (int j = 0; j < WIDE; j++)
                acc[t][j] = _mm512_dpbf16_ps(acc[t][j], (__m512bh)weights[j], pair);
        }
    }
    *ahead = own;
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int j = 0; j < WIDE; j++) store(sums + t * BLOCK + j * LANES, acc[t][j]);
}

static void tile_pairs(const panel *w, const input *x, int64_t tokens, float *sums, lookahead *ahead) {
#define PAIR_TILE(n, first)                                                                        \
    pair_tile(n, w, x + first, tile_from(x, first + n, tokens), sums + first * BLOCK, ahead)
    EACH_TILE(tokens, PAIR_TILE)
}

INLINE void pair_rows(int tokens, const paired *rows, const input *x, int64_t col, int64_t n, float *y,
                      lookahead *ahead) {
    const float *from[TILE];
    vec acc[TILE][GROUP], weights[GROUP];
    UNROLL for (int t = 0; t < tokens; t++) {
        from[t] = (const float *)x[t].as[PAIRS] + col / 2;
        UNROLL for (int r = 0; r < GROUP; r++) acc[t][r] = (vec){0};
    }
    lookahead own = *ahead;
    for (int64_t i = 0; i < n / 2; i += LANES) {
        UNROLL for (int r = 0; r < GROUP; r++) weights[r] = load(rows[r].words + i);
        UNROLL for (int t = 0; t < tokens; t++) {
            __m512bh pairs = (__m512bh)load(from[t] + i);
            if (t % 2 == 0) prefetch(&own);
            UNROLL for (int r = 0; r < GROUP; r++)
                acc[t][r] = _mm512_dpbf16_ps(acc[t][r], (__m512bh)weights[r], pairs);
        }
    }
    *ahead = own;
    UNROLL for (int t = 0; t < tokens; t++) {
        quad totals = sums(acc[t][0], acc[t][1], acc[t][2], acc[t][3]);
        for (int r = 0; r < GROUP; r++) y[t * GROUP + r] += totals[r];
    }
}

void stream_pairs_avx512(const paired *rows, const input *x, int64_t tokens, int64_t col, int64_t n,
                         float *y, lookahead *ahead) {
#define PAIR_ROWS(count, first) pair_rows(count, rows, x + first, col, n, y + first * GROUP, ahead)
    EACH_TILE(tokens, PAIR_ROWS)
}

const pair_kernels pairs_avx512 = {64, tile_pairs, stream_pairs_avx512};
#endif
