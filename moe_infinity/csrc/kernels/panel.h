/* Panels: BLOCK rows transposed, so that a token's activations can be broadcast against
 * them. That costs as much as a few tokens, and spares every output a sum across lanes. */

/* What the words of the rows are, and so what the panel gets. */
enum {
    AS_THEY_ARE,
    WIDEN_PAIRS,      /* PAIRS, to floats */
    WIDEN_NEIGHBOURS, /* plain bfloat16, to floats */
};

/* Words [w, w + 4) of LANES rows, of which in[i] has every fourth from the ith, into one vector's
 * place in a panel. */
INLINE void place_quads(int how, const vec in[4], int64_t w, float *restrict to) {
    vec out[4];
    transpose_quads(in, out);
    float *at = to + BLOCK * (how == AS_THEY_ARE ? w : how == WIDEN_PAIRS ? w + (w & -16) : 2 * w);
    UNROLL for (int i = 0; i < 4; i++, at += how == WIDEN_NEIGHBOURS ? 2 * BLOCK : BLOCK) {
        store(at, how == AS_THEY_ARE ? out[i] : first_of_pair((uvec)out[i]));
        if (how != AS_THEY_ARE)
            store(at + (how == WIDEN_PAIRS ? 16 : 1) * BLOCK, second_of_pair((uvec)out[i]));
    }
}

/* So many `words` of each row, a multiple of four. */
INLINE void transpose(int how, const void *rows, int64_t stride, int64_t words, float *restrict to) {
    const uint8_t *p = rows;
    for (int64_t w = 0; w < words; w += 4, p += 16) {
        vec in[4];
        UNROLL for (int i = 0; i < 4; i++) in[i] = gather_quads(p + i * stride, 4 * stride);
        place_quads(how, in, w, to);
    }
}

/* One packed block of each row, unpacked in registers on its way. */
INLINE void transpose_packed(int how, const uint8_t *p, int64_t stride, const uint8_t *table,
                        float *restrict to) {
    UNROLL for (int at = 0; at < BLOCK / 2; at += 16) {
        uvec codes[4];
        UNROLL for (int i = 0; i < 4; i++)
            codes[i] = (uvec)gather_quads(p + BLOCK + at + i * stride, 4 * stride);
        UNROLL for (int half = 0; half < 2; half++) {
            int first = at + half * BLOCK / 2;
            vec pairs[2][4];
            UNROLL for (int i = 0; i < 4; i++) {
                bytes low = (bytes)gather_quads(p + first + i * stride, 4 * stride);
                bytes high = lookup(table, (bytes)(codes[i] >> 4 * half) & 15);
                pairs[0][i] = (vec)zip_low(low, high), pairs[1][i] = (vec)zip_high(low, high);
            }
            UNROLL for (int j = 0; j < 2; j++) place_quads(how, pairs[j], 16 * j + first / 4, to);
        }
    }
}

INLINE void float_tile(int tokens, const panel *w, const input *x, const input *next, float *sums,
                       int64_t stride, lookahead *ahead) {
    const float *from[TILE];
    UNROLL for (int t = 0; t < tokens; t++) from[t] = (const float *)x[t].as[FLOATS] + w->col;
    lookahead own = *ahead;
    for (int part = 0; part < BLOCK; part += WIDE * LANES) {
        vec acc[TILE][WIDE], weights[WIDE];
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int j = 0; j < WIDE; j++)
                acc[t][j] = load(sums + t * stride + part + j * LANES);
        const float *words = (const float *)w->words + part;
        for (int64_t k = 0, depth = w->depth; k < depth;) {
            prefetch_tile(part ? 0 : next, FLOATS, 4 * (w->col + k));
            for (int64_t end = MIN(k + LINE / 4, depth); k < end; k++, words += BLOCK) {
                prefetch(&own);
                UNROLL for (int j = 0; j < WIDE; j++) weights[j] = load(words + j * LANES);
                UNROLL for (int t = 0; t < tokens; t++)
                    UNROLL for (int j = 0; j < WIDE; j++)
                        acc[t][j] = madd(weights[j], splat(from[t][k]), acc[t][j]);
            }
        }
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int j = 0; j < WIDE; j++)
                store(sums + t * stride + part + j * LANES, acc[t][j]);
    }
    *ahead = own;
}

