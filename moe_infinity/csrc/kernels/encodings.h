/* One row for each encoding. All take n weights from [row][col], in whole blocks. */

typedef struct {
    /* A float encoding: */
    void (*decode)(const matrix *, int64_t row, int64_t col, int64_t n, float *to);
    void (*stream)(const product *, int64_t row, int64_t end); /* if it has a faster way */
    void (*pair)(const matrix *, int64_t row, int64_t col, int64_t n, float *to); /* if bfloat16 */
    /* An integer one: */
    void (*unpack)(const matrix *, int64_t row, int64_t col, int64_t n, unpacked *to);
    int format, top_quant;
    int block; /* weights that it unpacks together, if that is more than BLOCK */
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
    [INT8] = {.unpack = unpack_int8, BYTES_32, 255},
    [INT4] = {.unpack = unpack_int4, BYTES_32, 15},
    [MXFP4] = {.unpack = unpack_mxfp4, BYTES_32, 24},
    [UINT4] = {.unpack = unpack_uint4, BYTES_32, 15},
    [NVFP4] = {.unpack = unpack_nvfp4, BYTES_16, 24},
    [Q8_0] = {.unpack = unpack_q8_0, BYTES_32, 255},
    [Q4_0] = {.unpack = unpack_q4_0, BYTES_32, 15},
    [Q4_1] = {.unpack = unpack_q4_1, BYTES_32, 15},
    [Q5_0] = {.unpack = unpack_q5_0, BYTES_32, 31},
    [Q5_1] = {.unpack = unpack_q5_1, BYTES_32, 31},
    [IQ4_NL] = {.unpack = unpack_iq4_nl, BYTES_32, 241},
    [GGML_MXFP4] = {.unpack = unpack_ggml_mxfp4, BYTES_32, 24},
    [Q2_K] = {.unpack = unpack_q2_k, BYTES_16, 3, SUPER},
    [Q3_K] = {.unpack = unpack_q3_k, BYTES_16, 7, SUPER},
    [Q4_K] = {.unpack = unpack_q4_k, BYTES_32, 15, SUPER},
    [Q5_K] = {.unpack = unpack_q5_k, BYTES_32, 31, SUPER},
    [Q6_K] = {.unpack = unpack_q6_k, BYTES_16, 63, SUPER},
    [IQ4_XS] = {.unpack = unpack_iq4_xs, BYTES_32, 241, SUPER},
    [IQ2_XXS] = {.unpack = unpack_iq2_xxs, BYTES_32, 86, SUPER},
    [IQ2_XS] = {.unpack = unpack_iq2_xs, BYTES_16, 86, SUPER},
    [IQ2_S] = {.unpack = unpack_iq2_s, BYTES_16, 86, SUPER},
    [IQ3_XXS] = {.unpack = unpack_iq3_xxs, BYTES_32, 124, SUPER},
    [IQ3_S] = {.unpack = unpack_iq3_s, BYTES_32, 30, SUPER},
    [IQ1_S] = {.unpack = unpack_iq1_s, BYTES_32, 18, SUPER},
    [IQ1_M] = {.unpack = unpack_iq1_m, BYTES_16, 18, SUPER},
};

/* As `decode`, for an integer encoding. */
static void decode_quants(const matrix *m, int64_t row, int64_t col, int64_t n, float *to) {
    const encoding *how = &encodings[m->encoding];
    int64_t block = MAX(BLOCK, how->block), skipped = col % block;
    unpacked quants;
    how->unpack(m, row, col - skipped, round_up(skipped + n, block), &quants);
    if (how->format == BYTES_32) quants_to_floats(32, &quants, skipped, n, to);
    else quants_to_floats(16, &quants, skipped, n, to);
}

/* A row of GGUF's small blocks may end in half a BLOCK, which is unpacked from a padded copy. */
static void decode_last_quants(const matrix *m, int64_t row, float *to) {
    uint8_t padded[2 * BLOCK] = {0};
    int64_t size = m->row_bytes / (m->cols / 32);
    memcpy(padded, m->data + (row + 1) * m->row_bytes - size, size);
    decode_quants(&(matrix){m->encoding, 1, BLOCK, .data = padded}, 0, 0, BLOCK, to);
}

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
        if (whole) (how->unpack ? decode_quants : how->decode)(m, row + r, begin, whole, to);
        if (whole < n && m->encoding >= Q8_0) decode_last_quants(m, row + r, to + whole);
        else for (int64_t i = whole; i < n; i++) to[i] = decode_one(m, row + r, begin + i);
    }
    patch(FLOATS, e, begin, end, (uint8_t *)rows, stride * sizeof(float), 4);
}
