/* Products of quants and int8 activations, written once over these primitives:
 *
 *   dot_add(sums, quants, x)     adds four products of unsigned and signed bytes to each word
 *   HALF_SUMS                    is 1 if it keeps them as two int16, which can overflow
 *   TOP_QUANT                    is the largest quant that it takes. Under 255, there is also
 *   dot_signed(sums, quants, x)  the same for signed quants
 *   dot_shorts(sums, a, b)       adds two products of int16 to each word
 *
 * For a few tokens, weights go from their strip straight into the multiply. More tokens share them
 * unpacked, and get the same bits. */
#pragma once

#include "super.h"
#include "unpacked.h"

/* How sums are formed: all that a kernel has to know of unpacked weights. */
typedef struct {
    int is_super, group;
    int steps;     /* words that `dot_add` can sum without overflow */
    int is_signed; /* quants are taken less 128, and then need no offset */
} summing;

INLINE summing summing_of(int64_t encoding) {
    const layout l = layouts[encoding];
    int steps = !HALF_SUMS || l.top_quant <= 16 ? 8 : l.top_quant <= 32 ? 4 : l.top_quant <= 64 ? 2 : 1;
    return (summing){is_super(encoding), l.group, MIN(steps, l.group / 4), l.top_quant > TOP_QUANT};
}

INLINE ivec dot_step(summing how, ivec sums, bytes quants, const int8_t *x) {
    bytes four = (bytes)splat_word((const uint8_t *)x);
#if TOP_QUANT < 255
    if (how.is_signed) return dot_signed(sums, quants ^ 128, four);
#endif
    return dot_add(sums, quants, four);
}

/* Byte i of each word, as `add_times` takes it. */
INLINE ivec small_scale_at(bytes scales, int i) {
    if (!HALF_SUMS) return (ivec)((uvec)scales << (24 - 8 * i)) >> 24;
    return (ivec)pick_bytes((uvec)every_other(scales, i % 2), i & 2 ? 0x03020302 : 0x01000100);
}

INLINE ivec add_times(ivec total, ivec sums, ivec scale) {
    return HALF_SUMS ? dot_shorts(total, sums, scale) : total + sums * scale;
}

INLINE ivec add_whole(ivec total, ivec sums) { return add_times(total, sums, (ivec){0} + (HALF_SUMS ? 0x10001 : 1)); }

INLINE ivec sums_of_two(summing how, const token_block *x, int pair) {
    return (ivec)splat_word((const uint8_t *)((how.group == 16 ? x->sums_16 : x->sums_32) + 2 * pair));
}

INLINE vec add_super(summing how, vec y, ivec total, ivec mins, vec d, vec d_min, const token_block *x) {
    vec own = to_float(total) * d;
    return madd(how.is_signed ? own : madd(to_float(mins), -d_min, own), splat(x->scale), y);
}

INLINE vec add_small(summing how, vec y, ivec total, vec scale, vec offset, const token_block *x, uint64_t group) {
    if (!how.is_signed) y = madd(offset, splat((how.group == 16 ? x->totals_16 : x->totals_32)[group]), y);
    return madd(to_float(total), scale * x->scales[group * how.group / 32], y);
}

/* The outputs from `row`, of which there are up to `count`. */
INLINE void write_outputs(const product *p, int64_t token, int64_t row, const vec *sums, int64_t count) {
    float *y = p->y[token] + p->column + row;
    const float *bias = p->bias ? p->bias + p->column + row : 0;
    for (int64_t i = 0; i < count; i += LANES, sums++)
        store_up_to(y + i, bias ? *sums + load_up_to(bias + i, count - i) : *sums, count - i);
}
