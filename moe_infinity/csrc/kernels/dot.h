/* Unsigned quants times signed bytes, written once over these primitives:
 *
 *   dot_add(sums, quants, x)  adds four products to each word, in a form of its own
 *   dot_words(sums)           makes them int32
 *   HALF_SUMS                 is 1 if that form is two int16, which can overflow
 *   TOP_QUANT                 is the largest quant that `dot_add` takes
 *   TILE_QUANT                is the largest for which a tile is faster than float32
 *   DOT                       names the result */

INLINE ivec dot_once(int halved, bytes quants, bytes x) {
    if (!halved) return dot_words(dot_add((ivec){0}, quants, x));
    ivec upper = dot_words(dot_add((ivec){0}, (bytes)((halves)quants >> 1) & 127, x));
    return upper + upper + dot_words(dot_add((ivec){0}, quants & 1, x));
}

INLINE void stream_bytes_as(int group, int halved, const unpacked *rows, const uint8_t *x,
                            int64_t cols, int64_t col, int64_t n, float *y, lookahead *ahead) {
    const float *x_scales = (const float *)(x + cols) + col / group;
    const float *x_sums = (const float *)(x + sums_at(cols)) + col / group;
    float scales[GROUP][MOST_UNPACKED / 16 + 16] ALIGNED;
    vec acc[GROUP] = {{0}};
    ivec lane;
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    for (int g = 0; g < n / group; g += LANES) {
        ivec inside = lane < (int)(n / group - g);
        UNROLL for (int r = 0; r < GROUP; r++) {
            store(scales[r] + g, (vec)(inside & (ivec)load(rows[r].scales + g)) * load(x_scales + g));
            acc[r] = madd((vec)(inside & (ivec)load(rows[r].offsets + g)), load(x_sums + g), acc[r]);
        }
    }
    lookahead own = *ahead;
    x += col;
    for (uint64_t i = 0; i < (uint64_t)n; i += sizeof(bytes)) {
        UNROLL for (int r = 0; r < GROUP; r++) {
            if (r % 2) prefetch(&own);
            ivec products = dot_once(halved, (bytes)load(rows[r].quants + i), (bytes)load(x + i));
            acc[r] = madd(to_float(products), spread(scales[r] + i / group, group), acc[r]);
        }
    }
    *ahead = own;
    quad totals = sums(acc[0], acc[1], acc[2], acc[3]);
    for (int r = 0; r < GROUP; r++) y[r] += totals[r];
}

static void stream_bytes(const unpacked *rows, int format, int top_quant, const uint8_t *x,
                         int64_t cols, int64_t col, int64_t n, float *y, lookahead *ahead) {
    if (format == BYTES_16) stream_bytes_as(16, 0, rows, x, cols, col, n, y, ahead);
    else if (top_quant > TOP_QUANT) stream_bytes_as(32, 1, rows, x, cols, col, n, y, ahead);
    else stream_bytes_as(32, 0, rows, x, cols, col, n, y, ahead);
}

/* Integer sums stay in registers for `steps` words, and then join the float sums in memory. */
INLINE void byte_tile(int tokens, int group, int steps, const panel *w, const input *x, float *sums,
                      lookahead *ahead) {
    const uint8_t *from[TILE];
    UNROLL for (int t = 0; t < tokens; t++) from[t] = x[t].as[w->format];
    lookahead own = *ahead;
    const int64_t first = w->col, depth = w->depth, scales_at = w->cols, totals_at = sums_at(w->cols);
    for (int part = 0; part < BLOCK; part += WIDE * LANES) {
        const float *words = (const float *)w->words + part;
        for (uint64_t k = 0; k < (uint64_t)depth; k += steps) {
            ivec acc[TILE][WIDE];
            UNROLL for (int t = 0; t < tokens; t++)
                UNROLL for (int j = 0; j < WIDE; j++) acc[t][j] = (ivec){0};
            _Pragma("GCC unroll 1") for (int s = 0; s < steps; s++, words += BLOCK) {
                bytes quants[WIDE];
                prefetch(&own);
                UNROLL for (int j = 0; j < WIDE; j++) quants[j] = (bytes)load(words + j * LANES);
                UNROLL for (int t = 0; t < tokens; t++) {
                    bytes four = (bytes)splat_word(from[t] + first + 4 * (k + s));
                    UNROLL for (int j = 0; j < WIDE; j++) acc[t][j] = dot_add(acc[t][j], quants[j], four);
                }
            }
            const float *scales = (const float *)w->scales + 4 * k / group * BLOCK + part;
            int64_t g = (first + 4 * k) / group;
            UNROLL for (int t = 0; t < tokens; t++) {
                vec scale = splat(float_at(F32, from[t] + scales_at, g));
                vec total = splat(float_at(F32, from[t] + totals_at, g));
                UNROLL for (int j = 0; j < WIDE; j++) {
                    float *to = sums + t * BLOCK + part + j * LANES;
                    vec sum = load(to), both = scale * load(scales + j * LANES);
                    if (4 * k % group == 0)
                        sum = madd(total, load(scales + DEPTH / 4 * BLOCK + j * LANES), sum);
                    store(to, madd(to_float(dot_words(acc[t][j])), both, sum));
                }
            }
        }
    }
    *ahead = own;
}

static void tile_bytes(const panel *w, const input *x, int64_t tokens, float *sums, lookahead *ahead) {
#define BYTE_TILE(n, first, group, steps)                                                          \
    byte_tile(n, group, steps, w, x + first, sums + first * BLOCK, ahead)
#define SMALL_GROUPS(n, first) BYTE_TILE(n, first, 16, 4)
#define HALF_GROUPS(n, first) BYTE_TILE(n, first, 32, 4)
#define WHOLE_GROUPS(n, first) BYTE_TILE(n, first, 32, 8)
    if (w->format == BYTES_16) EACH_TILE(tokens, SMALL_GROUPS)
    else if (HALF_SUMS && w->top_quant > 16) EACH_TILE(tokens, HALF_GROUPS)
    else EACH_TILE(tokens, WHOLE_GROUPS)
}

#include "dot_one.h"

const byte_kernels DOT = {TILE_QUANT, tile_bytes, stream_bytes, stream_one};
