/* Attention over a token's chosen positions alone. They are copied together, some at a time, so that the
 * kernels find whole pages. */
#include "ops/attention.h"
#include "ops/ops.h"

enum { GATHERED = 256, ROWS_AHEAD = 4 };

static const int64_t in_order[GATHERED / PAGE] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

static int64_t copy_bytes(const pages *p) { return GATHERED * p->width * sizeof(float); }

int64_t gathering_bytes(const attention *a) {
    return copy_bytes(&a->keys) + copy_bytes(&a->shared_keys) + copy_bytes(&a->values)
        + result_floats(a, group_size(a)) * sizeof(float);
}

static pages gather(const attention_task *t, const pages *from, const int64_t *positions, int64_t count, uint8_t *to) {
    int64_t size = from->width * element_bytes(from);
    for (int64_t i = 0; size && i < count; i++) {
        const uint8_t *later = place_of(t, from, positions[MIN(i + ROWS_AHEAD, count - 1)], 0);
        for (int64_t at = 0; at < size; at += LINE) __builtin_prefetch(later + at);
        memcpy(to + i * size, place_of(t, from, positions[i], 0), size);
    }
    memset(to + count * size, 0, (round_up(count, PAGE) - count) * size);
    return (pages){to, from->type, from->heads, from->width, PAGE * size, 0, size};
}

/* Add one running softmax to another. */
static void fold(const attention_task *whole, const attention_task *part) {
    const attention *a = whole->attention;
    for (int64_t r = 0, stride = result_stride(a); r < group_size(a); r++) {
        float top = MAX(whole->tops[r], part->tops[r]);
        float kept = expf(whole->tops[r] - top), added = expf(part->tops[r] - top);
        if (kept != 1) scale_row(whole->results + r * stride, kept, a->values.width);
        cpu.vectors->add_scaled(whole->results + r * stride, part->results + r * stride, added, a->values.width);
        whole->tops[r] = top, whole->totals[r] = kept * whole->totals[r] + added * part->totals[r];
    }
}

static void attend_some(const attention_task *t, const int64_t *positions, int64_t count, attention_kernel *kernel,
                        void *scratch, uint8_t *memory) {
    const attention *a = t->attention;
    attention own = *a;
    own.queries += t->first_token * a->token_stride;
    own.keys = gather(t, &a->keys, positions, count, memory), memory += copy_bytes(&a->keys);
    own.shared_keys = gather(t, &a->shared_keys, positions, count, memory), memory += copy_bytes(&a->shared_keys);
    own.values = a->values.data == a->keys.data ? own.keys : gather(t, &a->values, positions, count, memory);
    const attention_metadata all = {.starts = in_order, .ends = &count};
    attention_task part = {&own, &all, in_order, t->head, .tokens = 1, .end = count};
    give_results(&part, (float *)(memory + copy_bytes(&a->values)));
    kernel(&part, scratch);
    fold(t, &part);
}

void attend_gathered(const attention_task *t, attention_kernel *kernel, void *scratch, uint8_t *memory) {
    int64_t positions[GATHERED], count = 0, group = group_size(t->attention);
    memset(t->results, 0, result_floats(t->attention, group) * sizeof(float));
    for (int64_t r = 0; r < group; r++) t->tops[r] = -0x1p127f;
    for (int64_t at = t->begin; at < t->end; at += BLOCK) {
        for (uint64_t bits = seen_by(t, 0, at); bits; bits &= bits - 1) {
            positions[count++] = at + __builtin_ctzll(bits);
            if (count == GATHERED) attend_some(t, positions, count, kernel, scratch, memory), count = 0;
        }
    }
    if (count) attend_some(t, positions, count, kernel, scratch, memory);
}
