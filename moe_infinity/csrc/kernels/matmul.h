/* One thread's share of a matrix product, by whichever way suits its encoding and its tokens. */

enum {
    MOST_STREAMED = LANES == 16 ? 8 : 2, /* tokens, past which a panel pays */
    MOST_TOKENS = 192, /* that share one panel */
    LEAD = 2048,       /* bytes that prefetching runs ahead of the next GROUP */
    DECODED = 1024,    /* columns of a GROUP that fill half of L1 as floats */
};

INLINE int is_whole(const matrix *m) { return whole_blocks(m) * BLOCK == m->cols; }

static int narrow_format(const matrix *m, int64_t tokens) {
    if (m->transposed) return FLOATS;
    if (has_quants(m->encoding)) return is_super(m->encoding) ? BYTES_256 : is_split(m->encoding) ? SPLIT : BYTES_32;
    return encodings[m->encoding].pair && is_whole(m) && cpu.pairs && tokens > STREAM ? PAIRS : FLOATS;
}

static void stream_pairs(const product *p, int64_t row, int64_t end) {
    const matrix *m = p->weights;
    int64_t each = round_up(ceil_div(m->cols, ceil_div(m->cols, MOST_PAIRED)), BLOCK);
    int64_t stride = ceil_div(GROUP * m->row_bytes, m->cols / 32 * ceil_div(p->tokens, 2));
    paired rows[GROUP];
    quad totals[p->tokens];
    for (; row < end; row += GROUP) {
        exceptions e = exceptions_of(m, row);
        lookahead ahead = {(uintptr_t)m->data + (row + GROUP) * m->row_bytes + LEAD, stride};
        memset(totals, 0, sizeof totals);
        for (int64_t col = 0; col < m->cols; col += each) {
            int64_t n = MIN(each, m->cols - col);
            for (int r = 0; r < GROUP; r++)
                encodings[m->encoding].pair(m, MIN(row + r, m->rows - 1), col, n, rows[r].words);
            patch(PAIRS, &e, col, col + n, (uint8_t *)rows, sizeof *rows, 4);
            cpu.pairs->stream(rows, p->x, p->tokens, col, n, (float *)totals, &ahead);
        }
        for (int64_t t = 0; t < p->tokens; t++) write_group(p, t, row, totals[t]);
    }
}

/* For what has no stream of its own: any encoding and any shape, by way of L1. */
static void stream_decoded(const product *p, int64_t row, int64_t end) {
    const matrix *m = p->weights;
    float rows[GROUP][DECODED] ALIGNED;
    for (; row < end; row += GROUP) {
        vec acc[MOST_STREAMED][GROUP];
        memset(acc, 0, p->tokens * sizeof *acc);
        exceptions e = exceptions_of(m, row);
        lookahead ahead = {(uintptr_t)m->data + (row + GROUP) * m->row_bytes,
                           ceil_div(GROUP * m->row_bytes * LANES, m->cols * p->tokens)};
        for (int64_t col = 0; col < m->cols; col += DECODED) {
            int64_t n = MIN(DECODED, m->cols - col);
            decode_group(m, row, col, col + n, &e, *rows, DECODED);
            for (int64_t t = 0; t < p->tokens; t++) {
                vec own[GROUP];
                UNROLL for (int r = 0; r < GROUP; r++) own[r] = acc[t][r];
                for (int64_t i = 0; i < n; i += LANES) {
                    vec x = load_up_to((const float *)p->x[t].as[FLOATS] + col + i, n - i);
                    prefetch(&ahead);
                    UNROLL for (int r = 0; r < GROUP; r++) own[r] = madd(load(rows[r] + i), x, own[r]);
                }
                UNROLL for (int r = 0; r < GROUP; r++) acc[t][r] = own[r];
            }
        }
        for (int64_t t = 0; t < p->tokens; t++)
            write_group(p, t, row, sums(acc[t][0], acc[t][1], acc[t][2], acc[t][3]));
    }
}

static void decode_quant_row(const matrix *one, float *to) {
    unpacked rows[STRIP / LANES];
    vec columns[32];
    for (int64_t col = 0; col < one->cols; col += 32) {
        if (col % SUPER == 0) cpu.bytes->unpack(one, 0, col, rows);
        widen_quants(one->encoding, rows, col % SUPER, col % SUPER + 32, (float *)columns, LANES);
        for (int i = 0; i < 32; i++) to[col + i] = columns[i][0];
    }
}

