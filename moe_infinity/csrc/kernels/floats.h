/* The encodings whose weights are decoded to float32. `encoding` is a constant wherever these are
 * inlined. */

/* Bytes that BLOCK weights of a row take at `data`. */
INLINE int64_t block_bytes(int encoding) {
    switch (encoding) {
    case F32: return 4 * BLOCK;
    case BF16: case F16: return 2 * BLOCK;
    case PACKED: return PACKED_BYTES;
    default: return BLOCK;
    }
}

/* FP8 (E4M3) is float16 with bits left out, but for the exponent's bias. */
INLINE uint16_t fp8_as_f16(uint8_t b) { return (b & 0x80) << 8 | (b & 0x7f) << 7; }
#define FP8_BIAS 0x1p8f

INLINE float fp8_scale(const matrix *m, int64_t row, int64_t col) {
    int64_t i = row / m->scale_rows * ceil_div(m->cols, m->scale_cols) + col / m->scale_cols;
    return float_at(m->scale_type, m->scales, i);
}

/* The file's own group number, kept inside the table of scales. */
INLINE int64_t gptq_group(const matrix *m, int64_t row) {
    int64_t group = m->row_groups ? u32_at(m->row_groups, row) : row / m->scale_rows;
    return MIN(group, ceil_div(m->rows, m->scale_rows) - 1);
}

/* Each word has eight columns: the even ones, and then the odd ones. */
INLINE int awq_nibble(const uint8_t *p, int64_t i) {
    return u32_at(p, i / 8) >> (i % 2 * 16 + i % 8 / 2 * 4) & 15;
}

/* One weight, for the ragged edge of a matrix. */
static float decode_one(const matrix *m, int64_t row, int64_t col) {
    int64_t i = row * m->cols + col;
    switch (m->encoding) {
    case FP8: return from_f16(fp8_as_f16(m->data[i])) * FP8_BIAS * fp8_scale(m, row, col);
    case GPTQ: {
        int64_t at = gptq_group(m, row) * m->cols + col;
        int quant = u32_at(m->data, row / 8 * m->cols + col) >> row % 8 * 4 & 15;
        int zero = ((m->zeros[at / 2] >> at % 2 * 4) + m->zero_offset) & 15;
        return (float)(quant - zero) * float_at(m->scale_type, m->scales, at);
    }
    case AWQ: {
        int64_t at = row / m->scale_rows * m->cols + col;
        int quant = awq_nibble(m->data, i) - awq_nibble(m->zeros, at);
        return (float)quant * float_at(m->scale_type, m->scales, at);
    }
    default: return float_at(m->encoding, m->data, i);
    }
}

/* Blocks at the start of each row that `decode_block` can take. */
INLINE int64_t whole_blocks(const matrix *m) {
    int mixed_scales = m->encoding == FP8 && m->scale_cols % BLOCK && m->scale_cols < m->cols;
    return mixed_scales ? 0 : m->cols / BLOCK;
}

INLINE vec first_of_pair(uvec pairs) { return (vec)(pairs << 16); }
INLINE vec second_of_pair(uvec pairs) { return (vec)(pairs & 0xffff0000); }

/* Vector `part` of each half of a packed block, as PAIRS. */
INLINE void unpack_pairs(const uint8_t *p, const uint8_t *table, int part, uvec pairs[2]) {
    bytes low = (bytes)load(p + part * sizeof(bytes)), high = lookup(table, shifted_twice(p + BLOCK, part, 0, 4) & 15);
    pairs[0] = (uvec)zip_low(low, high), pairs[1] = (uvec)zip_high(low, high);
}

INLINE void decode_gptq(const matrix *m, int64_t row, int64_t col, vec w[VECS]) {
    int64_t at = gptq_group(m, row) * m->cols + col;
    const uint8_t *words = m->data + 4 * (row / 8 * m->cols + col), *pairs = m->zeros + at / 2;
    uint8_t zeros[BLOCK], offset = (uint8_t)m->zero_offset;
    for (int i = 0; i < BLOCK / 2; i++) {
        zeros[2 * i] = (pairs[i] + offset) & 15;
        zeros[2 * i + 1] = ((pairs[i] >> 4) + offset) & 15;
    }
    for (int j = 0; j < VECS; j++) {
        ivec quant = (ivec)((uvec)load(words + j * sizeof(vec)) >> (int)(row % 8 * 4) & 15);
        vec scale = widen((int)m->scale_type, m->scales, at + j * LANES);
        w[j] = to_float(quant - widen_i8(zeros + j * LANES)) * scale;
    }
}

INLINE ivec awq_nibbles(const uint8_t *p, int64_t first) {
    uvec words, shifts;
    UNROLL for (int i = 0; i < LANES; i++) {
        int at = (int)(first % 8) + i;
        words[i] = u32_at(p, first / 8 + at / 8), shifts[i] = at % 2 * 16 + at % 8 / 2 * 4;
    }
    return (ivec)(words >> shifts & 15);
}

