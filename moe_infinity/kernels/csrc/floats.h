/* From stored bytes to float32 weights. `encoding` is a constant wherever these are inlined. */

/* Bytes that BLOCK weights of a row take at `data`. */
INLINE int64_t block_bytes(int encoding) {
    switch (encoding) {
    case F32: return 4 * BLOCK;
    case BF16: case F16: return 2 * BLOCK;
    case PACKED: return PACKED_BYTES;
    case INT8: case FP8: return BLOCK;
    default: return BLOCK / 2;
    }
}

/* FP8 (E4M3) and FP4 (E2M1) are float16 with bits left out, but for the exponent's bias. */
INLINE uint16_t fp8_as_f16(uint8_t b) { return (b & 0x80) << 8 | (b & 0x7f) << 7; }
INLINE uint16_t fp4_as_f16(uint8_t b) { return (b & 8) << 12 | (b & 7) << 9; }
#define FP8_BIAS 0x1p8f
#define FP4_BIAS 0x1p14f

INLINE float fp8_scale(const matrix *m, int64_t row, int64_t col) {
    int64_t i = row / m->scale_rows * ceil_div(m->cols, m->scale_cols) + col / m->scale_cols;
    return float_at(m->scale_type, m->scales, i);
}

/* The file's own group number, kept inside the table of scales. */
INLINE int64_t gptq_group(const matrix *m, int64_t row) {
    int64_t group = m->row_groups ? u32_at(m->row_groups, row) : row / m->scale_rows;
    return MIN(group, ceil_div(m->rows, m->scale_rows) - 1);
}

/* One weight, for the ragged edge of a matrix. Packed and integer matrices have no such edge. */
static float decode_one(const matrix *m, int64_t row, int64_t col) {
    int64_t i = row * m->cols + col;
    switch (m->encoding) {
    case FP8: return from_f16(fp8_as_f16(m->data[i])) * FP8_BIAS * fp8_scale(m, row, col);
    case MXFP4: {
        float value = from_f16(fp4_as_f16(m->data[i / 2] >> i % 2 * 4)) * FP4_BIAS;
        return value * float_at(E8M0, m->scales, i / 32);
    }
    case GPTQ: {
        int64_t at = gptq_group(m, row) * m->cols + col;
        int level = u32_at(m->data, row / 8 * m->cols + col) >> row % 8 * 4 & 15;
        int zero = ((m->zeros[at / 2] >> at % 2 * 4) + m->zero_offset) & 15;
        return (float)(level - zero) * float_at(m->scale_type, m->scales, at);
    }
    default: return float_at(m->encoding, m->data, i);
    }
}

/* Blocks at the start of each row that `decode_block` can take. */
INLINE int64_t whole_blocks(const matrix *m) {
    int mixed_scales = m->encoding == FP8 && m->scale_cols % BLOCK && m->scale_cols < m->cols;
    return mixed_scales ? 0 : m->cols / BLOCK;
}

INLINE vec widen(int type, const uint8_t *p, int64_t i) {
    if (type == F32) return load(p + 4 * i);
    return type == BF16 ? (vec)(widen_u16(p + 2 * i) << 16) : widen_f16(p + 2 * i);
}

INLINE void decode_packed(const uint8_t *p, const uint8_t *table, vec w[VECS]) {
    enum { PARTS = VECS / 4 };
    UNROLL for (int part = 0; part < PARTS; part++) {
        bytes low = (bytes)load(p + part * sizeof(bytes));
        bytes high = lookup(table, nibbles(p + BLOCK, part));
        uvec first = (uvec)zip_low(low, high), second = (uvec)zip_high(low, high);
        w[part] = (vec)(first << 16);
        w[part + PARTS] = (vec)(first & 0xffff0000);
        w[part + 2 * PARTS] = (vec)(second << 16);
        w[part + 3 * PARTS] = (vec)(second & 0xffff0000);
    }
}

/* The low or high nibble of signed bytes, as a signed number, times `scale`. */
INLINE vec scale_nibble(ivec both, int high, float scale) {
#if LANES == 16 /* one vector holds all 16 products */
    vec levels = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    return pick(levels * scale, high ? both >> 4 : both);
#else
    return to_float(high ? both >> 4 : (ivec)((uvec)both << 28) >> 28) * scale;
#endif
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
        ivec level = (ivec)((uvec)load(words + j * sizeof(vec)) >> (int)(row % 8 * 4) & 15);
        vec scale = widen((int)m->scale_type, m->scales, at + j * LANES);
        w[j] = to_float(level - widen_i8(zeros + j * LANES)) * scale;
    }
}

