/* Several tokens times an integer encoding. SUPER columns of a few rows are unpacked into L1, and
 * each token's activations are broadcast against them. */
#include "few_tokens.h"
#include "unpack.h"

enum {
    PANEL_VECS = MAX(2, STRIP_VECS),
    PANEL_ROWS = PANEL_VECS * LANES,
    QUANT_TILE = LANES == 8 ? 4 : 6,  /* tokens, by two vectors of rows: what the registers hold */
    SHARING = 132,                   /* tokens that share one unpacking, whose activations L2 holds */
};

typedef struct {
    read_ahead stream;
    int64_t lines; /* for each group of each tile */
} paced;

/* Each line twice, as a `read_ahead` repeats. */
INLINE void prefetch_later(paced *ahead) {
    read_ahead *s = &ahead->stream;
    for (int64_t i = 0; i < ahead->lines && s->at < s->end; i++, s->at += LINE)
        __builtin_prefetch((const void *)s->at), __builtin_prefetch((const void *)(s->at - QUANT_LEAD));
}

#define EACH_IN_TILE UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int j = 0; j < 2; j++)

/* One group's products are added to `totals`, times its scales if they are integers. */
INLINE void add_group(summing how, int tokens, const unpacked *w, const token_block *const *x, uint64_t g,
                      ivec totals[][2]) {
    ivec sums[QUANT_TILE][2];
    UNROLL for (int k = 0; k < how.group / 4; k++) {
        const uint64_t at = g * how.group / 4 + k;
        bytes quants[2] = {w[0].quants[at], w[1].quants[at]};
        EACH_IN_TILE {
            ivec own = dot_step(how, k % how.steps ? sums[t][j] : (ivec){0}, quants[j], x[t]->quants + 4 * at);
            if ((k + 1) % how.steps) sums[t][j] = settled(own);
            else if (how.is_super) totals[t][j] = settled(add_times(totals[t][j], own, w[j].small_scales[g]));
            else totals[t][j] = settled(add_whole(totals[t][j], own));
        }
    }
}

INLINE void quant_tile(summing how, int tokens, const unpacked *w, int64_t groups, const token_block *const *all,
                       int64_t index, vec (*restrict y)[PANEL_VECS], paced *ahead) {
    const token_block *x[QUANT_TILE];
    ivec totals[QUANT_TILE][2];
    UNROLL for (int t = 0; t < tokens; t++) x[t] = all[t] + index;
    EACH_IN_TILE totals[t][j] = (ivec){0};
    _Pragma("GCC unroll 1") for (int64_t g = 0; g < groups; g++) {
        prefetch_later(ahead);
        add_group(how, tokens, w, x, g, totals);
        if (how.is_super) continue;
        EACH_IN_TILE {
            y[t][j] = add_small(how, y[t][j], totals[t][j], w[j].scales[g], w[j].offsets[g], x[t], g);
            totals[t][j] = (ivec){0};
        }
    }
    if (!how.is_super) return;
    EACH_IN_TILE {
        ivec mins = {0};
        UNROLL for (int pair = 0; pair < SUPER / 2 / how.group; pair++)
            mins = dot_shorts(mins, w[j].mins[pair], sums_of_two(how, x[t], pair));
        y[t][j] = add_super(how, y[t][j], totals[t][j], mins, w[j].d, w[j].d_min, x[t]);
    }
}

/* n columns of a panel, which are those of each token's block `index`. */
typedef void quant_tiles(const unpacked *w, int64_t n, const token_block *const *x, int64_t index, int64_t tokens,
                         vec (*y)[PANEL_VECS], paced *ahead);

#define QUANT_TILES(name)                                                                          \
    static void tiles_like_##name(const unpacked *w, int64_t n, const token_block *const *x, int64_t index, \
                                  int64_t tokens, vec(*y)[PANEL_VECS], paced *ahead) {       \
        const summing how = summing_of(name);                                                      \
        paced own = *ahead;                                                                       \
        for (int j = 0; j < PANEL_VECS; j += 2) EACH_TILE_OF(QUANT_TILE, tokens, ONE_QUANT_TILE)   \
        *ahead = own;                                                                              \
    }
