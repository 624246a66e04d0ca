/* A token's activations, rounded to the narrow formats. A value that is not finite shows in its
 * scale, to which its sum times 0 is added. */

INLINE float largest_magnitude(const float *x, int n) {
    vec tops = {0};
    UNROLL for (int i = 0; i < n; i += LANES) tops = larger(tops, (vec)((uvec)load(x + i) & 0x7fffffff));
    return largest(tops);
}

/* 32 of them times `inverse`, as bytes. Returns the sums of each 16, and zeros. */
INLINE quad round_to_bytes(int is_rest, const float *x, float inverse, int8_t *restrict to) {
    vec totals[2] = {{0}}, rounded[32 / LANES];
    UNROLL for (int i = 0; i < 32 / LANES; i++) {
        vec exact = load(x + i * LANES) * inverse;
        rounded[i] = exact + 0x1.8p23f; /* into the lowest byte */
        if (is_rest) rounded[i] = (exact - (rounded[i] - 0x1.8p23f)) * 254 + 0x1.8p23f;
        totals[i * LANES / 16] += rounded[i] - 0x1.8p23f;
    }
    for (int i = 0; i < 32; i++) to[i] = (int8_t)u32_at((const uint8_t *)rounded, i);
    return sums(totals[0], totals[1], (vec){0}, (vec){0});
}

INLINE float inverse_of(float top) { return top > 1e-30f ? 127 / top : 0; }

INLINE void prepare_groups(int is_rest, const float *x, int64_t n, token_block *blocks) {
    for (int64_t at = 0; at < n; at += 32) {
        token_block *to = blocks + at / SUPER;
        int64_t g = at % SUPER / 32;
        float top = largest_magnitude(x + at, 32);
        quad totals = round_to_bytes(is_rest, x + at, inverse_of(top), to->quants + 32 * g);
        float scale = to->scales[g] = top / (is_rest ? 127 * 254 : 127) + 0 * (totals[0] + totals[1]);
        to->totals_16[2 * g] = scale * totals[0], to->totals_16[2 * g + 1] = scale * totals[1];
        to->totals_32[g] = scale * (totals[0] + totals[1]);
    }
}

INLINE int place_of_sum(int group) { return group / 4 * 4 + group % 2 * 2 + group / 2 % 2; }

static void prepare_supers(const float *x, int64_t n, token_block *to) {
    for (; n > 0; n -= SUPER, x += SUPER, to++) {
        float top = largest_magnitude(x, SUPER), inverse = inverse_of(top), all = 0;
        UNROLL for (int g = 0; g < SUPER / 32; g++) {
            quad totals = round_to_bytes(0, x + 32 * g, inverse, to->quants + 32 * g);
            UNROLL for (int i = 0; i < 2; i++)
                to->sums_16[place_of_sum(2 * g + i)] = (int16_t)to_bits(totals[i] + 0x1.8p23f);
            to->sums_32[place_of_sum(g)] = (int16_t)to_bits(totals[0] + totals[1] + 0x1.8p23f);
            all += totals[0] + totals[1];
        }
        to->scale = top / 127 + 0 * all;
    }
}

INLINE uvec rounded_to_bf16(const float *x) {
    uvec bits = (uvec)load(x);
    return (uvec)choose(load(x) == load(x), (vec)(bits + 0x7fff + (bits >> 16 & 1)), splat(NAN));
}

static void prepare_pairs(const float *x, int64_t n, float *to) {
    for (; n > 0; n -= 32, x += 32, to += 16) {
        UNROLL for (int i = 0; i < 16; i += LANES) {
            uvec first = rounded_to_bf16(x + i), second = rounded_to_bf16(x + 16 + i);
            store(to + i, (vec)(first >> 16 | (second & 0xffff0000)));
        }
    }
}

static void prepare_split(const float *x, int64_t n, token_block *to) {
    prepare_groups(0, x, n, to);
    bytes order;
    UNROLL for (int i = 0; i < 4 * LANES; i++) order[i] = i % 16 / 8 * 8 + i % 4 * 2 + i / 4 % 2;
    for (int64_t at = 0; at < n; at += sizeof(bytes)) {
        float *own = (float *)(to[at / SUPER].quants + at % SUPER);
        store(own, (vec)shuffle_bytes((bytes)load(own), order));
    }
}

/* n is a multiple of 32, or of SUPER for BYTES_256. */
static void prepare(int format, const float *x, int64_t n, uint8_t *to) {
    if (format == PAIRS) prepare_pairs(x, n, (float *)to);
    if (format == BYTES_256) prepare_supers(x, n, (token_block *)to);
    if (format == BYTES_32) prepare_groups(0, x, n, (token_block *)to);
    if (format == SPLIT) prepare_split(x, n, (token_block *)to);
    if (format == REST) prepare_groups(1, x, n, (token_block *)to);
}
