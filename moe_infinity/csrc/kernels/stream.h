/* Float weights times a few tokens. Memory is the limit, so weights go straight from it into the
 * multiply, and an output is one chain of multiply-adds for each lane, in column order. */

enum {
    STREAM = LANES == 16 ? 4 : 2, /* tokens at a time: what the registers hold */
    FLOAT_LEAD = 4096,            /* bytes that prefetching runs ahead of the next GROUP */
};

INLINE void stream_group(int encoding, int tokens, const product *p, int64_t first, const matrix *m,
                         int64_t row, lookahead *shared) {
    vec acc[4][GROUP] = {{{0}}};
    const float *x[4];
    UNROLL for (int t = 0; t < tokens; t++) x[t] = (const float *)p->x[first + t].as[FLOATS];
    exceptions e = encoding == PACKED ? exceptions_of(m, row) : (exceptions){0};
    int64_t exception = next_exception(&e);
    lookahead ahead = *shared;
    for (int64_t col = 0; col < m->cols; col += BLOCK) {
        /* Into L2. Into L1 costs a Zen 4 a third of its bandwidth, and as non-temporal data an Ice
         * Lake up to half. */
        UNROLL for (int i = 0; i < GROUP * block_bytes(encoding); i += LINE) prefetch(&ahead);
        if (__builtin_expect(exception < col + BLOCK, 0)) {
            float w[GROUP][BLOCK] ALIGNED;
            for (int r = 0; r < GROUP; r++) decode_as(encoding, m, row + r, col, BLOCK, w[r]);
            patch(FLOATS, &e, col, col + BLOCK, (uint8_t *)w, sizeof *w, 4);
            exception = next_exception(&e);
            for (int j = 0; j < BLOCK; j += LANES)
                UNROLL for (int r = 0; r < GROUP; r++)
                    UNROLL for (int t = 0; t < tokens; t++)
                        acc[t][r] = madd(load(w[r] + j), load(x[t] + col + j), acc[t][r]);
            continue;
        }
        UNROLL for (int r = 0; r < GROUP; r++) {
            vec w[VECS];
            decode_block(encoding, m, row + r, col, w);
            UNROLL for (int j = 0; j < VECS; j++)
                UNROLL for (int t = 0; t < tokens; t++)
                    acc[t][r] = madd(w[j], load(x[t] + col + j * LANES), acc[t][r]);
        }
    }
    *shared = ahead;
    UNROLL for (int t = 0; t < tokens; t++)
        write_group(p, first + t, row, sums(acc[t][0], acc[t][1], acc[t][2], acc[t][3]));
}

/* Whole GROUPs of rows, of whole blocks. */
INLINE void stream_as(int encoding, const product *p, int64_t row, int64_t end) {
    const matrix m = *p->weights; /* a copy that no store can alias */
    int64_t passes = ceil_div(p->tokens, STREAM), each = ceil_div(p->tokens, passes);
    for (; row < end; row += GROUP) {
        /* The passes share the prefetching, so that memory is busy throughout. */
        lookahead ahead = {(uintptr_t)m.data + (row + GROUP) * m.row_bytes + FLOAT_LEAD,
                           ceil_div(LINE, passes)};
        for (int64_t first = 0; first < p->tokens; first += each) {
            int64_t count = MIN(each, p->tokens - first);
            if (count == 1) stream_group(encoding, 1, p, first, &m, row, &ahead);
            else if (count == 2 || STREAM == 2) stream_group(encoding, 2, p, first, &m, row, &ahead);
            else if (count == 3) stream_group(encoding, 3, p, first, &m, row, &ahead);
            else stream_group(encoding, 4, p, first, &m, row, &ahead);
        }
    }
}