#define ONE_QUANT_TILE(count, first)                                                               \
    quant_tile(how, count, w + j, n / how.group, x + first, index, (void *)(y[first] + j), &own)

/* One encoding for each way of summing. The first that matches serves, so only those are compiled. */
#define EACH_SUMMING(f) f(Q4_K) f(Q5_K) f(IQ2_XXS) f(IQ4_XS) f(Q2_K) f(Q6_K) f(IQ2_XS) f(Q4_0) f(MXFP4) f(NVFP4) f(Q8_0)
EACH_SUMMING(QUANT_TILES)

INLINE int sum_alike(int64_t one, int64_t other) {
    summing a = summing_of(one), b = summing_of(other);
    return a.is_super == b.is_super && a.group == b.group && a.steps == b.steps && a.is_signed == b.is_signed;
}

static quant_tiles *tiles_for(int64_t encoding) {
#define IF_ALIKE(name) if (sum_alike(encoding, name)) return tiles_like_##name;
    EACH_SUMMING(IF_ALIKE)
    abort();
}

/* So many tokens from `first`. */
static void multiply_some(const product *p, int64_t first, int64_t tokens, int has_rests, int64_t begin, int64_t end) {
    const matrix *m = p->weights;
    const int64_t count = tokens << has_rests, panel_bytes = PANEL_ROWS * m->row_bytes;
    const token_block *x[SHARING];
    for (int64_t t = 0; t < count; t++) x[t] = blocks_of(p, first, tokens, t);
    quant_tiles *tiles = tiles_for(m->encoding);
    /* With up to 8 tokens, unpacking takes much of the time, and must keep memory busy too. */
    int unpacking_reads = count <= 8;
    int64_t chances = SUPER / layouts[m->encoding].group * ceil_div(count, QUANT_TILE) * (PANEL_VECS / 2);
    int64_t later = PANEL_ROWS / STRIP * left_to_prefetch(m->encoding, m->interleaved || !unpacking_reads);
    paced ahead = {read_rows(m, begin, panel_bytes, 1), ceil_div(later, LINE * chances)};
    const uintptr_t all = ahead.stream.end;
    unpacked w[PANEL_VECS];
    vec y[SHARING][PANEL_VECS];
    for (int64_t row = begin; row < end; row += PANEL_ROWS) {
        memset(y, 0, count * sizeof *y);
        ahead.stream.at = (uintptr_t)m->data + row * m->row_bytes + panel_bytes;
        ahead.stream.end = MIN(all, ahead.stream.at + panel_bytes);
        for (int64_t col = 0, t = 0; col < m->cols; col += SUPER) {
            /* Outputs lie far apart, and each would wait for its line. */
            for (; t < tokens && t * m->cols < tokens * (col + SUPER); t++)
                UNROLL for (int i = 0; i < PANEL_ROWS; i += LINE / 4)
                    __builtin_prefetch(p->y[first + t] + p->column + row + i, 1, 2);
            for (int r = 0; r < PANEL_ROWS; r += STRIP)
                unpackers[m->encoding](m, row + r < end ? row + r : row, col, w + r / LANES,
                                       unpacking_reads ? &ahead.stream : &(read_ahead){0});
            tiles(w, MIN(SUPER, m->cols - col), x, col / SUPER, count, y, &ahead);
        }
        for (int64_t t = 0; t < tokens; t++) {
            for (int j = 0; has_rests && j < PANEL_VECS; j++) y[t][j] += y[tokens + t][j];
            write_outputs(p, first + t, row, y[t], MIN(PANEL_ROWS, end - row));
        }
    }
}

static void multiply_quants(const product *p, int64_t begin, int64_t end) {
    int has_rests = takes_rest(p->weights);
    if (p->tokens << has_rests <= most_few(p->weights->encoding)) return multiply_few(p, begin, end);
    int64_t each = round_up(ceil_div(p->tokens, ceil_div(p->tokens, SHARING >> has_rests)), QUANT_TILE >> has_rests);
    for (int64_t first = 0; first < p->tokens; first += each)
        multiply_some(p, first, MIN(each, p->tokens - first), has_rests, begin, end);
}
