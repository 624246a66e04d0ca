/* Lossless packing of bfloat16: the low byte, and the high byte as an index into the matrix's 16
 * commonest. The rare weight whose high byte is not among them is listed as an exception. */
#include "core.h"

/* Where weight i of a block sits among its 64 low bytes. The order is the one that two byte
 * interleaves and a shift undo, in every 16-byte lane of a vector of any width. */
static int packed_position(int i) {
    int quad = i / 16, lane = i / 4 % 4, word = i % 4;
    return lane * 16 + quad / 2 * 8 + word * 2 + quad % 2;
}

/* After a packed matrix's blocks: 16 high bytes, each GROUP's first exception, the exceptions. */
static int64_t packed_table_at(int64_t rows, int64_t cols) {
    return rows * (cols / BLOCK) * PACKED_BYTES;
}

static int64_t packed_exceptions_at(int64_t rows, int64_t cols) {
    return packed_table_at(rows, cols) + 16 + 4 * (ceil_div(rows, GROUP) + 1);
}

/* Fill the table, and each high byte's index in it (16: none). Returns how many weights miss. */
static int64_t choose_table(const uint8_t *weights, int64_t count, uint8_t table[16],
                            uint8_t index[256]) {
    int64_t seen[256] = {0};
    for (int64_t i = 0; i < count; i++) seen[weights[2 * i + 1]]++;
    memset(index, 16, 256);
    for (uint8_t entry = 0; entry < 16; entry++) {
        int best = 0;
        for (int byte = 1; byte < 256; byte++)
            if (seen[byte] > seen[best]) best = byte;
        table[entry] = (uint8_t)best, index[best] = entry;
        count -= seen[best];
        seen[best] = -1;
    }
    return count;
}

static uint8_t *put_u32(uint8_t *to, uint32_t value) { return (uint8_t *)memcpy(to, &value, 4) + 4; }

int64_t moe_pack(const uint8_t *weights, int64_t rows, int64_t cols, uint8_t *out) {
    if (cols % BLOCK || cols >> 22) return 0;
    uint8_t table[16], index[256];
    int64_t missing = choose_table(weights, rows * cols, table, index);
    int64_t size = packed_exceptions_at(rows, cols) + 4 * missing;
    if (size >= 2 * rows * cols || missing >> 32) return 0;

    for (int64_t block = 0; block < rows * cols / BLOCK; block++) {
        const uint8_t *from = weights + 2 * BLOCK * block;
        uint8_t *to = out + PACKED_BYTES * block, entries[BLOCK];
        _Pragma("GCC unroll 64") for (int i = 0; i < BLOCK; i++) {
            to[packed_position(i)] = from[2 * i];
            entries[packed_position(i)] = index[from[2 * i + 1]] & 15;
        }
        for (int i = 0; i < BLOCK / 2; i++) to[BLOCK + i] = entries[i] | entries[i + BLOCK / 2] << 4;
    }

    uint8_t *starts = (uint8_t *)memcpy(out + packed_table_at(rows, cols), table, 16) + 16;
    uint8_t *list = out + packed_exceptions_at(rows, cols), *next = list;
    for (int64_t row = 0; row < rows; row += GROUP) {
        starts = put_u32(starts, (uint32_t)((next - list) / 4));
        for (int64_t col = 0; col < cols; col++) {
            for (int64_t r = 0; r < MIN(GROUP, rows - row); r++) {
                uint8_t high = weights[2 * ((row + r) * cols + col) + 1];
                if (index[high] == 16) next = put_u32(next, (uint32_t)(col << 10 | r << 8 | high));
            }
        }
    }
    put_u32(starts, (uint32_t)missing);
    return size;
}