/* The tile kernel for floats, with any distance between two tokens' sums. */
static void multiply_floats(const panel *w, const input *x, int64_t tokens, float *sums,
                            int64_t stride, lookahead *ahead) {
#define FLOAT_TILE(n, first)                                                                       \
    float_tile(n, w, x + first, tile_from(x, first + n, tokens), sums + first * stride, stride, ahead)
    EACH_TILE(tokens, FLOAT_TILE)
}

/* A tile kernel prefetches so many times for each word of depth. */
INLINE int64_t prefetches(int64_t tokens) { return ceil_div(tokens, TILE) * (VECS / WIDE); }

/* The panel for columns [begin, end) of BLOCK rows from `row`. `e` has each GROUP's. */
static void fill_floats(const matrix *m, int64_t row, int64_t begin, int64_t end, exceptions *e,
                        float *words) {
    float rows[LANES][DEPTH + 16] ALIGNED;
    for (int i = 0; i < BLOCK; i += LANES) {
        for (int r = 0; r < LANES; r += GROUP)
            decode_group(m, row + i + r, begin, end, e++, rows[r], DEPTH + 16);
        transpose(AS_THEY_ARE, rows, sizeof *rows, end - begin, words + i);
    }
}

/* The same from bfloat16, for activations in `format`. */
static void fill_pairs(const matrix *m, int64_t row, int64_t begin, int64_t end, exceptions *e,
                       int format, float *words) {
    float rows[LANES][DEPTH + 16] ALIGNED;
    for (int i = 0; i < BLOCK; i += LANES) {
        for (int r = 0; r < LANES; r++)
            encodings[m->encoding].pair(m, MIN(row + i + r, m->rows - 1), begin, end - begin, rows[r]);
        for (int r = 0; r < LANES; r += GROUP)
            patch(PAIRS, e++, begin, end, (uint8_t *)rows[r], sizeof *rows, 4);
        if (format == PAIRS) transpose(AS_THEY_ARE, rows, sizeof *rows, (end - begin) / 2, words + i);
        else transpose(WIDEN_PAIRS, rows, sizeof *rows, (end - begin) / 2, words + i);
    }
}

/* The same with no copy on the way, for a packed matrix that has all of these rows. */
INLINE void fill_packed(const matrix *m, int64_t row, int64_t begin, int64_t end, exceptions *e,
                        int format, float *words) {
    const int64_t stride = m->row_bytes, depth = format == PAIRS ? BLOCK / 2 : BLOCK;
    uint8_t table[16];
    memcpy(table, m->scales, 16);
    for (int i = 0; i < BLOCK; i += LANES) {
        const uint8_t *p = m->data + (row + i) * stride + begin / BLOCK * PACKED_BYTES;
        float *to = words + i;
        for (int64_t col = begin; col < end; col += BLOCK, p += PACKED_BYTES, to += depth * BLOCK)
            transpose_packed(format == PAIRS ? AS_THEY_ARE : WIDEN_PAIRS, p, stride, table, to);
    }
    for (int r = 0; r < BLOCK; r += GROUP)
        patch(format, e++, begin, end, (uint8_t *)(words + r), 4, 4 * BLOCK);
}

/* A transposed matrix lies on its side already: rows [begin, end), at BLOCK outputs from `col`. */
static void fill_transposed(const matrix *m, int64_t col, int64_t begin, int64_t end, float *words) {
    uintptr_t ahead = (uintptr_t)m->data + end * m->row_bytes + col * m->row_bytes / m->cols;
    for (int64_t row = begin; row < end; row += GROUP, words += GROUP * BLOCK) {
        exceptions e = exceptions_of(m, row);
        for (int r = 0; r < GROUP; r++, ahead += m->row_bytes)
            UNROLL for (int i = 0; i < 2; i++) __builtin_prefetch((void *)(ahead + i * LINE), 0, 2);
        decode_group(m, row, col, MIN(col + BLOCK, m->cols), &e, words, BLOCK);
    }
}
