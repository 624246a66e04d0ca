/* GGUF's integer encodings, unpacked as in quants.h. The comment on each gives its block's fields.
 * Those whose block has 256 weights take whole blocks. */

enum { MOST_SUPERS = MOST_UNPACKED / SUPER };

INLINE const uint8_t *block_at(const matrix *m, int64_t row, int64_t col, int weights, int size) {
    return m->data + row * m->row_bytes + col / weights * size;
}

/* ---- Blocks of 32 ---- */

/* The float16 at the start of each block, as floats. */
INLINE void gather_halves(const uint8_t *p, int size, int64_t count, float *to) {
    uint16_t all[MOST_UNPACKED / 32 + LANES];
    memset(all + count / LANES * LANES, 0, 2 * LANES);
    for (int64_t i = 0; i < count; i++) all[i] = u16_at(p + i * size, 0);
    for (int64_t i = 0; i < count; i += LANES) store(to + i, widen_f16((const uint8_t *)(all + i)));
}

INLINE void offsets_from_zero(float zero, int64_t count, unpacked *to) {
    for (int64_t g = 0; g < count; g += LANES) store(to->offsets + g, load(to->scales + g) * -zero);
}

/* scale, [offset,] [fifth bits,] nibbles or signed bytes. Without a `zero`, it has an offset. */
#define SMALL_BLOCKS(name, encoding, zero)                                                         \
    static void name(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {         \
        const uint8_t *p = block_at(m, row, col, 32, stored_bytes(encoding));                      \
        gather_halves(p, stored_bytes(encoding), n / 32, to->scales);                              \
        if (zero) offsets_from_zero(zero, n / 32, to);                                             \
        else gather_halves(p + 2, stored_bytes(encoding), n / 32, to->offsets);                    \
        unpack_quants(encoding, m, row, col, n, to);                                               \
    }

SMALL_BLOCKS(unpack_q8_0, Q8_0, 128)
SMALL_BLOCKS(unpack_q4_0, Q4_0, 8)
SMALL_BLOCKS(unpack_q4_1, Q4_1, 0)
SMALL_BLOCKS(unpack_q5_0, Q5_0, 16)
SMALL_BLOCKS(unpack_q5_1, Q5_1, 0)
SMALL_BLOCKS(unpack_iq4_nl, IQ4_NL, 128)

/* a power of two, nibbles */
static void unpack_ggml_mxfp4(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    const uint8_t *p = block_at(m, row, col, 32, 17);
    uint8_t exponents[MOST_UNPACKED / 32 + LANES];
    memset(exponents + n / 32 / LANES * LANES, 127, LANES);
    for (int64_t i = 0; i < n / 32; i++) exponents[i] = p[17 * i];
    unpack_quants(GGML_MXFP4, m, row, col, n, to);
    unpack_scales(E8M0, exponents, round_up(n / 32, LANES), 0.5f, 12, to);
}

/* ---- Blocks of 256, whose groups have small integer scales under one float16 ---- */

typedef struct {
    uint8_t scales[16 * MOST_SUPERS + LANES], mins[16 * MOST_SUPERS + LANES]; /* signed */
    uint16_t d[MOST_SUPERS + LANES], d_min[MOST_SUPERS + LANES];
} group_scales;

INLINE void scale_groups(const uint8_t *small, const uint16_t *d, int each, int64_t count,
                         float factor, float *to) {
    float wide[MOST_SUPERS + LANES + 4];
    for (int i = 0; i < MOST_SUPERS; i += LANES) store(wide + i, widen_f16((const uint8_t *)(d + i)) * factor);
    for (int64_t g = 0; g < count * each; g += LANES) {
        vec whole = each == 8 ? spread(wide + g / 8, 32) : splat(wide[g / 16]);
        store(to + g, to_float(widen_i8(small + g)) * whole);
    }
}

/* `each` is the groups in a block. Without a `zero`, they have mins. */
INLINE void finish_scales(const group_scales *s, int each, int64_t n, float factor, float zero,
                          unpacked *to) {
    scale_groups(s->scales, s->d, each, n / SUPER, factor, to->scales);
    if (zero) offsets_from_zero(zero, n / SUPER * each, to);
    else scale_groups(s->mins, s->d_min, each, n / SUPER, -1, to->offsets);
}

/* The body runs for each block b, at p, with its scales to go in s. */
#define EACH_SUPER(size)                                                                           \
    group_scales s;                                                                                \
    memset(s.d, 0, sizeof s.d), memset(s.d_min, 0, sizeof s.d_min);                                \
    const uint8_t *p = block_at(m, row, col, SUPER, size);                                         \
    for (int64_t b = 0; b < n / SUPER; b++, p += size)

INLINE void unpack_super(int encoding, const uint8_t *p, int64_t b, unpacked *to) {
    UNROLL for (int j = 0; j < 4; j++)
        UNROLL for (int part = 0; part < PARTS; part++)
            store_quants(to, b * SUPER + j * BLOCK, part, super_quants(encoding, p, j, part));
}

INLINE void put_words(uint8_t *to, uint32_t first, uint32_t second) {
    memcpy(to, &(uint64_t){first | (uint64_t)second << 32}, 8);
}

INLINE void six_bit_scales(const uint8_t *p, int64_t b, group_scales *s) {
    uint32_t scales[2], mins[2];
    six_bit_words(p, scales, mins);
    s->d[b] = u16_at(p, 0), s->d_min[b] = u16_at(p, 1);
    put_words(s->scales + 8 * b, scales[0], scales[1]), put_words(s->mins + 8 * b, mins[0], mins[1]);
}

/* 16 scales with their mins, 64 bytes of two bits, d, d_min */
static void unpack_q2_k(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(84) {
        for (int g = 0; g < 16; g++) s.scales[16 * b + g] = p[g] & 15, s.mins[16 * b + g] = p[g] >> 4;
        s.d[b] = u16_at(p, 40), s.d_min[b] = u16_at(p, 41);
        unpack_super(Q2_K, p, b, to);
    }
    finish_scales(&s, 16, n, 1, 0, to);
}

/* 32 bytes of third bits, 64 of two bits, 16 scales of six bits, d */
static void unpack_q3_k(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(110) {
        q3_k_scales(p, s.scales + 16 * b);
        s.d[b] = u16_at(p, 54);
        unpack_super(Q3_K, p, b, to);
    }
    finish_scales(&s, 16, n, 1, 4, to);
}

/* d, d_min, scales and mins, 128 bytes of nibbles */
static void unpack_q4_k(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(144) {
        six_bit_scales(p, b, &s);
        unpack_super(Q4_K, p, b, to);
    }
    finish_scales(&s, 8, n, 1, 0, to);
}

/* d, d_min, scales and mins, 32 bytes of fifth bits, 128 of nibbles */
static void unpack_q5_k(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(176) {
        six_bit_scales(p, b, &s);
        unpack_super(Q5_K, p, b, to);
    }
    finish_scales(&s, 8, n, 1, 0, to);
}

/* 128 bytes of nibbles, 64 of their two upper bits, 16 scales, d */
static void unpack_q6_k(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(210) {
        memcpy(s.scales + 16 * b, p + 192, 16);
        s.d[b] = u16_at(p, 104);
        unpack_super(Q6_K, p, b, to);
    }
    finish_scales(&s, 16, n, 1, 32, to);
}

/* d, the scales' two upper bits, their nibbles, 128 bytes of nibbles */
static void unpack_iq4_xs(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(136) {
        uint32_t high = u16_at(p, 1), low = u32_at(p, 1);
        UNROLL for (int g = 0; g < 8; g++)
            s.scales[8 * b + g] = (uint8_t)(((low >> 4 * g & 15) | (high >> 2 * g & 3) << 4) - 32);
        s.d[b] = u16_at(p, 0);
        unpack_super(IQ4_XS, p, b, to);
    }
    finish_scales(&s, 8, n, 1, 128, to);
}
