/* One row for each float encoding; quants/layouts.h has the integer ones. All take n weights from
 * [row][col], in whole blocks. */

typedef struct {
    void (*decode)(const matrix *, int64_t row, int64_t col, int64_t n, float *to);
    void (*stream)(const product *, int64_t row, int64_t end); /* if it has a faster way */
    void (*pair)(const matrix *, int64_t row, int64_t col, int64_t n, float *to); /* if bfloat16 */
} encoding;

#define DECODER(name)                                                                              \
    static void decode_##name(const matrix *m, int64_t row, int64_t col, int64_t n, float *to) {   \
        decode_as(name, m, row, col, n, to);                                                       \
    }

#define STREAMED(name)                                                                             \
    DECODER(name)                                                                                  \
    static void stream_##name(const product *p, int64_t row, int64_t end) {                        \
        stream_as(name, p, row, end);                                                              \
    }

STREAMED(F32) STREAMED(BF16) STREAMED(F16) STREAMED(PACKED) STREAMED(FP8)
DECODER(GPTQ) DECODER(AWQ)

static const encoding encodings[ENCODINGS] = {
    [F32] = {decode_F32, stream_F32},
    [BF16] = {decode_BF16, stream_BF16, pair_bf16},
    [F16] = {decode_F16, stream_F16},
    [PACKED] = {decode_PACKED, stream_PACKED, pair_packed},
    [FP8] = {decode_FP8, stream_FP8},
    [GPTQ] = {decode_GPTQ},
    [AWQ] = {decode_AWQ},
};

/* Columns [begin, end) of the GROUP at `row`, as floats, with zeros to the end of the last block
 * and for rows that the matrix lacks. The stride counts floats. */
static void decode_group(const matrix *m, int64_t row, int64_t begin, int64_t end, exceptions *e,
                         float *rows, int64_t stride) {
    const encoding *how = &encodings[m->encoding];
    int64_t n = end - begin, whole = MAX(0, MIN(end, whole_blocks(m) * BLOCK) - begin);
    for (int64_t r = 0; r < GROUP; r++) {
        float *to = rows + r * stride;
        if (row + r >= m->rows || n % BLOCK) memset(to, 0, round_up(n, BLOCK) * sizeof(float));
        if (row + r >= m->rows) continue;
        if (whole) how->decode(m, row + r, begin, whole, to);
        for (int64_t i = whole; i < n; i++) to[i] = decode_one(m, row + r, begin + i);
    }
    patch(FLOATS, e, begin, end, (uint8_t *)rows, stride * sizeof(float), 4);
}