static void decode_row(const matrix *m, int64_t row, float *to) {
    float rows[GROUP][DECODED] ALIGNED;
    matrix one = *m;
    one.data += row * m->row_bytes, one.rows = 1;
    if (has_quants(m->encoding)) return decode_quant_row(&one, to);
    for (int64_t col = 0; col < m->cols; col += DECODED) {
        int64_t n = MIN(DECODED, m->cols - col);
        decode_group(&one, 0, col, col + n, &(exceptions){0}, *rows, DECODED);
        memcpy(to + col, *rows, n * sizeof(float));
    }
}

/* Up to SUPER columns of BLOCK rows. Strips that the matrix lacks repeat its first. */
static void unpack_rows(const matrix *m, int64_t row, int64_t col, unpacked *to) {
    for (int r = 0; r < BLOCK; r += STRIP) cpu.bytes->unpack(m, row + r < m->rows ? row + r : row, col, to + r / LANES);
}

/* The panel of up to BLOCK columns of those, from `col`. */
static panel widen_rows(const matrix *m, const unpacked *rows, int64_t col, float *words) {
    int64_t n = MIN(BLOCK, m->cols - col);
    for (int i = 0; i < VECS; i++)
        widen_quants(m->encoding, rows + i, col % SUPER, col % SUPER + n, words + i * LANES, BLOCK);
    return (panel){words, col, n};
}

/* Float32 arithmetic on quants: as `multiply_rows`. */
static void multiply_quant_rows(const matrix *m, int64_t row, const input *x, int64_t tokens, float *sums,
                                lookahead *ahead) {
    unpacked rows[VECS];
    float words[BLOCK * BLOCK] ALIGNED;
    for (int64_t col = 0; col < m->cols; col += BLOCK) {
        if (col % SUPER == 0) unpack_rows(m, row, col, rows);
        panel w = widen_rows(m, rows, col, words);
        multiply_floats(&w, x, tokens, sums, BLOCK, ahead);
    }
}

/* And as `multiply_columns`. */
static void multiply_quant_columns(const matrix *m, int64_t begin, int64_t end, const input *x, int64_t tokens,
                                   float *sums) {
    unpacked rows[VECS];
    float by_column[BLOCK * BLOCK] ALIGNED = {0}, words[BLOCK * BLOCK] ALIGNED;
    for (int64_t row = 0; row < m->rows; row += BLOCK) {
        for (int64_t col = begin; col < end; col += BLOCK) {
            if (col == begin || col % SUPER == 0) unpack_rows(m, row, col / SUPER * SUPER, rows);
            widen_rows(m, rows, col, by_column);
            for (int i = 0; i < BLOCK; i += LANES)
                transpose(AS_THEY_ARE, by_column + i * BLOCK, 4 * BLOCK, BLOCK, words + i);
            multiply_floats(&(panel){words, row, MIN(BLOCK, m->rows - row)}, x, tokens, sums + (col - begin) * tokens,
                            BLOCK, &(lookahead){(uintptr_t)words, 0});
        }
    }
}

/* Add all columns of BLOCK rows to the sums of so many tokens. */
static void multiply_rows(const product *p, int64_t row, const input *x, int64_t tokens, float *sums,
                          int is_last) {
    const matrix *m = p->weights;
    const encoding *how = &encodings[m->encoding];
    float words[DEPTH * BLOCK] ALIGNED;
    exceptions e[BLOCK / GROUP];
    for (int g = 0; g < BLOCK / GROUP; g++) e[g] = exceptions_of(m, row + g * GROUP);
    int is_packed = m->encoding == PACKED && row + BLOCK <= m->rows;
    int64_t in_word = p->format == PAIRS ? 2 : 1;
    int64_t steps = ceil_div(m->cols, in_word) * prefetches(tokens);
    lookahead ahead = {(uintptr_t)m->data + (row + BLOCK) * m->row_bytes,
                       is_last * MIN(2 * LINE, ceil_div(BLOCK * m->row_bytes, steps))};
    if (has_quants(m->encoding)) return multiply_quant_rows(m, row, x, tokens, sums, &ahead);
    for (int64_t col = 0, end; col < m->cols; col = end) {
        end = MIN(col + DEPTH * in_word, m->cols);
        panel w = {words, col, (end - col) / in_word};
        if (is_packed && p->format == PAIRS) fill_packed(m, row, col, end, e, PAIRS, words);
        else if (is_packed) fill_packed(m, row, col, end, e, FLOATS, words);
        else if (how->pair && is_whole(m)) fill_pairs(m, row, col, end, e, p->format, words);
        else fill_floats(m, row, col, end, e, words);
        if (p->format == FLOATS) multiply_floats(&w, x, tokens, sums, BLOCK, &ahead);
        else cpu.pairs->tile(&w, x, tokens, sums, &ahead);
    }
}

