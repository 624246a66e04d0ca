/* GGUF's encodings of one to three bits, whose weights are looked up four or eight at a time in a
 * grid. The matrix's `scales` point at the grid, which has a byte for each weight. */

typedef uint8_t sign_bits[MOST_UNPACKED / 8 + 16];

INLINE void from_grid(const matrix *m, int width, int64_t index, uint8_t *to) {
    memcpy(to, m->scales + index * width, width);
}

/* Seven signs, and an eighth that makes the negative ones even in number. */
INLINE uint8_t with_parity(uint32_t seven) {
    return (uint8_t)((seven & 127) | __builtin_parity(seven & 127) << 7);
}

/* Turn magnitudes into levels around `zero`. */
INLINE void apply_signs(const sign_bits signs, uint8_t zero, int64_t n, unpacked *to) {
    for (int64_t at = 0; at < n; at += BLOCK) {
        UNROLL for (int part = 0; part < PARTS; part++) {
            bytes negative = bit_bytes(signs + at / 8, part);
            bytes size = (bytes)load(to->levels + at + part * sizeof(bytes));
            store_levels(to, at, part, (size ^ negative) - negative + zero);
        }
    }
}

/* For each eight weights i of block b. */
#define EACH_EIGHT for (int64_t i = 0, at = b * SUPER; i < 32; i++, at += 8)

INLINE uint8_t odd_nibble(const uint8_t *p, int64_t i) { return (p[i / 2] >> i % 2 * 4 & 15) * 2 + 1; }

/* d; for each 32, four indices, and a word of their signs and a scale */
static void unpack_iq2_xxs(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    sign_bits signs;
    EACH_SUPER(66) {
        s.d[b] = u16_at(p, 0);
        EACH_EIGHT {
            uint32_t word = u32_at(p + 6, i / 4 * 2);
            from_grid(m, 8, p[2 + i / 4 * 8 + i % 4], to->levels + at);
            signs[at / 8] = with_parity(word >> i % 4 * 7);
            s.scales[at / 32] = (uint8_t)((word >> 28) * 2 + 1);
        }
    }
    apply_signs(signs, 43, n, to);
    finish_scales(&s, 8, n, 0.125f, 43, to);
}

/* d, 32 indices of nine bits with their signs, 16 scales */
static void unpack_iq2_xs(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    sign_bits signs;
    EACH_SUPER(74) {
        s.d[b] = u16_at(p, 0);
        for (int g = 0; g < 16; g++) s.scales[16 * b + g] = odd_nibble(p + 66, g);
        EACH_EIGHT {
            from_grid(m, 8, u16_at(p + 2, i) & 511, to->levels + at);
            signs[at / 8] = with_parity(u16_at(p + 2, i) >> 9);
        }
    }
    apply_signs(signs, 43, n, to);
    finish_scales(&s, 16, n, 0.125f, 43, to);
}

/* d, 32 indices, their signs, their two upper bits, 16 scales */
static void unpack_iq2_s(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    sign_bits signs;
    EACH_SUPER(82) {
        s.d[b] = u16_at(p, 0);
        for (int g = 0; g < 16; g++) s.scales[16 * b + g] = odd_nibble(p + 74, g);
        memcpy(signs + 32 * b, p + 34, 32);
        EACH_EIGHT from_grid(m, 8, p[2 + i] | (p[66 + i / 4] >> i % 4 * 2 & 3) << 8, to->levels + at);
    }
    apply_signs(signs, 43, n, to);
    finish_scales(&s, 16, n, 0.125f, 43, to);
}

/* d, 64 indices; for each 32, a word of signs and a scale */
static void unpack_iq3_xxs(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    sign_bits signs;
    EACH_SUPER(98) {
        s.d[b] = u16_at(p, 0);
        EACH_EIGHT {
            uint32_t word = u32_at(p + 66, i / 4);
            UNROLL for (int k = 0; k < 2; k++) from_grid(m, 4, p[2 + 2 * i + k], to->levels + at + 4 * k);
            signs[at / 8] = with_parity(word >> i % 4 * 7);
            s.scales[at / 32] = (uint8_t)((word >> 28) * 2 + 1);
        }
    }
    apply_signs(signs, 62, n, to);
    finish_scales(&s, 8, n, 0.25f, 62, to);
}

/* d, 64 indices, their ninth bits, signs, 8 scales */
static void unpack_iq3_s(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    sign_bits signs;
    EACH_SUPER(110) {
        s.d[b] = u16_at(p, 0);
        for (int g = 0; g < 8; g++) s.scales[8 * b + g] = odd_nibble(p + 106, g);
        memcpy(signs + 32 * b, p + 74, 32);
        for (int i = 0; i < 64; i++)
            from_grid(m, 4, p[2 + i] | (p[66 + i / 8] >> i % 8 & 1) << 8, to->levels + b * SUPER + 4 * i);
    }
    apply_signs(signs, 15, n, to);
    finish_scales(&s, 8, n, 1, 15, to);
}

/* These grids hold 0, 8 or 16, for -1, 0 or 1. Each weight is an eighth above that, or below. */
INLINE void shifted_from_grid(const matrix *m, int64_t index, int below, uint8_t *to) {
    uint64_t eight;
    from_grid(m, 8, index, (uint8_t *)&eight);
    memcpy(to, &(uint64_t){eight + (below ? 0 : 0x0202020202020202)}, 8);
}

/* d, 32 indices; for each 32, their three upper bits, a scale and a shift */
static void unpack_iq1_s(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(50) {
        s.d[b] = u16_at(p, 0);
        EACH_EIGHT {
            uint32_t word = u16_at(p + 34, i / 4);
            shifted_from_grid(m, p[2 + i] | (word >> i % 4 * 3 & 7) << 8, word >> 15, to->levels + at);
            s.scales[at / 32] = (uint8_t)((word >> 12 & 7) * 2 + 1);
        }
    }
    finish_scales(&s, 8, n, 0.125f, 9, to);
}

/* 32 indices, their three upper bits and shifts; four words of four scales and a nibble of d */
static void unpack_iq1_m(const matrix *m, int64_t row, int64_t col, int64_t n, unpacked *to) {
    EACH_SUPER(56) {
        UNROLL for (int k = 0; k < 4; k++) s.d[b] |= u16_at(p + 48, k) >> 12 << 4 * k;
        EACH_EIGHT {
            uint32_t nibble = p[32 + i / 2] >> i % 2 * 4;
            shifted_from_grid(m, p[i] | (nibble & 7) << 8, nibble & 8, to->levels + at);
            s.scales[at / 16] = (uint8_t)((u16_at(p + 48, i / 8) >> i / 2 % 4 * 3 & 7) * 2 + 1);
        }
    }
    finish_scales(&s, 16, n, 0.125f, 9, to);
}
