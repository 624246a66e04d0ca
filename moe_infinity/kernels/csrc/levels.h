/* The encodings whose weights are small integers times a scale. Each unpacks n weights from
 * [row][col], in whole blocks, to unsigned levels with a scale and an offset for each group. */

INLINE void store_levels(unpacked *to, int64_t at, int part, bytes levels) {
    memcpy(to->levels + at + part * sizeof levels, &levels, sizeof levels);
}

INLINE vec widen_scales(int type, const uint8_t *p) {
    if (type != E8M0) return widen(type, p, 0);
    ivec exponents = widen_i8(p) & 255;
    return choose(exponents == 0, splat(0x1p-127f), (vec)(exponents << 23));
}

/* For weights that are (level - zero) * factor * a stored scale. */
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
        vec scales = widen_scales(type, p + at * (type == E8M0 ? 1 : 2)) * factor;
        store(to->scales + at, scales), store(to->offsets + at, scales * -zero);
    }
}

static void unpack_int8(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    const uint8_t *p = m->data + row * m->cols + col;
    unpack_scales(BF16, m->scales + (row * m->cols + col) / 16, n / 32, 1, 128, to);
    for (int64_t at = 0; at < n; at += sizeof(bytes)) store_levels(to, at, 0, (bytes)load(p + at) ^ 128);
}

static void unpack_int4(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    const uint8_t *p = m->data + (row * m->cols + col) / 2;
    unpack_scales(BF16, m->scales + (row * m->cols + col) / 16, n / 32, 1, 8, to);
    _Pragma("GCC unroll 4") for (int64_t at = 0; at < n; at += BLOCK, p += BLOCK / 2)
        UNROLL for (int part = 0; part < PARTS; part++)
            store_levels(to, at, part, nibbles(p, part) ^ 8);
}

/* Twice an FP4 value, plus 12. */
static const uint8_t fp4_levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/* Each byte's low nibble and then its high one, through a table if there is one. */
INLINE void unpack_in_order(const matrix *m, int64_t row, int64_t col, int64_t n,
                            const uint8_t *table, unpacked *to) {
    const uint8_t *p = m->data + (row * m->cols + col) / 2;
    _Pragma("GCC unroll 4") for (int64_t at = 0; at < n; at += sizeof(bytes), p += sizeof(bytes) / 2) {
        halves both = widen_bytes(p);
        bytes levels = (bytes)((both | both << 4) & 0x0f0f);
        store_levels(to, at, 0, table ? lookup(table, levels) : levels);
    }
}

static void unpack_mxfp4(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    unpack_scales(E8M0, m->scales + (row * m->cols + col) / 32, n / 32, 0.5f, 12, to);
    unpack_in_order(m, row, col, n, fp4_levels, to);
}

static void unpack_uint4(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    int64_t first = row * (m->cols / m->scale_cols) + col / m->scale_cols, skipped = col % m->scale_cols;
    unpack_in_order(m, row, col, n, 0, to);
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
    unpack_in_order(m, row, col, n, fp4_levels, to);
    unpack_scales(F16, (const uint8_t *)wider, round_up(n / 16, LANES), factor, 12, to);
}

INLINE void levels_to_floats(int group, const unpacked *from, int64_t first, int64_t n,
                             float *restrict to) {
    for (int64_t g = first / group; g < (first + n) / group; g++) {
        vec scale = splat(from->scales[g]), offset = splat(from->offsets[g]);
        UNROLL for (int i = 0; i < group; i += LANES, to += LANES)
            store(to, madd(to_float(widen_i8(from->levels + g * group + i) & 255), scale, offset));
    }
}
