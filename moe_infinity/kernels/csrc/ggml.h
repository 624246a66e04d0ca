/* GGUF's integer encodings, unpacked as in levels.h. The comment on each gives its block's fields.
 * Those whose block has 256 weights take whole blocks. */

enum { SUPER = 256, MOST_SUPERS = MOST_UNPACKED / SUPER };

/* For each of 64 bits in turn, a byte of ones or of zeros: vector `part` of them. */
INLINE bytes bit_bytes(const uint8_t *bits, int part) {
    bytes byte, bit;
    _Pragma("GCC unroll 64") for (int i = 0; i < 4 * LANES; i++)
        byte[i] = (uint8_t)((part * 4 * LANES + i) / 8), bit[i] = (uint8_t)(1 << i % 8);
    return (bytes)((lookup(bits, byte) & bit) == bit);
}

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

static const uint8_t iq4_levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                       129, 141, 153, 166, 181, 197, 217, 241};

/* Each block ends in 16 bytes of nibbles, and has their fifth bits before those, if it has any. */
INLINE void unpack_nibble_blocks(const uint8_t *p, int size, int five_bits, const uint8_t *table,
                                 int64_t n, uint8_t *to) {
    for (p += size - 16; n > 0; n -= BLOCK, p += 2 * size, to += BLOCK) {
        uint64_t bits[2] = {five_bits ? u32_at(p - 4, 0) | (uint64_t)u32_at(p - 4 + size, 0) << 32 : 0};
        UNROLL for (int part = 0; part < PARTS; part++) {
            bytes levels = block_nibbles(p, size, part);
            if (five_bits) levels |= bit_bytes((const uint8_t *)bits, part) & 16;
            store((float *)to + part * LANES, (vec)(table ? lookup(table, levels) : levels));
        }
    }
}

