/* Writes to paged KV memory, and attention for sequences that add one token. */
#include "core.h"

#include <stdlib.h>

/* One layer's keys or values, [page][head][position][D]. Strides count bytes. */
typedef struct {
    uint8_t *data;
    int64_t type, heads, page_size, width, page_stride, head_stride;
} pages;

/* Sequences that each add one token: s sees positions [starts[s], ends[s]) of the pages in its row
 * of `tables`. */
typedef struct {
    const int64_t *tables, *starts, *ends;
    int64_t table_stride, sequences;
} decoding;

/* Both round to nearest, ties to even. */
INLINE uint16_t to_bf16(float v) {
    uint32_t bits = to_bits(v);
    return v != v ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE uint16_t to_f16(float v) {
    uint32_t sign = to_bits(v) >> 16 & 0x8000, bits = to_bits(v) & 0x7fffffff;
    if (v != v) return 0x7e00;
    if (fabsf(v) >= 65520.0f) return sign | 0x7c00;
    if (fabsf(v) < 0x1p-14f) return sign | (to_bits(fabsf(v) + 0.5f) & 0x7ff);
    return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

static uint8_t *position_in(const pages *p, int64_t page, int64_t head, int64_t position) {
    int64_t row_bytes = p->width * (p->type == F32 ? 4 : 2);
    return p->data + page * p->page_stride + head * p->head_stride + position * row_bytes;
}

/* Write x[head][t] to places[t], which is page * page_size + position. Strides count floats. */
void moe_store(const pages *p, const float *x, int64_t head_stride, int64_t token_stride,
               const int64_t *places, int64_t tokens) {
    int64_t width = p->width;
    for (int64_t t = 0; t < tokens; t++) {
        for (int64_t h = 0; h < p->heads; h++) {
            const float *from = x + h * head_stride + t * token_stride;
            uint16_t *to = (void *)position_in(p, places[t] / p->page_size, h, places[t] % p->page_size);
            if (p->type == F32) memcpy(to, from, 4 * width);
            else if (p->type == BF16) for (int64_t i = 0; i < width; i++) to[i] = to_bf16(from[i]);
            else for (int64_t i = 0; i < width; i++) to[i] = to_f16(from[i]);
        }
    }
}

/* Positions [first, end) of one head of one sequence, as far as `first`'s page holds them. */
static matrix page_matrix(const pages *p, const int64_t *table, int64_t head, int64_t first,
                          int64_t end) {
    int64_t position = first % p->page_size;
    return (matrix){.encoding = p->type, .rows = MIN(end - first, p->page_size - position),
                    .cols = p->width, .data = position_in(p, table[first / p->page_size], head, position)};
}

/* The `group` query heads that share KV head `head`, over positions [begin, end). */
static int attend_head(const pages *keys, const pages *values, const int64_t *table, int64_t head,
                       int64_t begin, int64_t end, int64_t group, const float *const *queries,
                       float scale, const float *sinks, float *out) {
    int64_t length = end - begin;
    float *scores = malloc(group * length * sizeof(float)), *rows[group], *outs[group], totals[group];
    if (!scores) return 1;
    for (int64_t g = 0; g < group; g++) rows[g] = scores + g * length, outs[g] = out + g * values->width;
    matrix m;
    for (int64_t at = begin; at < end; at += m.rows) {
        m = page_matrix(keys, table, head, at, end);
        active_isa->multiply(&(product){&m, group, queries, rows, at - begin, 0}, 0, m.rows);
    }
    for (int64_t i = 0; i < group * length; i++) scores[i] *= scale;
    for (int64_t g = 0; g < group; g++)
        totals[g] = active_isa->exponentiate(rows[g], length, sinks ? sinks[g] : -INFINITY);
    memset(out, 0, group * values->width * sizeof(float));
    for (int64_t at = begin; at < end; at += m.rows) {
        m = page_matrix(values, table, head, at, end);
        active_isa->accumulate(&(product){&m, group, (const float **)rows, outs, 0, 0}, 0, m.cols);
        for (int64_t g = 0; g < group; g++) rows[g] += m.rows;
    }
    for (int64_t g = 0; g < group; g++)
        for (int64_t i = 0; i < values->width; i++) outs[g][i] /= totals[g];
    free(scores);
    return 0;
}

/* out[s][head] = the attention of q[head][s]. Returns 1 when memory ran out. */
int moe_attend(const pages *keys, const pages *values, const decoding *d, const float *q,
               int64_t heads, int64_t head_stride, int64_t token_stride, float scale,
               const float *sinks, float *out, int64_t threads) {
    int64_t group = heads / keys->heads;
    int failed = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(| : failed)
    for (int64_t task = 0; task < d->sequences * keys->heads; task++) {
        int64_t s = task / keys->heads, head = task % keys->heads;
        const float *queries[group];
        for (int64_t g = 0; g < group; g++)
            queries[g] = q + (head * group + g) * head_stride + s * token_stride;
        failed |= attend_head(keys, values, d->tables + s * d->table_stride, head, d->starts[s],
                              d->ends[s], group, queries, scale, sinks ? sinks + head * group : 0,
                              out + task * group * values->width);
    }
    return failed;
}

/* The first half of a Llama-style layer. */
typedef struct {
    const matrix *qkv, *output;
    const float *input_norm, *output_norm;
    const float *qkv_bias, *output_bias, *q_norm, *k_norm; /* each may be null */
    int64_t qkv_count, output_count, hidden, heads, width;
    float eps, scale, residual_scale, input_scale;
} block;

static void rotate(float *head, int64_t width, const float *cos, const float *sin) {
    int64_t half = width / 2;
    for (int64_t i = 0; i < half; i++) {
        float first = head[i], second = head[half + i];
        head[i] = first * cos[i] - second * sin[i];
        head[half + i] = second * cos[half + i] + first * sin[half + i];
    }
}

/* qkv[t] = the rotated queries and keys of x[t]'s norm, and its values, side by side. The keys and
 * values also go to their `places` in the pages. */
int moe_block_project(const block *b, const float *x, const float *cos, const float *sin,
                      const pages *keys, const pages *values, const int64_t *places,
                      int64_t tokens, float *qkv, int64_t threads) {
    int64_t hidden = b->hidden, width = b->width, rotated = b->heads + keys->heads;
    int64_t stride = (rotated + values->heads) * width;
    float *normed = malloc(tokens * hidden * sizeof(float));
    if (!normed) return 1;
    moe_rms_norm(x, b->input_norm, b->eps, normed, tokens, hidden, threads);
    int failed =
        moe_linear(b->qkv, b->qkv_count, normed, tokens, hidden, b->qkv_bias, qkv, stride, threads);
    free(normed);
    if (failed) return 1;
#pragma omp parallel for num_threads(threads) if (tokens > 32)
    for (int64_t t = 0; t < tokens; t++) {
        float *head = qkv + t * stride;
        for (int64_t h = 0; h < rotated; h++, head += width) {
            const float *norm = h < b->heads ? b->q_norm : b->k_norm;
            if (norm) active_isa->rms_norm(head, norm, b->eps, head, width);
            rotate(head, width, cos + t * width, sin + t * width);
        }
        moe_store(keys, head - keys->heads * width, width, 0, places + t, 1);
        moe_store(values, head, width, 0, places + t, 1);
    }
    return 0;
}

/* total[t] = x[t] plus the projection of attended[t], and normed[t] = its norm. */
int moe_block_finish(const block *b, const float *x, const float *attended, int64_t tokens,
                     float *total, float *normed, int64_t threads) {
    int64_t hidden = b->hidden;
    if (moe_linear(b->output, b->output_count, attended, tokens, b->heads * b->width,
                   b->output_bias, total, hidden, threads))
        return 1;
#pragma omp parallel for num_threads(threads) if (tokens > 32)
    for (int64_t at = 0; at < tokens * hidden; at += hidden) {
        for (int64_t i = at; i < at + hidden; i++)
            total[i] = x[i] * b->input_scale + total[i] * b->residual_scale;
        active_isa->rms_norm(total + at, b->output_norm, b->eps, normed + at, hidden);
    }
    return 0;
}

/* Project, attend and finish, for sequences that each add one token. */
int moe_block_decode(const block *b, const float *x, const float *cos, const float *sin,
                     const pages *keys, const pages *values, const int64_t *places,
                     const decoding *d, float *total, float *normed, int64_t threads) {
    int64_t tokens = d->sequences, stride = (b->heads + keys->heads + values->heads) * b->width;
    float *qkv = malloc(tokens * (stride + b->heads * b->width) * sizeof(float));
    if (!qkv) return 1;
    float *attended = qkv + tokens * stride;
    int failed =
        moe_block_project(b, x, cos, sin, keys, values, places, tokens, qkv, threads) ||
        moe_attend(keys, values, d, qkv, b->heads, b->width, stride, b->scale, 0, attended, threads) ||
        moe_block_finish(b, x, attended, tokens, total, normed, threads);
    free(qkv);
    return failed;
}
