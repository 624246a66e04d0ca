/* Pool each group of tokens' keys into an entry.
 *
 * A sequence's tail is as transformers has it: the rows of its open group, after those of the last whole one
 * if groups overlap, and zeros for tokens that it lacks. A row is a key and its gates; or, for a mean, a key
 * and its cosines and sines, each twice. */
#include "ops/attention.h"
#include "ops/ops.h"

enum { NO_POOLING, MEAN, GATED }; /* as `Pooling` in model/ops.py */

typedef struct {
    const compress_op *op;
    const compressed_state *state;
    const scan_metadata *each;
    const int64_t *places;
    const float *angles;
    rows keys, own; /* the input's, and the step's rows */
} compression;

static int64_t row_width(const compress_op *op) {
    return op->pooling == MEAN ? op->width + 4 * op->rope.pairs : 2 * op->width << op->overlaps;
}

static int64_t tail_rows(const compress_op *op) { return op->group << op->overlaps; }

/* The index of the first row in the tail of a sequence of this length. */
static int64_t tail_start(const compress_op *op, int64_t length) {
    return (length / op->group - op->overlaps) * op->group;
}

/* The row at `index` of a sequence, as it is at this length. Null stands for zeros. */
static const float *row_at(const compression *c, int64_t sequence, int64_t index, int64_t length) {
    int64_t begin = c->each->begins[sequence];
    if (index < 0 || index >= length) return 0;
    if (index >= begin) return row(c->own, c->each->bounds[sequence] + index - begin);
    const float *tail = c->state->tail.data + c->each->own[sequence] * c->state->tail.stride;
    return tail + (index - tail_start(c->op, begin)) * row_width(c->op);
}

static void layer_norm(const compress_op *op, float *x) {
    float mean = 0;
    for (int64_t i = 0; i < op->width; i++) mean += x[i] / (float)op->width;
    for (int64_t i = 0; i < op->width; i++) x[i] -= mean;
    cpu.vectors->rms_norm(x, op->key_norm.weight, op->key_norm.eps, x, op->width);
    cpu.vectors->add_scaled(x, op->key_norm_bias, 1, op->width);
}

static void store_entry(const compression *c, float *entry, const float *angles, int64_t token) {
    const norm_op *norm = &c->op->entry_norm;
    if (norm->weight) cpu.vectors->rms_norm(entry, norm->weight, norm->eps, entry, c->op->width);
    rotate(&c->op->rope, angles, 0, entry);
    store_token(&c->state->entries, entry, 0, c->places[token]);
}

static void make_rows(const void *context, int64_t begin, int64_t end) {
    const compression *c = context;
    const compress_op *op = c->op;
    for (int64_t t = begin, pairs = op->rope.pairs; t < end; t++) {
        const float *angles = c->angles + 2 * t * pairs;
        if (op->key_norm.weight) layer_norm(op, row(c->keys, t));
        if (op->pooling == NO_POOLING) store_entry(c, row(c->keys, t), angles, t);
        if (op->pooling != MEAN) continue;
        float *own = memcpy(row(c->own, t), row(c->keys, t), op->width * sizeof(float));
        for (int i = 0; i < 4; i++) memcpy(own + op->width + i * pairs, angles + i / 2 * pairs, pairs * sizeof(float));
    }
}

static void pool_by_gates(const compress_op *op, const float *const *all, int is_first, float *entry) {
    int64_t n = tail_rows(op), skipped = is_first * (n - op->group), key_width = op->width << op->overlaps;
    float gates[n], keys[n];
    for (int64_t i = 0; i < op->width; i++) {
        for (int64_t r = skipped; r < n; r++) {
            int64_t at = r / op->group * op->width + i;
            keys[r] = all[r] ? all[r][at] : 0;
            gates[r] = (all[r] ? all[r][key_width + at] : 0) + op->position_bias[r % op->group * key_width + at];
        }
        cpu.vectors->softmax(gates + skipped, n - skipped);
        entry[i] = cpu.vectors->dot(gates + skipped, keys + skipped, n - skipped);
    }
}

/* Of the group that ends at this length, or is open there. */
static void pool(const compression *c, int64_t sequence, int64_t length, int64_t token) {
    const compress_op *op = c->op;
    int64_t start = tail_start(op, length - 1), position = start + op->overlaps * op->group;
    const float *all[tail_rows(op)];
    float entry[op->width], angles[2 * op->rope.pairs + 1];
    for (int64_t r = 0; r < tail_rows(op); r++) all[r] = row_at(c, sequence, start + r, length);
    if (op->pooling == GATED) {
        pool_by_gates(op, all, !position, entry), angles_at(&op->rope, position, angles);
        return store_entry(c, entry, angles, token);
    }
    memset(entry, 0, sizeof entry);
    for (int64_t r = 0; r < op->group && all[r]; r++)
        cpu.vectors->add_scaled(entry, all[r], 1 / (float)op->group, op->width);
    store_entry(c, entry, all[0] + op->width + op->rope.pairs, token);
}

/* Nothing reads an open group's entry. A first chunk gets one all the same, as in transformers, so that a
 * short trial can prove how long groups are pooled. */
static void pool_groups(const void *context, int64_t begin, int64_t end) {
    const compression *c = context;
    const scan_metadata *each = c->each;
    for (int64_t t = begin, s = 0; t < end; t++) {
        while (each->bounds[s + 1] <= t) s++;
        int64_t length = each->begins[s] + t + 1 - each->bounds[s];
        if (length % c->op->group == 0 || (!each->begins[s] && t + 1 == each->bounds[s + 1])) pool(c, s, length, t);
    }
}

static void write_tail(const compression *c, int64_t sequence, int64_t length, int64_t slot) {
    int64_t width = row_width(c->op), start = tail_start(c->op, length), begin = c->each->begins[sequence];
    int is_appending = slot == c->each->own[sequence] && begin && start == tail_start(c->op, begin);
    float *to = c->state->tail.data + slot * c->state->tail.stride;
    for (int64_t i = is_appending ? begin : start; i < (is_appending ? length : start + tail_rows(c->op)); i++) {
        const float *from = row_at(c, sequence, i, length);
        if (from) memmove(to + (i - start) * width, from, width * sizeof(float));
        else memset(to + (i - start) * width, 0, width * sizeof(float));
    }
}

static void write_tails(const void *context, int64_t begin, int64_t end) {
    const compression *c = context;
    const scan_metadata *each = c->each;
    for (int64_t s = begin; s < end; s++) {
        int64_t length = each->begins[s];
        for (int64_t t = each->bounds[s]; t < each->bounds[s + 1]; t++)
            if (length++, each->snapshots[t] >= 0) write_tail(c, s, length, each->snapshots[t]);
        write_tail(c, s, length, each->own[s]);
    }
}

void run_compress(const compress_op *op, const step *s, const float *angles, rows x, workspace w) {
    rows keys = from_column(x, op->column), own = keys;
    if (op->pooling == MEAN) own = (rows){TAKE(&w, float, s->rows * row_width(op)), row_width(op)};
    if (is_planning(w)) return;
    const compressed_state *state = op->for_indexer ? &s->states[op->layer].indexer : &s->states[op->layer].compressor;
    compression c = {op, state, &s->scan, s->attention[state->pool].places, angles, keys, own};
    parallel(make_rows, &c, s->rows, 16, 256);
    if (op->pooling == NO_POOLING) return;
    parallel(pool_groups, &c, s->rows, 1, 16);
    parallel(write_tails, &c, s->size.sequences, 1, 1);
}