/* scale, [offset,] [fifth bits,] nibbles. Without a `zero`, it has an offset. */
#define SMALL_BLOCKS(name, size, five_bits, table, zero)                                           \
    static void name(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {         \
        const uint8_t *p = block_at(m, row, col, 32, size);                                        \
        gather_halves(p, size, n / 32, to->scales);                                                \
        if (zero) offsets_from_zero(zero, n / 32, to);                                             \
        else gather_halves(p + 2, size, n / 32, to->offsets);                                      \
        unpack_nibble_blocks(p, size, five_bits, table, n, to->levels);                            \
    }

SMALL_BLOCKS(unpack_q4_0, 18, 0, 0, 8)
SMALL_BLOCKS(unpack_q4_1, 20, 0, 0, 0)
SMALL_BLOCKS(unpack_q5_0, 22, 1, 0, 16)
SMALL_BLOCKS(unpack_q5_1, 24, 1, 0, 0)
SMALL_BLOCKS(unpack_iq4_nl, 18, 0, iq4_levels, 128)

/* a power of two, nibbles */
static void unpack_ggml_mxfp4(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    const uint8_t *p = block_at(m, row, col, 32, 17);
    uint8_t exponents[MOST_UNPACKED / 32 + LANES];
    memset(exponents + n / 32 / LANES * LANES, 127, LANES);
    for (int64_t i = 0; i < n / 32; i++) exponents[i] = p[17 * i];
    unpack_nibble_blocks(p, 17, 0, fp4_levels, n, to->levels);
    unpack_scales(E8M0, exponents, round_up(n / 32, LANES), 0.5f, 12, to);
}

/* scale, 32 signed bytes */
static void unpack_q8_0(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    typedef uint8_t block __attribute__((vector_size(32)));
    const uint8_t *p = block_at(m, row, col, 32, 34);
    gather_halves(p, 34, n / 32, to->scales);
    offsets_from_zero(128, n / 32, to);
    for (int64_t i = 0; i < n / 32; i++) {
        block levels;
        memcpy(&levels, p + 34 * i + 2, 32);
        levels ^= 128;
        memcpy(to->levels + 32 * i, &levels, 32);
    }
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

#define EACH_VECTOR UNROLL for (int j = 0; j < 4; j++) UNROLL for (int part = 0; part < PARTS; part++)
#define LEVELS(value) store_levels(to, b * SUPER + j * BLOCK, part, value)

INLINE void put_words(uint8_t *to, uint32_t first, uint32_t second) {
    memcpy(to, &(uint64_t){first | (uint64_t)second << 32}, 8);
}

INLINE void six_bit_scales(const uint8_t *p, int64_t b, group_scales *s) {
    uint32_t scales[2], mins[2];
    six_bit_words(p, scales, mins);
    s->d[b] = u16_at(p, 0), s->d_min[b] = u16_at(p, 1);
    put_words(s->scales + 8 * b, scales[0], scales[1]), put_words(s->mins + 8 * b, mins[0], mins[1]);
}

INLINE bytes two_bits(const uint8_t *p, int j, int part) {
    return shifted_twice(p + j / 2 * 32, part, j % 2 * 4, j % 2 * 4 + 2) & 3;
}

INLINE bytes one_bit(const uint8_t *p, int j, int part, int place) {
    return (bytes)((uvec)(shifted_twice(p, part, 2 * j, 2 * j + 1) & 1) << place);
}

/* 16 scales with their mins, 64 bytes of two bits, d, d_min */
static void unpack_q2_k(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(84) {
        for (int g = 0; g < 16; g++) s.scales[16 * b + g] = p[g] & 15, s.mins[16 * b + g] = p[g] >> 4;
        s.d[b] = u16_at(p, 40), s.d_min[b] = u16_at(p, 41);
        EACH_VECTOR LEVELS(two_bits(p + 16, j, part));
    }
    finish_scales(&s, 16, n, 1, 0, to);
}

/* 32 bytes of third bits, 64 of two bits, 16 scales of six bits, d */
static void unpack_q3_k(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(110) {
        UNROLL for (int i = 0; i < 4; i++) {
            uint32_t low = u32_at(p + 96, i % 2) >> i / 2 * 4, high = u32_at(p + 96, 2) >> 2 * i;
            uint32_t four = (((low & 0x0f0f0f0f) | (high & 0x03030303) << 4) + 0x60606060) ^ 0x80808080;
            memcpy(s.scales + 16 * b + 4 * i, &four, 4); /* each less 32 */
        }
        s.d[b] = u16_at(p, 54);
        EACH_VECTOR LEVELS(two_bits(p + 32, j, part) | one_bit(p, j, part, 2));
    }
    finish_scales(&s, 16, n, 1, 4, to);
}

/* d, d_min, scales and mins, 128 bytes of nibbles */
static void unpack_q4_k(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(144) {
        six_bit_scales(p, b, &s);
        EACH_VECTOR LEVELS(nibbles(p + 16 + 32 * j, part));
    }
    finish_scales(&s, 8, n, 1, 0, to);
}

/* d, d_min, scales and mins, 32 bytes of fifth bits, 128 of nibbles */
static void unpack_q5_k(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(176) {
        six_bit_scales(p, b, &s);
        EACH_VECTOR LEVELS(nibbles(p + 48 + 32 * j, part) | one_bit(p + 16, j, part, 4));
    }
    finish_scales(&s, 8, n, 1, 0, to);
}

/* 128 bytes of nibbles, 64 of their two upper bits, 16 scales, d */
static void unpack_q6_k(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(210) {
        memcpy(s.scales + 16 * b, p + 192, 16);
        s.d[b] = u16_at(p, 104);
        EACH_VECTOR {
            bytes low = (bytes)((uvec)load(p + j / 2 * 64 + part * sizeof(bytes)) >> j % 2 * 4) & 15;
            LEVELS(low | (bytes)((uvec)two_bits(p + 128, j, part) << 4));
        }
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
        unpack_nibble_blocks(p + 8, 16, 0, iq4_levels, SUPER, to->levels + b * SUPER);
    }
    finish_scales(&s, 8, n, 1, 128, to);
}
