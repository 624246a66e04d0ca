/* One token times the usual integer encodings. Rows are often short, so quants go from memory
 * straight into the multiply. Over dot.h's primitives. */
#include "integers.h"

enum {
    ONE_LEAD = 4096,      /* bytes that prefetching runs ahead of the next GROUP */
    WIDEST_ONE = 1 << 16, /* columns, as their scales are on the stack */
};

INLINE vec quant_products(int encoding, bytes quants, const uint8_t *x) {
    int is_wide = encoding == INT8 || encoding == Q8_0 || encoding == IQ4_NL || encoding == IQ4_XS;
    return to_float(dot_once(is_wide && TOP_QUANT < 255, quants, (bytes)load(x)));
}

/* As `spread`, from registers, with every `step`th scale. All but `scales` are constants. */
INLINE vec spread_from(const vec *scales, int first, int group, int step) {
    vec own = scales[first / LANES];
#ifdef __clang__
    vec all;
    UNROLL for (int i = 0; i < LANES; i++) all[i] = own[first % LANES + 4 * i / group * step];
    return all;
#else
    ivec index;
    UNROLL for (int i = 0; i < LANES; i++) index[i] = first % LANES + 4 * i / group * step;
    return __builtin_shuffle(own, index);
#endif
}

/* ---- Nibbles as Q4_K and INT4 have them: 32 bytes hold a group in their low ones, and the next ----
 *
 * Here a group's two halves meet in one lane while they are integers, so there are half as many
 * sums to scale. The token's bytes are put in the matching order. */

INLINE void fold_token(const uint8_t *x, int64_t n, bytes *to) {
    for (int64_t at = 0; at < n; at += 4 * sizeof(bytes))
        UNROLL for (int i = 0; i < 4; i++) *to++ = (bytes)gather_quads(x + at + 16 * i, 64);
}

/* SUPER weights, which have eight scales. */
INLINE vec add_folded(vec acc, const uint8_t *p, uint8_t flipped, const bytes *x, const vec *scales) {
    UNROLL for (int part = 0; part < PARTS; part++, p += 2 * sizeof(bytes)) {
        vec a = load(p), b = load(p + sizeof(bytes));
        uvec first = (uvec)even_quads(a, b), second = (uvec)odd_quads(a, b);
        UNROLL for (int high = 0; high < 2; high++, x += 2, first >>= 4, second >>= 4) {
            ivec half = dot_add((ivec){0}, ((bytes)first & 15) ^ flipped, x[0]);
            ivec whole = dot_words(dot_add(half, ((bytes)second & 15) ^ flipped, x[1]));
            acc = madd(to_float(whole), spread_from(scales, part * LANES / 2 + high, 16, 2), acc);
        }
    }
    return acc;
}

/* ---- Groups of 32, each with a scale of its own ---- */

INLINE int is_fp4(int encoding) { return encoding == MXFP4 || encoding == GGML_MXFP4; }

INLINE float zero_quant(int encoding) {
    if (is_fp4(encoding)) return 12;
    return encoding == INT4 || encoding == Q4_0 ? 8 : encoding == Q5_0 ? 16 : 128;
}

