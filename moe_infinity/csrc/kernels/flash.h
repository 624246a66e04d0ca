/* Attention, a BLOCK of positions at a time, with a running softmax. Keys and values are made into
 * panels once for all the task's queries, unless those are few. */
#include "flash_few.h"

INLINE void widen_row(int64_t type, const uint8_t *p, int64_t n, float *to) {
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) store(to + i, widen((int)type, p, i));
    for (; i < n; i++) to[i] = float_at(type, p, i);
    for (; i < BLOCK; i++) to[i] = 0;
}

INLINE void prefetch_rows(const uint8_t *row, const pages *p, int64_t rows) {
    for (int64_t r = 0; r < rows; r++, row += p->position_stride)
        for (int64_t i = 0; i < BLOCK * element_bytes(p); i += LINE) __builtin_prefetch(row + i, 0, 2);
}

/* n columns from `col`, of a BLOCK of positions. Those outside the task give any scores. */
static void fill_keys(const attention_task *t, const pages *p, int64_t first, int64_t col, int64_t n,
                      float *words) {
    for (int i = 0; i < BLOCK; i += LANES) {
        const uint8_t *rows = place_of(t, p, first + i, col);
        prefetch_rows(place_of(t, p, first + BLOCK + i, col), p, LANES);
        if (p->type == BF16 && n % 8 == 0) {
            transpose(WIDEN_NEIGHBOURS, rows, p->position_stride, n / 2, words + i);
        } else if (p->type == F32 && n % 4 == 0) {
            transpose(AS_THEY_ARE, rows, p->position_stride, n, words + i);
        } else {
            float wide[LANES][BLOCK] ALIGNED;
            for (int r = 0; r < LANES; r++) widen_row(p->type, rows + r * p->position_stride, n, wide[r]);
            transpose(AS_THEY_ARE, wide, sizeof *wide, n, words + i);
        }
    }
}

/* The same for values. Positions outside the task may hold anything, so they become zeros. */
static void fill_values(const attention_task *t, int64_t first, int64_t col, int64_t n, float *words) {
    const pages *p = &t->attention->values;
    for (int64_t page = first; page < MIN(first + BLOCK, t->end); page += PAGE) {
        const uint8_t *row = place_of(t, p, page, col);
        prefetch_rows(place_of(t, p, page + BLOCK, col), p, PAGE);
        for (int64_t at = page; at < page + PAGE; at++, row += p->position_stride, words += BLOCK) {
            if (at < t->begin || at >= t->end) memset(words, 0, BLOCK * sizeof(float));
            else if (n == BLOCK && p->type == BF16) widen_row(BF16, row, BLOCK, words);
            else if (n == BLOCK && p->type == F32) widen_row(F32, row, BLOCK, words);
            else widen_row(p->type, row, n, words);
        }
    }
}

/* Turn one row's scores into e^(score - top), where it has `seen` them. */
INLINE void weigh(const attention *a, float *scores, uint64_t seen, float *top, vec *total, float *result) {
    vec s[VECS], tops = splat(*top);
    UNROLL for (int j = 0; j < VECS; j++) {
        s[j] = load(scores + j * LANES) * a->scale;
        if (a->softcap) s[j] = a->softcap * tangent(s[j] / a->softcap);
        if (~seen) s[j] = masked(s[j], seen >> j * LANES);
        tops = larger(tops, s[j]);
    }
    float new_top = largest(tops);
    if (new_top > *top) {
        vec shrink = exponential(splat(*top - new_top));
        for (int64_t i = 0; i < a->values.width; i += LANES) store(result + i, load(result + i) * shrink);
        *total *= shrink, *top = new_top;
    }
    UNROLL for (int j = 0; j < VECS; j++) {
        s[j] = exponential(s[j] - new_top);
        store(scores + j * LANES, s[j]);
        *total += s[j];
    }
}

static void score_by_panels(const attention_task *t, int64_t at, const input *queries, int64_t count, float *scores) {
    const attention *a = t->attention;
    float words[BLOCK * BLOCK] ALIGNED;
    int64_t done = 0;
    for (const pages *p = &a->keys; p <= &a->shared_keys; done += p++->width) {
        for (int64_t col = 0; col < p->width; col += BLOCK) {
            panel keys = {words, done + col, MIN(BLOCK, p->width - col)};
            fill_keys(t, p, at, col, keys.depth, words);
            multiply_floats(&keys, queries, count, scores, BLOCK, &(lookahead){(uintptr_t)words, 0});
        }
    }
}

static void mix_by_panels(const attention_task *t, int64_t at, const input *probs, int64_t count, float *results) {
    const attention *a = t->attention;
    float words[BLOCK * BLOCK] ALIGNED;
    for (int64_t col = 0; col < a->values.width; col += BLOCK) {
        fill_values(t, at, col, MIN(BLOCK, a->values.width - col), words);
        multiply_floats(&(panel){words, 0, MIN(BLOCK, t->end - at)}, probs, count, results + col, result_stride(a),
                        &(lookahead){(uintptr_t)words, 0});
    }
}

static void attend(const attention_task *t, void *scratch) {
    const attention *a = t->attention;
    const int64_t *starts = t->metadata->starts + t->first_token, *ends = t->metadata->ends + t->first_token;
    int64_t group = a->heads / a->keys.heads, rows = t->tokens * group, stride = result_stride(a);
    float *scores = scratch;
    vec *totals = (vec *)(scores + rows * BLOCK);
    input *queries = (input *)(totals + rows), *probs = queries + rows;
    for (int64_t r = 0; r < rows; r++) {
        int64_t token = t->first_token + r / group, head = t->head * group + r % group;
        queries[r].as[FLOATS] = (void *)(a->queries + token * a->token_stride + head * a->head_stride);
        probs[r].as[FLOATS] = (void *)(scores + r * BLOCK);
        t->tops[r] = -0x1p127f, totals[r] = splat(0);
    }
    memset(t->results, 0, rows * stride * sizeof(float));

    const int is_direct = are_few(a, rows);
    int64_t from = 0, to = 0; /* the tokens that see any of the block */
    for (int64_t at = t->begin / PAGE * PAGE; at < t->end; at += BLOCK) {
        while (from < t->tokens && ends[from] <= at) from++;
        while (to < t->tokens && starts[to] < at + BLOCK) to++;
        int64_t first = from * group, count = MAX(0, to - from) * group;
        memset(scores + first * BLOCK, 0, count * BLOCK * sizeof(float));
        (is_direct ? score_directly : score_by_panels)(t, at, queries + first, count, scores + first * BLOCK);
        for (int64_t token = from, r = first; token < to; token++) {
            uint64_t seen = seen_by(t, token, at);
            for (int64_t last = r + group; r < last; r++)
                weigh(a, scores + r * BLOCK, seen, t->tops + r, totals + r, t->results + r * stride);
        }
        (is_direct ? mix_directly : mix_by_panels)(t, at, probs + first, count, t->results + first * stride);
    }
    for (int64_t r = 0; r < rows; r++) t->totals[r] = lane_sum(totals[r]);
}