/* The BLOCK weights from [row][col]. A packed matrix's exceptions are left to the caller. */
INLINE void decode_block(int encoding, const matrix *m, int64_t row, int64_t col, vec w[VECS]) {
    uint64_t i = row * m->cols + col;
    uint16_t halves[BLOCK];
    switch (encoding) {
    case PACKED:
        decode_packed(m->data + i / 2 * 3, m->data + packed_table_at(m->rows, m->cols), w);
        break;
    case INT8:
        UNROLL for (int j = 0; j < VECS; j++) {
            float scale = float_at(BF16, m->scales, i / 32 + j / (VECS / 2));
            w[j] = to_float(widen_i8(m->data + i + j * LANES)) * scale;
        }
        break;
    case INT4:
        UNROLL for (int j = 0; j < VECS / 2; j++) {
            ivec both = widen_i8(m->data + i / 2 + j * LANES);
            w[j] = scale_nibble(both, 0, float_at(BF16, m->scales, i / 32));
            w[j + VECS / 2] = scale_nibble(both, 1, float_at(BF16, m->scales, i / 32 + 1));
        }
        break;
    case FP8: {
        float scale = FP8_BIAS * fp8_scale(m, row, col);
        for (int k = 0; k < BLOCK; k++) halves[k] = fp8_as_f16(m->data[i + k]);
        UNROLL for (int j = 0; j < VECS; j++) {
            w[j] = widen(F16, (uint8_t *)halves, j * LANES) * scale;
        }
        break;
    }
    case MXFP4:
        for (int k = 0; k < BLOCK / 2; k++) {
            halves[2 * k] = fp4_as_f16(m->data[i / 2 + k]);
            halves[2 * k + 1] = fp4_as_f16(m->data[i / 2 + k] >> 4);
        }
        UNROLL for (int j = 0; j < VECS; j++) {
            float scale = float_at(E8M0, m->scales, i / 32 + j / (VECS / 2));
            w[j] = widen(F16, (uint8_t *)halves, j * LANES) * FP4_BIAS * scale;
        }
        break;
    case GPTQ: decode_gptq(m, row, col, w); break;
    default: UNROLL for (int j = 0; j < VECS; j++) w[j] = widen(encoding, m->data, i + j * LANES);
    }
}

/* The weights of a GROUP whose high byte is not in the table, in column order. Each entry is
 * column << 10 | row in the group << 8 | high byte. */
typedef struct {
    const uint8_t *list;
    int64_t next, end;
} exceptions;

INLINE exceptions exceptions_of(int encoding, const matrix *m, int64_t row) {
    if (encoding != PACKED) return (exceptions){0};
    const uint8_t *starts = m->data + packed_table_at(m->rows, m->cols) + 16;
    int64_t at = packed_exceptions_at(m->rows, m->cols), count = (m->size - at) / 4;
    int64_t end = u32_at(starts, row / GROUP + 1);
    return (exceptions){m->data + at, u32_at(starts, row / GROUP), MIN(end, count)};
}

INLINE int64_t next_exception(const exceptions *e) {
    return e->next < e->end ? u32_at(e->list, e->next) >> 10 : INT64_MAX;
}

/* Columns [begin, end) of the GROUP at `row`, as panel[column / LANES][row], padded with zeros. */
INLINE void decode_panel(int encoding, const matrix *m, int64_t row, int64_t begin, int64_t end,
                         exceptions *e, vec (*restrict panel)[GROUP]) {
    int64_t whole = MIN(end, whole_blocks(m) * BLOCK), rows = MIN(GROUP, m->rows - row);
    if (whole < end || rows < GROUP) memset(panel, 0, ceil_div(end - begin, LANES) * sizeof *panel);
    for (int64_t r = 0; r < rows; r++) {
        int64_t col = begin;
        for (vec(*to)[GROUP] = panel; col < whole; col += BLOCK, to += VECS) {
            vec w[VECS];
            decode_block(encoding, m, row + r, col, w);
            UNROLL for (int j = 0; j < VECS; j++) to[j][r] = w[j];
        }
        for (; col < end; col++)
            panel[(col - begin) / LANES][r][col % LANES] = decode_one(m, row + r, col);
    }
    for (int64_t col; (col = next_exception(e)) < end; e->next++) {
        uint32_t entry = u32_at(e->list, e->next);
        if (col < begin) continue;
        uint8_t *lanes = (uint8_t *)&panel[(col - begin) / LANES][entry >> 8 & 3];
        lanes[col % LANES * 4 + 3] = (uint8_t)entry;
    }
}
