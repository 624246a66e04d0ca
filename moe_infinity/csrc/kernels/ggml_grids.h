/* GGUF's encodings of one to three bits, whose weights are looked up four or eight at a time in a
 * grid. The matrix's `scales` point at the grid, which has a byte for each weight. */

/* For each of a byte's bits, a byte of ones or of zeros. */
#define ONES_IF(i, bit) ((uint64_t)((i) >> (bit) & 1) * 255 << 8 * (bit))
#define FOUR_BITS(i, bit) (ONES_IF(i, bit) | ONES_IF(i, bit + 1) | ONES_IF(i, bit + 2) | ONES_IF(i, bit + 3))
#define SIGNS(i) (FOUR_BITS(i, 0) | FOUR_BITS(i, 4))
/* Seven signs, and an eighth that makes the negative ones even in number. */
#define EVEN_SIGNS(i) SIGNS((i) | (0x6996 >> (((i) ^ (i) >> 4) & 15) & 1) << 7)
#define TIMES_4(f, i) f(i), f(i + 1), f(i + 2), f(i + 3)
#define TIMES_16(f, i) TIMES_4(f, i), TIMES_4(f, i + 4), TIMES_4(f, i + 8), TIMES_4(f, i + 12)
#define TIMES_64(f, i) TIMES_16(f, i), TIMES_16(f, i + 16), TIMES_16(f, i + 32), TIMES_16(f, i + 48)
#define TIMES_128(f, i) TIMES_64(f, i), TIMES_64(f, i + 64)

static const uint64_t any_signs[256] = {TIMES_128(SIGNS, 0), TIMES_128(SIGNS, 128)};
static const uint64_t even_signs[128] = {TIMES_128(EVEN_SIGNS, 0)};
static const uint64_t EACH_BYTE = 0x0101010101010101;

INLINE uint64_t eight_at(const uint8_t *grid, uint64_t index) {
    uint64_t eight;
    memcpy(&eight, grid + 8 * index, 8);
    return eight;
}

INLINE uint64_t fours_at(const uint8_t *grid, uint64_t first, uint64_t second) {
    return u32_at(grid, first) | (uint64_t)u32_at(grid, second) << 32;
}

/* Eight magnitudes, none above `zero`, as quants around it. */
INLINE uint64_t around(uint8_t zero, uint64_t sizes, uint64_t negative) {
    return zero * EACH_BYTE + sizes - 2 * (sizes & negative);
}

/* As EACH_SUPER, with the `grid`. */
#define EACH_GRID_SUPER(size)                                                                      \
    const uint8_t *grid = m->scales;                                                               \
    EACH_SUPER(size)

/* For each 32 weights g of block b, and each eight i of those. */
#define EACH_32 for (uint64_t g = 0; g < 8; g++)
#define EIGHTS(value)                                                                              \
    UNROLL for (uint64_t i = 0; i < 4; i++)                                                        \
        memcpy(to->quants + b * SUPER + 32 * g + 8 * i, &(uint64_t){value}, 8)

INLINE uint8_t odd(uint32_t small) { return (uint8_t)(2 * small + 1); }

/* d; for each 32, four indices, and a word of their signs and a scale */
static void unpack_iq2_xxs(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_GRID_SUPER(66) {
        s.d[b] = u16_at(p, 0);
        EACH_32 {
            uint32_t word = u32_at(p + 6, 2 * g);
            s.scales[8 * b + g] = odd(word >> 28);
            EIGHTS(around(43, eight_at(grid, p[2 + 8 * g + i]), even_signs[word >> 7 * i & 127]));
        }
    }
    finish_scales(&s, 8, n, 0.125f, 43, to);
}

INLINE void odd_nibbles(uint8_t both, uint8_t *to) { to[0] = odd(both & 15), to[1] = odd(both >> 4); }

INLINE uint64_t iq2_xs_eight(const uint8_t *grid, uint32_t entry) {
    return around(43, eight_at(grid, entry & 511), even_signs[entry >> 9]);
}

