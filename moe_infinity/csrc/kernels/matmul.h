/* One thread's share of a matrix product, by whichever way suits its encoding and its tokens. */

enum {
    MOST_STREAMED = LANES == 16 ? 8 : 2, /* tokens, past which a panel pays */
    MOST_STREAMED_QUANTS = 5,
    MOST_TOKENS = 192, /* that share one panel */
    LEAD = 2048,       /* bytes that prefetching runs ahead of the next GROUP */
    DECODED = 1024,    /* columns of a GROUP that fill half of L1 as floats */
};

INLINE int is_whole(const matrix *m) { return whole_blocks(m) * BLOCK == m->cols; }

static int narrow_format(const matrix *m, int64_t tokens) {
    const encoding *how = &encodings[m->encoding];
    if (m->transposed || !is_whole(m)) return FLOATS;
    if (how->unpack && (tokens <= MOST_STREAMED || how->top_quant <= cpu.bytes->top_quant))
        return how->format;
    return how->pair && cpu.pairs && tokens > STREAM ? PAIRS : FLOATS;
}

static void stream_quants(const product *p, int64_t row, int64_t end) {
    const matrix *m = p->weights;
    const encoding *how = &encodings[m->encoding];
    int64_t each = round_up(ceil_div(m->cols, ceil_div(m->cols, MOST_UNPACKED)), 4 * BLOCK);
    /* Memory is kept busy throughout: a few lines are asked for before each row is unpacked, and
     * the rest while the rows are multiplied. */
    int64_t early = each * m->row_bytes / m->cols / (3 * LINE), chunks = ceil_div(m->cols, each);
    int64_t later = GROUP * (m->row_bytes - chunks * early * LINE);
    int64_t stride = ceil_div(later, m->cols / sizeof(bytes) * p->tokens * GROUP / 2);
    int64_t scale_bytes = m->encoding >= Q8_0 ? 0 : m->cols / (m->encoding == MXFP4 ? 32 : 16);
    unpacked rows[GROUP];
    for (; row < end; row += GROUP) {
        quad totals[2 * MOST_STREAMED + MOST_STREAMED_QUANTS];
        for (int64_t t = 0; t < p->tokens; t++) totals[t] = (quad){0};
        lookahead ahead = {(uintptr_t)m->data + (row + GROUP) * m->row_bytes + LEAD};
        for (int64_t i = 0; i < GROUP * scale_bytes; i += LINE)
            __builtin_prefetch((const void *)((uintptr_t)m->scales + (row + 2 * GROUP) * scale_bytes + i));
        for (int64_t col = 0; col < m->cols; col += each) {
            int64_t n = MIN(each, m->cols - col);
            ahead.stride = LINE;
            for (int r = 0; r < GROUP; r++) {
                for (int64_t i = 0; i < early; i++) prefetch(&ahead);
                how->unpack(m, MIN(row + r, m->rows - 1), col, n, &rows[r]);
            }
            ahead.stride = stride;
            for (int64_t t = 0; t < p->tokens; t++)
                cpu.bytes->stream(rows, p->format, how->top_quant, p->x[t].as[p->format], m->cols,
                                  col, n, (float *)&totals[t], &ahead);
        }
        for (int64_t t = 0; t < p->tokens; t++) write_group(p, t, row, totals[t]);
    }
}