/* The same for several BLOCKs of a transposed matrix's outputs, whose sums follow one another. */
static void multiply_columns(const matrix *m, int64_t begin, int64_t end, const input *x,
                             int64_t tokens, float *sums) {
    if (has_quants(m->encoding)) return multiply_quant_columns(m, begin, end, x, tokens, sums);
    float words[DEPTH * BLOCK] ALIGNED;
    int64_t depth = tokens <= MOST_STREAMED ? 4 * GROUP : DEPTH;
    for (int64_t row = 0; row < m->rows; row += depth) {
        panel w = {words, .col = row, .depth = MIN(depth, m->rows - row)};
        for (int64_t col = begin; col < end; col += BLOCK) {
            fill_transposed(m, col, row, row + w.depth, words);
            multiply_floats(&w, x, tokens, sums + (col - begin) * tokens, BLOCK,
                            &(lookahead){(uintptr_t)words, 0});
        }
    }
}

static void multiply_panels(const product *p, int64_t begin, int64_t end) {
    float sums[MOST_TOKENS * BLOCK] ALIGNED;
    int64_t each = round_up(ceil_div(p->tokens, ceil_div(p->tokens, MOST_TOKENS)), TILE);
    int64_t width = p->weights->transposed ? MOST_TOKENS / each * BLOCK : BLOCK;
    /* Panels read across their rows, which memory is slow at. Later rows are prefetched in time. */
    const matrix *m = p->weights;
    for (int64_t i = 0; i < BLOCK * m->row_bytes && !m->transposed; i += LINE)
        __builtin_prefetch((const void *)((uintptr_t)m->data + begin * m->row_bytes + i), 0, 2);
    for (int64_t at = begin; at < end; at += width) {
        for (int64_t first = 0; first < p->tokens; first += each) {
            int64_t tokens = MIN(each, p->tokens - first), last = MIN(at + width, end);
            memset(sums, 0, tokens * round_up(last - at, BLOCK) * sizeof(float));
            if (p->weights->transposed) multiply_columns(p->weights, at, last, p->x + first, tokens, sums);
            else multiply_rows(p, at, p->x + first, tokens, sums, first + tokens == p->tokens);
            const float *from = sums;
            for (int64_t n = at; n < last; n += BLOCK) {
                for (int64_t t = first; t < first + tokens; t++, from += BLOCK) {
                    float *y = memcpy(p->y[t] + (p->column + n), from, 4 * MIN(BLOCK, last - n));
                    if (p->bias) add_scaled(y, p->bias + p->column + n, 1, MIN(BLOCK, last - n));
                }
            }
        }
    }
}

static void multiply(const product *p, int64_t begin, int64_t end) {
    const matrix *m = p->weights;
    const encoding *how = &encodings[m->encoding];
    if (p->format > PAIRS) {
        cpu.bytes->multiply(p, begin, end);
    } else if (p->format == PAIRS) {
        (p->tokens > cpu.pairs->most_streamed ? multiply_panels : stream_pairs)(p, begin, end);
    } else if (m->transposed || p->tokens > MOST_STREAMED || has_quants(m->encoding)) {
        multiply_panels(p, begin, end);
    } else {
        int64_t streamed = how->stream && is_whole(m) ? end - (end - begin) % GROUP : begin;
        if (begin < streamed) how->stream(p, begin, streamed);
        if (streamed < end) stream_decoded(p, streamed, end);
    }
}
