/* One thread's share of a matrix product.
 *
 * An output is one chain of multiply-adds in column order, whichever path computes it. So a token's
 * result is the same to the bit alone or in a batch, and from packed weights or plain ones. */

enum {
    PANEL = 1024,                         /* columns decoded at a time: a GROUP fills half of L1 */
    TILE = LANES == 8 ? 3 : 6,            /* tokens multiplied at a time: what the registers hold */
    STREAM = LANES == 16 ? 4 : 2,         /* the same, when weights are decoded in registers too */
    MOST_STREAMED = LANES == 16 ? 16 : 2, /* tokens past which decoding into a panel pays */
    MOST_TOKENS = 20 * TILE,              /* that share one panel: their inputs stay in L2 */
    LINE = 64,
    L1_ROOM = 20 << 10,
};

INLINE void write_group(const product *p, int64_t token, int64_t row, const vec acc[GROUP]) {
    quad total = sums(acc[0], acc[1], acc[2], acc[3]);
    int64_t at = p->column + row, rows = MIN(GROUP, p->weights->rows - row);
    if (rows == GROUP && !p->bias) {
        memcpy(p->y[token] + at, &total, sizeof total);
        return;
    }
    for (int64_t r = 0; r < rows; r++)
        p->y[token][at + r] = p->bias ? total[r] + p->bias[at + r] : total[r];
}

/* Where the GROUP after the one at `row` starts. Only prefetched, so it may lie past the end. */
INLINE uintptr_t next_group(int encoding, const matrix *m, int64_t row) {
    return (uintptr_t)m->data + (row + GROUP) * m->cols * block_bytes(encoding) / BLOCK;
}