INLINE void stream_groups(int encoding, const product *p, int64_t row, int64_t end) {
    const matrix m = *p->weights;
    const int size = stored_bytes(encoding), width = is_fp4(encoding) ? 1 : 2; /* of a scale */
    const int64_t groups = m.cols / 32, room = round_up(groups + 4, 16);
    const uint8_t *x = p->x->as[BYTES_32];
    const float *x_scales = (const float *)(x + m.cols), *x_sums = (const float *)(x + sums_at(m.cols));
    float scales[GROUP][room] ALIGNED;
    uint8_t copies[GROUP][2 * room] ALIGNED;
    memset(copies, 0, sizeof copies);
    const int64_t folded_groups = encoding == INT4 ? groups / 8 * 8 : 0;
    bytes folded[32 * folded_groups / sizeof(bytes) + 1];
    fold_token(x, 32 * folded_groups, folded);
    ivec lane;
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    for (; row < end; row += GROUP) {
        const uint8_t *rows[GROUP], *stored[GROUP];
        vec acc[GROUP] = {{0}};
        UNROLL for (int r = 0; r < GROUP; r++) {
            int64_t at = MIN(row + r, m.rows - 1);
            rows[r] = m.data + at * m.row_bytes, stored[r] = copies[r];
            if (encoding >= Q8_0)
                _Pragma("GCC unroll 8") for (int64_t g = 0; g < groups; g++)
                    memcpy(copies[r] + g * width, rows[r] + g * size, width);
            else if ((m.rows - at - 1) * groups >= LANES) stored[r] = m.scales + at * groups * width;
            else memcpy(copies[r], m.scales + at * groups * width, groups * width);
        }
        for (int64_t i = 0; encoding < Q8_0 && i < GROUP * groups * width; i += LINE)
            __builtin_prefetch((const void *)((uintptr_t)m.scales + (row + 4 * GROUP) * groups * width + i));
        for (int64_t g = 0; g < groups; g += LANES) {
            UNROLL for (int r = 0; r < GROUP; r++) {
                const uint8_t *from = stored[r] + g * width;
                vec own = is_fp4(encoding) ? widen_e8m0(from) * 0.5f
                          : encoding < Q8_0 ? (vec)(widen_u16(from) << 16) : widen_f16(from);
                own = (vec)((ivec)own & (lane < (int)(groups - g)));
                store(scales[r] + g, own * load(x_scales + g));
                acc[r] = madd(own, load(x_sums + g) * -zero_quant(encoding), acc[r]);
            }
        }
        lookahead ahead = {(uintptr_t)m.data + (row + GROUP) * m.row_bytes + ONE_LEAD, 2 * size};
        for (int64_t g = 0; g < folded_groups; g += 8) {
            UNROLL for (int r = 0; r < GROUP; r++) {
                vec eight[16 / LANES];
                memcpy(eight, scales[r] + g, sizeof eight);
                UNROLL for (int i = 0; i < 2; i++) prefetch(&ahead), ahead.at += ahead.stride;
                acc[r] = add_folded(acc[r], rows[r] + g * size, 8, folded + 32 * g / sizeof(bytes), eight);
            }
        }
        for (int64_t g = folded_groups; g < groups; g += 2) {
            UNROLL for (int r = 0; r < GROUP; r++) {
                prefetch(&ahead);
                UNROLL for (int part = 0; part < PARTS; part++) {
                    bytes quants = block_quants(encoding, rows[r] + g * size, part);
                    vec products = quant_products(encoding, quants, x + 32 * g + part * sizeof(bytes));
                    acc[r] = madd(products, spread(scales[r] + g + part * sizeof(bytes) / 32, 32), acc[r]);
                }
            }
        }
        write_group(p, 0, row, sums(acc[0], acc[1], acc[2], acc[3]));
    }
}

/* ---- Blocks of SUPER ---- */

INLINE int groups_in(int encoding) { return encoding == Q2_K || encoding == Q3_K || encoding == Q6_K ? 16 : 8; }

/* A Q4_K or Q5_K block's eight scales and then its eight mins, at these places. */
INLINE ivec six_bits(const uint8_t *p, ivec at) {
    uvec byte = (uvec)(at % 4 * 8), is_split = (uvec)(at % 8 >= 4), is_min = (uvec)(at >= 8);
    uvec own = (uvec)choose((ivec)is_min, (vec)splat_word(p + 8), (vec)splat_word(p + 4));
    uvec upper = own >> (byte + (is_split & 2)) & (63 ^ (is_split & 15));
    return (ivec)(upper | (splat_word(p + 12) >> (byte + (is_min & 4)) & (is_split & 15)));
}

/* For blocks of 8 groups: their scales and then their offsets, each times its factor. Returns acc
 * with the offsets added. */
INLINE vec scale_eight(int encoding, vec acc, const uint8_t *p, const float *factors, vec *scales) {
    vec d = widen_f16(p);
    UNROLL for (int g = 0; g < 16; g += LANES) {
        ivec at;
        UNROLL for (int i = 0; i < LANES; i++) at[i] = g + i;
        vec both = to_float(six_bits(p, at)) * spread_from(&d, g / 8, 32, 1);
        if (encoding == IQ4_XS) {
            uvec low = splat_word(p + 4) >> (uvec)(at % 8 * 4), high = splat_word(p) >> (uvec)(16 + at % 8 * 2);
            both = to_float((ivec)((low & 15) | (high & 3) << 4) - 32) * d[0];
        }
        both *= load(factors + g);
        scales[g / LANES] = both, acc += (vec)((ivec)both & (at >= 8));
    }
    return acc;
}

/* The same for blocks of 16 groups, which end in their float16s. `small` has Q3_K's scales. */
INLINE vec scale_sixteen(int encoding, vec acc, const uint8_t *p, const uint8_t *small,
                         const float *factors, vec *scales) {
    vec last = widen_f16(p + stored_bytes(encoding) - 2 * LANES);
    UNROLL for (int g = 0; g < 16; g += LANES) {
        ivec stored = widen_i8((encoding == Q2_K ? p : encoding == Q6_K ? p + 192 : small) + g);
        vec offset = to_float(encoding == Q2_K ? stored >> 4 & 15 : stored) * last[LANES - 1];
        vec scale = encoding == Q2_K ? to_float(stored & 15) * last[LANES - 2] : offset;
        scales[g / LANES] = scale * load(factors + g), acc = madd(offset, load(factors + 16 + g), acc);
    }
    return acc;
}

