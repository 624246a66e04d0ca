/* Up to SUPER columns of LANES rows, in one form for all encodings. Each lane is a row. */
#pragma once

#include "layouts.h"

typedef struct unpacked {
    bytes quants[SUPER / 4];
    union {
        struct {
            vec scales[SUPER / 16], offsets[SUPER / 16];
        };
        struct {
            ivec small_scales[SUPER / 16]; /* each in its word's lower half, at least */
            ivec mins[SUPER / 32];         /* two to a word: groups 0 and 2, 1 and 3, 4 and 6... */
            vec d, d_min;
        };
    };
} unpacked;

/* Columns [begin, end) of them as floats, in whole groups. Each goes `stride` after the one before. */
INLINE void widen_quants(int64_t encoding, const unpacked *u, int64_t begin, int64_t end, float *restrict to,
                         int64_t stride) {
    for (int64_t col = begin; col < end; col += 16) {
        int64_t g = layouts[encoding].group == 16 ? col / 16 : col / 32;
        vec scale = u->scales[g], offset = u->offsets[g];
        if (is_super(encoding)) {
            scale = u->d * to_float((ivec)((uvec)u->small_scales[g] << 16) >> 16);
            offset = -u->d_min * to_float((ivec)((uvec)u->mins[g / 4 * 2 + g % 2] << (g & 2 ? 0 : 16)) >> 16);
        }
        const int64_t apart = is_split(encoding) ? 2 : 1, second = is_split(encoding) ? 1 : 4;
        UNROLL for (int i = 0; i < 16; i++) {
            float *own = to + (col - begin + i / 8 * 8 + i / 4 % 2 * second + i % 4 * apart) * stride;
            uvec four = (uvec)u->quants[col / 4 + i / 4];
            store(own, madd(to_float((ivec)(four >> i % 4 * 8 & 255)), scale, offset));
        }
    }
}
