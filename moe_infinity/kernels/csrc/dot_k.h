/* One token times Q4_K or Q6_K, the two types of a Q4_K_M file, whose blocks ggml.h describes. Their
 * rows are often short, so levels go from memory straight into the multiply. Over dot.h's primitives. */

enum { K_BLOCK = 256, K_LEAD = 2048 /* bytes that prefetching runs ahead of the next GROUP */ };

/* As `spread`, from registers. All of its arguments but `scales` are constants. */
INLINE vec spread_from(const vec *scales, int first, int group) {
    vec own = scales[first / LANES];
#ifdef __clang__
    vec all;
    UNROLL for (int i = 0; i < LANES; i++) all[i] = own[first % LANES + 4 * i / group];
    return all;
#else
    ivec index;
    UNROLL for (int i = 0; i < LANES; i++) index[i] = first % LANES + 4 * i / group;
    return __builtin_shuffle(own, index);
#endif
}

INLINE vec add_block(vec acc, int group, const bytes levels[4 * PARTS], const uint8_t *x,
                     const vec *scales) {
    UNROLL for (int i = 0; i < 4 * PARTS; i++) {
        int at = i * sizeof(bytes);
        ivec products = dot_once(0, levels[i], (bytes)load(x + at));
        acc = madd(to_float(products), spread_from(scales, at / group, group), acc);
    }
    return acc;
}

/* `small` has the 8 scales and the 8 mins, and `factors` the token's scales and negated sums. */
INLINE vec add_q4_k(vec acc, const uint8_t *p, const uint8_t *small, const uint8_t *x,
                    const float *factors) {
    vec d = widen_f16(p), scales[16 / LANES];
    bytes levels[4 * PARTS];
    UNROLL for (int g = 0; g < 16; g += LANES) {
        ivec is_min;
        UNROLL for (int i = 0; i < LANES; i++) is_min[i] = -(g + i >= 8);
        vec both = to_float(widen_i8(small + g)) * spread_from(&d, g / 8, 32) * load(factors + g);
        scales[g / LANES] = both, acc += (vec)((ivec)both & is_min);
    }
    UNROLL for (int i = 0; i < 4 * PARTS; i++)
        levels[i] = shifted_twice(p + 16 + i / PARTS * 32, i % PARTS, 0, 4) & 15;
    return add_block(acc, 32, levels, x, scales);
}

/* `factors` has the token's 16 scales, and then its sums times the zero point. */
INLINE vec add_q6_k(vec acc, const uint8_t *p, const uint8_t *x, const float *factors) {
    vec scales[16 / LANES];
    bytes levels[4 * PARTS];
    vec d = splat(widen_f16(p + 210 - 2 * LANES)[LANES - 1]);
    UNROLL for (int g = 0; g < 16; g += LANES) {
        vec own = to_float(widen_i8(p + 192 + g)) * d;
        scales[g / LANES] = own * load(factors + g), acc = madd(own, load(factors + 16 + g), acc);
    }
    UNROLL for (int i = 0; i < 4 * PARTS; i++) {
        int j = i / PARTS, part = i % PARTS;
        uvec low = (uvec)load(p + j / 2 * 64 + part * sizeof(bytes)) >> j % 2 * 4;
        uvec high = (uvec)shifted_twice(p + 128 + j / 2 * 32, part, j % 2 * 4, j % 2 * 4 + 2) << 4;
        levels[i] = (bytes)((low & 0x0f0f0f0f) | (high & 0x30303030));
    }
    return add_block(acc, 16, levels, x, scales);
}

INLINE void stream_k(int encoding, const product *p, int64_t row, int64_t end) {
    const matrix m = *p->weights;
    const int size = encoding == Q4_K ? 144 : 210, groups = encoding == Q4_K ? 8 : 16;
    const int64_t blocks = m.cols / K_BLOCK;
    const uint8_t *x = p->x->as[p->format];
    const float *x_scales = (const float *)(x + m.cols), *x_sums = (const float *)(x + sums_at(m.cols));
    float factors[blocks][32] ALIGNED;
    uint32_t small[blocks + 1][GROUP][4] ALIGNED;
    for (int64_t b = 0; b < blocks; b++) {
        UNROLL for (int g = 0; g < groups; g++) {
            factors[b][g] = x_scales[b * groups + g];
            factors[b][groups + g] = x_sums[b * groups + g] * (encoding == Q4_K ? -1 : -32);
        }
    }
    for (; row < end; row += GROUP) {
        const uint8_t *rows[GROUP];
        vec acc[GROUP] = {{0}};
        lookahead ahead = {(uintptr_t)m.data + (row + GROUP) * m.row_bytes + K_LEAD, ceil_div(size, 4)};
        UNROLL for (int r = 0; r < GROUP; r++) rows[r] = m.data + MIN(row + r, m.rows - 1) * m.row_bytes;
        /* Apart from the rest, as a vector cannot be loaded from words that were only just stored. */
        for (int64_t b = 0; b < blocks && encoding == Q4_K; b++)
            UNROLL for (int r = 0; r < GROUP; r++) six_bit_words(rows[r] + b * size, small[b][r], small[b][r] + 2);
        for (int64_t b = 0; b < blocks; b++) {
            UNROLL for (int r = 0; r < GROUP; r++) {
                const uint8_t *block = rows[r] + b * size, *own = x + b * K_BLOCK;
                UNROLL for (int i = 0; i < 4; i++) prefetch(&ahead);
                acc[r] = encoding == Q4_K ? add_q4_k(acc[r], block, (const uint8_t *)small[b][r], own, factors[b])
                                          : add_q6_k(acc[r], block, own, factors[b]);
            }
        }
        write_group(p, 0, row, sums(acc[0], acc[1], acc[2], acc[3]));
    }
}

static int stream_one(const product *p, int64_t row, int64_t end) {
    if (p->weights->encoding == Q4_K) stream_k(Q4_K, p, row, end);
    else if (p->weights->encoding == Q6_K) stream_k(Q6_K, p, row, end);
    else return 0;
    return 1;
}