INLINE vec add_super(int encoding, vec acc, const uint8_t *p, const uint8_t *small, const uint8_t *x,
                     const float *factors) {
    const int group = SUPER / groups_in(encoding);
    vec scales[16 / LANES];
    if (group == 32) acc = scale_eight(encoding, acc, p, factors, scales);
    else acc = scale_sixteen(encoding, acc, p, small, factors, scales);
    if (encoding == Q4_K) return add_folded(acc, p + 16, 0, (const bytes *)x, scales);
    UNROLL for (int i = 0; i < 4 * PARTS; i++) {
        int at = i * sizeof(bytes);
        vec products = quant_products(encoding, super_quants(encoding, p, i / PARTS, i % PARTS), x + at);
        acc = madd(products, spread_from(scales, at / group, group, 1), acc);
    }
    return acc;
}

INLINE void stream_supers(int encoding, const product *p, int64_t row, int64_t end) {
    const matrix m = *p->weights;
    const int size = stored_bytes(encoding), groups = groups_in(encoding), lines = ceil_div(size, LINE);
    const float zero = encoding == Q6_K ? 32 : encoding == Q3_K ? 4 : encoding == IQ4_XS ? 128 : 1;
    const int64_t blocks = m.cols / SUPER;
    const uint8_t *x = p->x->as[p->format];
    const float *x_scales = (const float *)(x + m.cols), *x_sums = (const float *)(x + sums_at(m.cols));
    float factors[blocks][32] ALIGNED; /* the token's scales, and then what an offset multiplies */
    uint32_t small[blocks + 1][GROUP][4] ALIGNED;
    bytes folded[encoding == Q4_K ? m.cols / sizeof(bytes) : 1];
    if (encoding == Q4_K) fold_token(x, m.cols, folded), x = (const uint8_t *)folded;
    for (int64_t b = 0; b < blocks; b++) {
        UNROLL for (int g = 0; g < groups; g++) {
            factors[b][g] = x_scales[b * groups + g];
            factors[b][groups + g] = x_sums[b * groups + g] * -zero;
        }
    }
    for (; row < end; row += GROUP) {
        const uint8_t *rows[GROUP];
        vec acc[GROUP] = {{0}};
        lookahead ahead = {(uintptr_t)m.data + (row + GROUP) * m.row_bytes + ONE_LEAD, ceil_div(size, lines)};
        UNROLL for (int r = 0; r < GROUP; r++) rows[r] = m.data + MIN(row + r, m.rows - 1) * m.row_bytes;
        /* Apart from the rest, as a vector cannot be loaded from words that were only just stored. */
        for (int64_t b = 0; encoding == Q3_K && b < blocks; b++)
            UNROLL for (int r = 0; r < GROUP; r++) q3_k_scales(rows[r] + b * size, small[b][r]);
        for (int64_t b = 0; b < blocks; b++) {
            UNROLL for (int r = 0; r < GROUP; r++) {
                UNROLL for (int i = 0; i < lines; i++) prefetch(&ahead);
                acc[r] = add_super(encoding, acc[r], rows[r] + b * size, (const uint8_t *)small[b][r],
                                   x + b * SUPER, factors[b]);
            }
        }
        write_group(p, 0, row, sums(acc[0], acc[1], acc[2], acc[3]));
    }
}

static int stream_one(const product *p, int64_t row, int64_t end) {
#define STREAM_AS(how, encoding) case encoding: how(encoding, p, row, end); return 1;
    if (p->weights->cols > WIDEST_ONE) return 0;
    switch (p->weights->encoding) {
    STREAM_AS(stream_groups, INT8) STREAM_AS(stream_groups, INT4) STREAM_AS(stream_groups, MXFP4)
    STREAM_AS(stream_groups, Q8_0) STREAM_AS(stream_groups, Q4_0) STREAM_AS(stream_groups, Q5_0)
    STREAM_AS(stream_groups, IQ4_NL) STREAM_AS(stream_groups, GGML_MXFP4)
    STREAM_AS(stream_supers, Q2_K) STREAM_AS(stream_supers, Q3_K) STREAM_AS(stream_supers, Q4_K)
    STREAM_AS(stream_supers, Q5_K) STREAM_AS(stream_supers, Q6_K) STREAM_AS(stream_supers, IQ4_XS)
    }
    return 0;
}
