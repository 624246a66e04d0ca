/* What every instruction set builds from its primitives. */
#pragma once

/* table[index], for a table of 16 bytes. */
INLINE bytes lookup(const uint8_t *table, bytes index) { return shuffle_bytes(sixteen_each(table), index); }

/* Each 16-byte lane from `step` bytes after the one before. */
INLINE vec gather_quads(const uint8_t *p, int64_t step) {
    const uint8_t *from[LANES / 4];
    UNROLL for (int i = 0; i < LANES / 4; i++) from[i] = p + i * step;
    return quads_at(from, 0);
}

/* Within each 16-byte lane, word j of in[i] becomes word i of out[j]. */
INLINE void transpose_quads(const vec in[4], vec out[4]) {
    vec mixed[4];
    UNROLL for (int i = 0; i < 2; i++) {
        mixed[2 * i] = zip_words_low(in[i], in[i + 2]);
        mixed[2 * i + 1] = zip_words_high(in[i], in[i + 2]);
    }
    UNROLL for (int i = 0; i < 2; i++) {
        out[2 * i] = zip_words_low(mixed[i], mixed[i + 2]);
        out[2 * i + 1] = zip_words_high(mixed[i], mixed[i + 2]);
    }
}