/* A few tokens: memory is the limit, so weights go straight from it into the multiply. */
INLINE void stream_group(int encoding, int tokens, const product *p, int64_t first, const matrix *m,
                         int64_t row) {
    vec acc[4][GROUP] = {{{0}}};
    const float *x[4];
    UNROLL for (int t = 0; t < tokens; t++) x[t] = p->x[first + t];
    exceptions e = exceptions_of(encoding, m, row);
    int64_t exception = next_exception(&e);
    uintptr_t ahead = next_group(encoding, m, row);
    /* Weights are read once, so they pass L2 by, if L1 holds two groups and the inputs. */
    int fits = (2 * GROUP * block_bytes(encoding) / BLOCK + 4 * p->tokens) * m->cols <= L1_ROOM;
    for (int64_t col = 0; col < m->cols; col += BLOCK) {
        UNROLL for (int i = 0; i < GROUP * block_bytes(encoding); i += LINE, ahead += LINE) {
            if (fits) __builtin_prefetch((const void *)ahead, 0, 0);
            else __builtin_prefetch((const void *)ahead, 0, 2);
        }
        if (__builtin_expect(exception < col + BLOCK, 0)) {
            vec panel[VECS][GROUP];
            decode_panel(encoding, m, row, col, col + BLOCK, &e, panel);
            exception = next_exception(&e);
            for (int j = 0; j < VECS; j++)
                UNROLL for (int r = 0; r < GROUP; r++)
                    UNROLL for (int t = 0; t < tokens; t++)
                        acc[t][r] = madd(panel[j][r], load(x[t] + col + j * LANES), acc[t][r]);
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
    UNROLL for (int t = 0; t < tokens; t++) write_group(p, first + t, row, acc[t]);
}

/* A decoded panel, and the bytes to prefetch while it is multiplied. */
typedef struct {
    vec weights[PANEL / LANES][GROUP];
    int64_t row, begin, end;
    uintptr_t ahead, stride;
} panel;

/* `tokens` tokens times a panel. `carry` holds their sums from one panel of a row to the next. */
INLINE void multiply_tile(int tokens, const product *p, int64_t first, panel *w,
                          vec (*carry)[GROUP]) {
    vec acc[TILE][GROUP], x[TILE];
    const float *from[TILE];
    UNROLL for (int t = 0; t < tokens; t++) {
        from[t] = p->x[first + t] + w->begin;
        UNROLL for (int r = 0; r < GROUP; r++) acc[t][r] = w->begin ? carry[t][r] : (vec){0};
    }
    int64_t steps = (w->end - w->begin) / LANES, rest = (w->end - w->begin) % LANES;
    uintptr_t ahead = w->ahead, stride = w->stride;
    for (int64_t k = 0; k < steps; k++, ahead += stride) {
        __builtin_prefetch((const void *)ahead, 0, 2);
        UNROLL for (int t = 0; t < tokens; t++) x[t] = load(from[t] + k * LANES);
        UNROLL for (int r = 0; r < GROUP; r++)
            UNROLL for (int t = 0; t < tokens; t++)
                acc[t][r] = madd(w->weights[k][r], x[t], acc[t][r]);
    }
    w->ahead = ahead;
    UNROLL for (int t = 0; t < tokens; t++) {
        if (rest) {
            vec last = load_first(from[t] + steps * LANES, rest);
            UNROLL for (int r = 0; r < GROUP; r++)
                acc[t][r] = madd(w->weights[steps][r], last, acc[t][r]);
        }
        if (w->end == p->weights->cols) write_group(p, first + t, w->row, acc[t]);
        else UNROLL for (int r = 0; r < GROUP; r++) carry[t][r] = acc[t][r];
    }
}

static void multiply_panel(const product *p, int64_t first, int64_t count, panel *w,
                           vec (*carry)[GROUP]) {
    int64_t t = 0;
    for (; t + TILE <= count; t += TILE) multiply_tile(TILE, p, first + t, w, carry + t);
    for (; t + 2 <= count; t += 2) multiply_tile(2, p, first + t, w, carry + t);
    if (t < count) multiply_tile(1, p, first + t, w, carry + t);
}

/* Many tokens: arithmetic is the limit, so weights are decoded once into L1 for all of them. */
INLINE void multiply_blocked(int encoding, const product *p, const matrix *m, int64_t begin,
                             int64_t end) {
    panel w;
    vec carry[MOST_TOKENS][GROUP];
    int64_t most = MAX(2 * TILE, MIN(MOST_TOKENS, MOST_TOKENS * PANEL / m->cols / TILE * TILE));
    int64_t each = ceil_div(ceil_div(p->tokens, ceil_div(p->tokens, most)), TILE) * TILE;
    for (int64_t first = 0; first < p->tokens; first += each) {
        int64_t count = MIN(each, p->tokens - first);
        w.stride = ceil_div(GROUP * block_bytes(encoding) / VECS, ceil_div(count, TILE));
        for (w.row = begin; w.row < end; w.row += GROUP) {
            exceptions e = exceptions_of(encoding, m, w.row);
            w.ahead = next_group(encoding, m, w.row);
            for (w.begin = 0; w.begin < m->cols; w.begin = w.end) {
                w.end = MIN(w.begin + PANEL, m->cols);
                decode_panel(encoding, m, w.row, w.begin, w.end, &e, w.weights);
                multiply_panel(p, first, count, &w, carry);
            }
        }
    }
}

INLINE void multiply_as(int encoding, const product *p, int64_t row, int64_t end) {
    const matrix m = *p->weights; /* a copy that no store can alias */
    if (p->tokens <= MOST_STREAMED && whole_blocks(&m) * BLOCK == m.cols) {
        int64_t each = ceil_div(p->tokens, ceil_div(p->tokens, STREAM));
        for (; row + GROUP <= end; row += GROUP) {
            for (int64_t first = 0; first < p->tokens; first += each) {
                int64_t count = MIN(each, p->tokens - first);
                if (count == 1) stream_group(encoding, 1, p, first, &m, row);
                else if (count == 2 || STREAM == 2) stream_group(encoding, 2, p, first, &m, row);
                else if (count == 3) stream_group(encoding, 3, p, first, &m, row);
                else stream_group(encoding, 4, p, first, &m, row);
            }
        }
    }
    if (row < end) multiply_blocked(encoding, p, &m, row, end);
}

/* Transposed weights: each stored row, scaled by one input, is added to the outputs. */
INLINE void accumulate_as(int encoding, const product *p, int64_t begin, int64_t end) {
    const matrix m = *p->weights;
    vec w[PANEL / LANES][GROUP];
    for (int64_t col = begin; col < end; col += PANEL) {
        int64_t width = MIN(PANEL, end - col);
        for (int64_t row = 0; row < m.rows; row += GROUP) {
            exceptions e = exceptions_of(encoding, &m, row);
            decode_panel(encoding, &m, row, col, col + width, &e, w);
            for (int64_t t = 0; t < p->tokens; t++) {
                vec x[GROUP];
                UNROLL for (int r = 0; r < GROUP; r++)
                    x[r] = splat(row + r < m.rows ? p->x[t][row + r] : 0);
                float *y = p->y[t] + p->column + col;
                for (int64_t k = 0, left = width; left > 0; k++, left -= LANES, y += LANES) {
                    vec total = left >= LANES ? load(y) : load_first(y, left);
                    UNROLL for (int r = 0; r < GROUP; r++) total = madd(w[k][r], x[r], total);
                    if (left >= LANES) store(y, total);
                    else store_first(y, total, left);
                }
            }
        }
    }
}

#define FOR_ENCODING(kernel)                                                                       \
    switch (p->weights->encoding) {                                                                \
    case F32: kernel(F32, p, begin, end); break;                                                   \
    case BF16: kernel(BF16, p, begin, end); break;                                                 \
    case F16: kernel(F16, p, begin, end); break;                                                   \
    case PACKED: kernel(PACKED, p, begin, end); break;                                             \
    case INT8: kernel(INT8, p, begin, end); break;                                                 \
    case INT4: kernel(INT4, p, begin, end); break;                                                 \
    case FP8: kernel(FP8, p, begin, end); break;                                                   \
    case MXFP4: kernel(MXFP4, p, begin, end); break;                                               \
    case GPTQ: kernel(GPTQ, p, begin, end); break;                                                 \
    }

static void multiply(const product *p, int64_t begin, int64_t end) { FOR_ENCODING(multiply_as) }
static void accumulate(const product *p, int64_t begin, int64_t end) { FOR_ENCODING(accumulate_as) }