/* d, 32 indices of nine bits with their signs, 16 scales */
static void unpack_iq2_xs(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_GRID_SUPER(74) {
        s.d[b] = u16_at(p, 0);
        EACH_32 {
            odd_nibbles(p[66 + g], s.scales + 16 * b + 2 * g);
            EIGHTS(iq2_xs_eight(grid, u16_at(p + 2, 4 * g + i)));
        }
    }
    finish_scales(&s, 16, n, 0.125f, 43, to);
}

/* d, 32 indices, their signs, their two upper bits, 16 scales */
static void unpack_iq2_s(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_GRID_SUPER(82) {
        s.d[b] = u16_at(p, 0);
        EACH_32 {
            const uint8_t *low = p + 2 + 4 * g;
            uint32_t high = p[66 + g] << 8;
            odd_nibbles(p[74 + g], s.scales + 16 * b + 2 * g);
            EIGHTS(around(43, eight_at(grid, low[i] | (high >> 2 * i & 0x300)), any_signs[low[32 + i]]));
        }
    }
    finish_scales(&s, 16, n, 0.125f, 43, to);
}

/* d, 64 indices; for each 32, a word of signs and a scale */
static void unpack_iq3_xxs(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_GRID_SUPER(98) {
        s.d[b] = u16_at(p, 0);
        EACH_32 {
            const uint8_t *low = p + 2 + 8 * g;
            uint32_t word = u32_at(p + 66, g);
            s.scales[8 * b + g] = odd(word >> 28);
            EIGHTS(around(62, fours_at(grid, low[2 * i], low[2 * i + 1]), even_signs[word >> 7 * i & 127]));
        }
    }
    finish_scales(&s, 8, n, 0.25f, 62, to);
}

/* d, 64 indices, their ninth bits, signs, 8 scales */
static void unpack_iq3_s(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_GRID_SUPER(110) {
        s.d[b] = u16_at(p, 0);
        EACH_32 {
            const uint8_t *low = p + 2 + 8 * g;
            uint32_t high = p[66 + g] << 8;
            s.scales[8 * b + g] = odd(p[106 + g / 2] >> g % 2 * 4 & 15);
#define IQ3_S_INDEX(k) (low[k] | (high >> (k) & 256))
            EIGHTS(around(15, fours_at(grid, IQ3_S_INDEX(2 * i), IQ3_S_INDEX(2 * i + 1)),
                          any_signs[p[74 + 4 * g + i]]));
        }
    }
    finish_scales(&s, 8, n, 1, 15, to);
}

/* These grids hold 0, 8 or 16, for -1, 0 or 1. Each weight is an eighth above that, or below. */
INLINE uint64_t shifted_at(const uint8_t *grid, uint32_t low, uint32_t high, int below) {
    return eight_at(grid, low | (high & 7) << 8) + (1 - below) * 2 * EACH_BYTE;
}

/* d, 32 indices; for each 32, their three upper bits, a scale and a shift */
static void unpack_iq1_s(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_GRID_SUPER(50) {
        s.d[b] = u16_at(p, 0);
        EACH_32 {
            uint32_t word = u16_at(p + 34, g);
            s.scales[8 * b + g] = odd(word >> 12 & 7);
            EIGHTS(shifted_at(grid, p[2 + 4 * g + i], word >> 3 * i, word >> 15));
        }
    }
    finish_scales(&s, 8, n, 0.125f, 9, to);
}

/* 32 indices, their three upper bits and shifts; four words of four scales and a nibble of d */
static void unpack_iq1_m(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_GRID_SUPER(56) {
        UNROLL for (int k = 0; k < 4; k++) s.d[b] |= u16_at(p + 48, k) >> 12 << 4 * k;
        EACH_32 {
            uint32_t word = u16_at(p + 32, g), two = u16_at(p + 48, g / 2) >> g % 2 * 6;
            s.scales[16 * b + 2 * g] = odd(two & 7), s.scales[16 * b + 2 * g + 1] = odd(two >> 3 & 7);
            EIGHTS(shifted_at(grid, p[4 * g + i], word >> 4 * i, word >> (4 * i + 3) & 1));
        }
    }
    finish_scales(&s, 16, n, 0.125f, 9, to);
}
