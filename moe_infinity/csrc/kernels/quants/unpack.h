/* From a strip of any integer encoding to `unpacked`. */
#include "dot.h"

INLINE void unpack_super(int encoding, block b, unpacked *restrict to) {
    const int groups = SUPER / layouts[encoding].group;
    grid_indices indices;
    store_indices(encoding, b, &indices);
    UNROLL for (int g = 0; g < SUPER / 32; g++) {
        looked_up found;
        if (LANES < 16) OPAQUE(b.words);
        if (has_grid(encoding)) found = look_up(encoding, b, g, &indices);
        UNROLL for (int k = 0; k < 8; k++) to->quants[8 * g + k] = super_quants(encoding, b, &found, g, k);
    }
    UNROLL for (int w = 0; w < groups / 4; w++) {
        bytes scales = super_scales(encoding, b, w);
        ivec even = super_mins(encoding, b, w, 0), odd = super_mins(encoding, b, w, 1);
        UNROLL for (int i = 0; i < 4; i++) to->small_scales[4 * w + i] = small_scale_at(scales, i);
        to->mins[2 * w] = even, to->mins[2 * w + 1] = odd;
    }
    affine d = super_d(encoding, b);
    to->d = d.scale, to->d_min = d.offset;
}

INLINE void unpack_small(int encoding, const span *s, int part, int64_t n, unpacked *restrict to) {
    const int each = 32 / layouts[encoding].group;
    for (uint64_t g = 0; g < (uint64_t)n / 32; g++) {
        block b = block_of(encoding, s, part, g);
        UNROLL for (int k = 0; k < 8; k++) to->quants[8 * g + k] = small_quants(encoding, b, g, k);
        UNROLL for (int i = 0; i < each; i++) {
            affine own = small_scale(encoding, s, b, part, each * g + i);
            to->scales[each * g + i] = own.scale, to->offsets[each * g + i] = own.offset;
        }
    }
}

INLINE void unpack_as(int encoding, const matrix *m, int64_t row, int64_t col, unpacked *to, read_ahead *shared) {
    read_ahead ahead = {shared->at, shared->end, .repeats = 1}; /* a constant, for the compiler */
    int64_t n = MIN(SUPER, m->cols - col);
    span s;
    open_span(encoding, m, row, col, n, &s, &ahead);
    *shared = ahead;
    for (int part = 0; part < STRIP_VECS; part++) {
        if (STRIP_VECS > 1) OPAQUE(part);
        if (is_super(encoding)) unpack_super(encoding, block_of(encoding, &s, part, 0), to + part);
        else unpack_small(encoding, &s, part, n, to + part);
    }
}

#define UNPACKER(name)                                                                             \
    static void unpack_##name(const matrix *m, int64_t row, int64_t col, unpacked *to, read_ahead *ahead) { \
        unpack_as(name, m, row, col, to, ahead);                                                   \
    }
EACH_SMALL(UNPACKER) EACH_SUPER(UNPACKER)

#define UNPACKER_ROW(name) [name] = unpack_##name,
static void (*const unpackers[])(const matrix *, int64_t, int64_t, unpacked *, read_ahead *) = {
    EACH_SMALL(UNPACKER_ROW) EACH_SUPER(UNPACKER_ROW)};

static void unpack(const matrix *m, int64_t row, int64_t col, unpacked *to) {
    unpackers[m->encoding](m, row, col, to, &(read_ahead){0});
}
