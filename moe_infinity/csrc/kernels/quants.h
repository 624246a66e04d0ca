/* The encodings whose weights are small integers times a scale. Each unpacks n weights from
 * [row][col], in whole blocks, to unsigned quants with a scale and an offset for each group. */

INLINE void store_quants(unpacked *to, int64_t at, int part, bytes quants) {
    memcpy(to->quants + at + part * sizeof quants, &quants, sizeof quants);
}

INLINE void unpack_quants(int encoding, const matrix *m, int64_t row, int64_t col, int64_t n,
                          unpacked *to) {
    const uint8_t *p = m->data + row * m->row_bytes + col / 32 * stored_bytes(encoding);
    _Pragma("GCC unroll 4") for (int64_t at = 0; at < n; at += BLOCK, p += 2 * stored_bytes(encoding))
        UNROLL for (int part = 0; part < PARTS; part++)
            store_quants(to, at, part, block_quants(encoding, p, part));
}

/* For weights that are (quant - zero) * factor * a stored scale. */
INLINE void unpack_scales(int type, const uint8_t *p, int64_t count, float factor, float zero,
                          unpacked *to) {
    if (count < LANES) {
        for (int64_t g = 0; g < count; g++) {
            to->scales[g] = float_at(type, p, g) * factor;
            to->offsets[g] = to->scales[g] * -zero;
        }
        return;
    }
    for (int64_t g = 0; g < count; g += LANES) {
        int64_t at = MIN(g, count - LANES);
        vec scales = (type == E8M0 ? widen_e8m0(p + at) : widen(type, p, at)) * factor;
        store(to->scales + at, scales), store(to->offsets + at, scales * -zero);
    }
}

static void unpack_int8(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    unpack_scales(BF16, m->scales + (row * m->cols + col) / 16, n / 32, 1, 128, to);
    unpack_quants(INT8, m, row, col, n, to);
}

static void unpack_int4(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    unpack_scales(BF16, m->scales + (row * m->cols + col) / 16, n / 32, 1, 8, to);
    unpack_quants(INT4, m, row, col, n, to);
}

static void unpack_mxfp4(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    unpack_scales(E8M0, m->scales + (row * m->cols + col) / 32, n / 32, 0.5f, 12, to);
    unpack_quants(MXFP4, m, row, col, n, to);
}

static void unpack_uint4(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    int64_t first = row * (m->cols / m->scale_cols) + col / m->scale_cols, skipped = col % m->scale_cols;
    unpack_quants(UINT4, m, row, col, n, to);
    if (m->scale_cols == 32 && m->scale_type == BF16) {
        unpack_scales(BF16, m->scales + 2 * first, n / 32, 1, 8, to);
        return;
    }
    for (int64_t g = 0; g < n / 32; g++, skipped += 32) {
        if (skipped == m->scale_cols) first++, skipped = 0;
        to->scales[g] = float_at(m->scale_type, m->scales, first);
        to->offsets[g] = to->scales[g] * -8;
    }
}

/* FP4, with an FP8 scale for each 16, and a float32 one for the matrix. */
static void unpack_nvfp4(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    const uint8_t *scales = m->scales + (row * m->cols + col) / 16;
    uint16_t wider[MOST_UNPACKED / 16 + LANES] = {0};
    float whole = float_at(F32, m->zeros, 0), factor = 0.5f * FP8_BIAS * (m->zero_offset ? 1 / whole : whole);
    for (int64_t g = 0; g < n / 16; g++) wider[g] = fp8_as_f16(scales[g]);
    unpack_quants(NVFP4, m, row, col, n, to);
    unpack_scales(F16, (const uint8_t *)wider, round_up(n / 16, LANES), factor, 12, to);
}

INLINE void quants_to_floats(int group, const unpacked *from, int64_t first, int64_t n,
                             float *restrict to) {
    for (int64_t g = first / group; g < (first + n) / group; g++) {
        vec scale = splat(from->scales[g]), offset = splat(from->offsets[g]);
        UNROLL for (int i = 0; i < group; i += LANES, to += LANES)
            store(to, madd(to_float(widen_i8(from->quants + g * group + i) & 255), scale, offset));
    }
}