static void stream_pairs(const product *p, int64_t row, int64_t end) {
    const matrix *m = p->weights;
    int64_t each = round_up(ceil_div(m->cols, ceil_div(m->cols, MOST_UNPACKED)), BLOCK);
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

static void decode_row(const matrix *m, int64_t row, float *to) {
    float rows[GROUP][DECODED] ALIGNED;
    matrix one = *m;
    one.data += row * m->row_bytes, one.rows = 1;
    for (int64_t col = 0; col < m->cols; col += DECODED) {
        int64_t n = MIN(DECODED, m->cols - col);
        decode_group(&one, 0, col, col + n, &(exceptions){0}, *rows, DECODED);
        memcpy(to + col, *rows, n * sizeof(float));
    }
}

/* Quants are transposed as bytes, which takes a quarter of the shuffles, and widened afterwards. */
static void multiply_widened(const matrix *m, int64_t row, int64_t begin, int64_t end,
                             const input *x, int64_t tokens, float *sums, lookahead *ahead) {
    float quants[DEPTH * BLOCK] ALIGNED, scales[DEPTH / 2 * BLOCK] ALIGNED, words[BLOCK * BLOCK] ALIGNED;
    int64_t words_in_group = group_of(encodings[m->encoding].format) / 4;
    fill_quants(m, row, begin, end, quants, scales);
    for (int64_t col = 0; col < end - begin; col += BLOCK) {
        for (int64_t k = 0; k < BLOCK / 4; k += 4) {
            const float *own = scales + (col / 4 + k) / words_in_group * BLOCK;
            for (int i = 0; i < BLOCK; i += LANES) {
                vec scale = load(own + i), offset = load(own + DEPTH / 4 * BLOCK + i);
                UNROLL for (int j = 0; j < 16; j++) {
                    uvec four = (uvec)load(quants + (col / 4 + k + j / 4) * BLOCK + i);
                    vec quant = to_float((ivec)(four >> j % 4 * 8 & 255));
                    store(words + (4 * k + j) * BLOCK + i, madd(quant, scale, offset));
                }
            }
        }
        multiply_floats(&(panel){words, .col = begin + col, .depth = BLOCK}, x, tokens, sums, BLOCK, ahead);
    }
}

/* Add all columns of BLOCK rows to the sums of so many tokens. */
static void multiply_rows(const product *p, int64_t row, const input *x, int64_t tokens, float *sums,
                          int is_last) {
    const matrix *m = p->weights;
    const encoding *how = &encodings[m->encoding];
    float words[DEPTH * BLOCK] ALIGNED, scales[DEPTH / 2 * BLOCK] ALIGNED;
    exceptions e[BLOCK / GROUP];
    for (int g = 0; g < BLOCK / GROUP; g++) e[g] = exceptions_of(m, row + g * GROUP);
    int is_packed = m->encoding == PACKED && row + BLOCK <= m->rows;
    int64_t in_word = p->format == FLOATS ? 1 : p->format == PAIRS ? 2 : 4;
    int64_t steps = ceil_div(m->cols, in_word) * prefetches(tokens);
    lookahead ahead = {(uintptr_t)m->data + (row + BLOCK) * m->row_bytes,
                       is_last * MIN(2 * LINE, ceil_div(BLOCK * m->row_bytes, steps))};
    for (int64_t col = 0, end; col < m->cols; col = end) {
        end = MIN(col + DEPTH * in_word, m->cols);
        if (p->format == FLOATS && how->unpack && is_whole(m)) {
            end = MIN(col + 4 * DEPTH, m->cols);
            multiply_widened(m, row, col, end, x, tokens, sums, &ahead);
            continue;
        }
        panel w = {words, scales, col, (end - col) / in_word, m->cols, p->format, how->top_quant};
        if (p->format > PAIRS) fill_quants(m, row, col, end, words, scales);
        else if (is_packed && p->format == PAIRS) fill_packed(m, row, col, end, e, PAIRS, words);
        else if (is_packed) fill_packed(m, row, col, end, e, FLOATS, words);
        else if (how->pair && is_whole(m)) fill_pairs(m, row, col, end, e, p->format, words);
        else fill_floats(m, row, col, end, e, words);
        if (p->format == FLOATS) multiply_floats(&w, x, tokens, sums, BLOCK, &ahead);
        else (p->format == PAIRS ? cpu.pairs->tile : cpu.bytes->tile)(&w, x, tokens, sums, &ahead);
    }
}

/* The same for several BLOCKs of a transposed matrix's outputs, whose sums follow one another. */
static void multiply_columns(const matrix *m, int64_t begin, int64_t end, const input *x,
                             int64_t tokens, float *sums) {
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

static void multiply_quants(const product *p, int64_t begin, int64_t end) {
    if (p->tokens == 1 && cpu.bytes->stream_one(p, begin, end)) return;
    int has_tile = encodings[p->weights->encoding].top_quant <= cpu.bytes->top_quant;
    (p->tokens > MOST_STREAMED_QUANTS && has_tile ? multiply_panels : stream_quants)(p, begin, end);
}

/* Each token's REST is multiplied as one more token, and then added to it. */
static void multiply_with_rests(const product *p, int64_t begin, int64_t end) {
    enum { EACH = MOST_TOKENS / 2 };
    float rests[EACH][BLOCK], *y[2 * EACH];
    input x[2 * EACH];
    for (int64_t at = begin; at < end; at += BLOCK) {
        for (int64_t first = 0; first < p->tokens; first += EACH) {
            int64_t n = MIN(BLOCK, end - at), tokens = MIN(EACH, p->tokens - first);
            for (int64_t t = 0; t < tokens; t++) {
                x[t] = p->x[first + t], x[tokens + t].as[p->format] = x[t].as[rest_of(p->format)];
                y[t] = p->y[first + t] + p->column + at, y[tokens + t] = rests[t];
            }
            /* One token has faster kernels than two. */
            for (int64_t t = 0, each = tokens == 1 ? 1 : 2 * tokens; t < 2 * tokens; t += each)
                multiply_quants(&(product){p->weights, each, x + t, y + t, -at, 0, p->format}, at, at + n);
            for (int64_t t = 0; t < tokens; t++) {
                add_scaled(y[t], rests[t], 1, n);
                if (p->bias) add_scaled(y[t], p->bias + p->column + at, 1, n);
            }
        }
    }
}

static void multiply(const product *p, int64_t begin, int64_t end) {
    const matrix *m = p->weights;
    const encoding *how = &encodings[m->encoding];
    if (p->format > PAIRS) {
        (m->sensitive ? multiply_with_rests : multiply_quants)(p, begin, end);
    } else if (p->format == PAIRS) {
        (p->tokens > cpu.pairs->most_streamed ? multiply_panels : stream_pairs)(p, begin, end);
    } else if (m->transposed || p->tokens > MOST_STREAMED) {
        multiply_panels(p, begin, end);
    } else {
        int64_t streamed = how->stream && is_whole(m) ? end - (end - begin) % GROUP : begin;
        if (begin < streamed) how->stream(p, begin, streamed);
        if (streamed < end) stream_decoded(p, streamed, end);
    }
}