INLINE void decode_awq(const matrix *m, int64_t row, int64_t col, vec w[VECS]) {
    int64_t at = row / m->scale_rows * m->cols + col;
    const uint8_t *data = m->data + (row * m->cols + col) / 2, *zeros = m->zeros + at / 2;
    UNROLL for (int j = 0; j < VECS; j++) {
        ivec quant = awq_nibbles(data, j * LANES) - awq_nibbles(zeros, j * LANES);
        w[j] = to_float(quant) * widen((int)m->scale_type, m->scales, at + j * LANES);
    }
}

/* The BLOCK weights from [row][col]. A packed matrix's exceptions are left to the caller. */
INLINE void decode_block(int encoding, const matrix *m, int64_t row, int64_t col, vec w[VECS]) {
    uint64_t i = row * m->cols + col;
    uint16_t wider[BLOCK];
    switch (encoding) {
    case PACKED:
        UNROLL for (int part = 0; part < PARTS; part++) {
            uvec pairs[2];
            unpack_pairs(m->data + i / 2 * 3, m->scales, part, pairs);
            UNROLL for (int j = 0; j < 2; j++) {
                w[part + 2 * j * PARTS] = first_of_pair(pairs[j]);
                w[part + (2 * j + 1) * PARTS] = second_of_pair(pairs[j]);
            }
        }
        break;
    case FP8: {
        float scale = FP8_BIAS * fp8_scale(m, row, col);
        for (int k = 0; k < BLOCK; k++) wider[k] = fp8_as_f16(m->data[i + k]);
        UNROLL for (int j = 0; j < VECS; j++) {
            w[j] = widen(F16, (uint8_t *)wider, j * LANES) * scale;
        }
        break;
    }
    case GPTQ: decode_gptq(m, row, col, w); break;
    case AWQ: decode_awq(m, row, col, w); break;
    default: UNROLL for (int j = 0; j < VECS; j++) w[j] = widen(encoding, m->data, i + j * LANES);
    }
}

/* The weights of a GROUP whose high byte is not in the table, in column order. Each entry is
 * column << 10 | row in the group << 8 | high byte. */
typedef struct {
    const uint8_t *list;
    int64_t next, end;
} exceptions;

INLINE exceptions exceptions_of(const matrix *m, int64_t row) {
    if (m->encoding != PACKED || row >= m->rows) return (exceptions){0};
    int64_t first = u32_at(m->row_groups, row / GROUP), end = u32_at(m->row_groups, row / GROUP + 1);
    return (exceptions){m->zeros, first, MIN(end, m->exceptions)};
}

INLINE int64_t next_exception(const exceptions *e) {
    return e->next < e->end ? u32_at(e->list, e->next) >> 10 : INT64_MAX;
}

/* Put the exceptions into columns [begin, end) of a GROUP's decoded rows, FLOATS or PAIRS. So many
 * bytes part one row from the next, and one word of a row from the next. */
INLINE void patch(int format, exceptions *e, int64_t begin, int64_t end, uint8_t *rows,
                  int64_t row_stride, int64_t word_stride) {
    for (int64_t col; (col = next_exception(e)) < end; e->next++) {
        uint32_t entry = u32_at(e->list, e->next);
        if ((col -= begin) < 0) continue;
        int64_t word = format == PAIRS ? col / 32 * 16 + col % 16 : col;
        int64_t byte = format == PAIRS ? col / 16 % 2 * 2 + 1 : 3;
        rows[(entry >> 8 & 3) * row_stride + word * word_stride + byte] = (uint8_t)entry;
    }
}

/* n weights from [row][col], in whole blocks. */
INLINE void decode_as(int encoding, const matrix *m, int64_t row, int64_t col, int64_t n, float *to) {
    const matrix own = *m; /* a copy that no store can alias */
    for (int64_t at = 0; at < n; at += BLOCK) {
        vec w[VECS];
        decode_block(encoding, &own, row, col + at, w);
        UNROLL for (int j = 0; j < VECS; j++) store(to + at + j * LANES, w[j]);
    }
}

static void pair_packed(const matrix *m, int64_t row, int64_t col, int64_t n, float *to) {
    const uint8_t *p = m->data + row * m->row_bytes + col / 2 * 3;
    uint8_t table[16];
    memcpy(table, m->scales, 16);
    for (; n > 0; n -= BLOCK, p += PACKED_BYTES, to += BLOCK / 2) {
        UNROLL for (int part = 0; part < PARTS; part++) {
            uvec pairs[2];
            unpack_pairs(p, table, part, pairs);
            store(to + part * LANES, (vec)pairs[0]), store(to + 16 + part * LANES, (vec)pairs[1]);
        }
    }
}

static void pair_bf16(const matrix *m, int64_t row, int64_t col, int64_t n, float *to) {
    for (const uint8_t *p = m->data + row * m->row_bytes + 2 * col; n > 0; n -= 32, p += 64, to += 16)
        UNROLL for (int i = 0; i < 16; i += LANES)
            store(to + i, (vec)(widen_u16(p + 2 * i) | widen_u16(p + 32 + 2 * i) << 16));
}
