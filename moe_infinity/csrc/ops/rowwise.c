/* Ops that treat each token's row by itself. */
#include "ops/ops.h"

enum { HALVES, NEIGHBOURS, NEIGHBOURS_TO_HALVES }; /* as `Pairing` in model/ops.py */
enum { LEAST_SHARE = 1 << 13 };                    /* floats that are worth another thread */

typedef struct {
    const void *fields;
    rows x, y;
    int64_t width;
} rowwise;

static void share_rows(const char *name, task *work, rowwise r, int64_t tokens) {
    run_phase(name, work, &r, tokens, ceil_div(LEAST_SHARE, r.width), 64);
}

static void norm_some(const void *context, int64_t begin, int64_t end) {
    const rowwise *r = context;
    const norm_op *norm = r->fields;
    for (int64_t t = begin; t < end; t++)
        cpu.vectors->rms_norm(row(r->x, t), norm->weight, norm->eps, row(r->y, t), r->width);
}

void norm_rows(const norm_op *norm, rows x, int64_t tokens, int64_t width, rows y) {
    share_rows("norm_rows", norm_some, (rowwise){norm, x, y, width}, tokens);
}

static void activate_some(const void *context, int64_t begin, int64_t end) {
    const rowwise *r = context;
    for (int64_t t = begin; t < end; t++)
        cpu.vectors->activate(r->fields, row(r->x, t), row(r->x, t) + r->width, row(r->y, t), r->width);
}

void activate_rows(const activation *a, rows x, int64_t tokens, int64_t width, rows y) {
    share_rows("activate_rows", activate_some, (rowwise){a, x, y, width}, tokens);
}

static void add_some(const void *context, int64_t begin, int64_t end) {
    const rowwise *r = context;
    for (int64_t t = begin; t < end; t++)
        cpu.vectors->add_scaled(row(r->y, t), row(r->x, t), *(const float *)r->fields, r->width);
}

void add_rows(rows total, rows x, float scale, int64_t tokens, int64_t width) {
    share_rows("add_rows", add_some, (rowwise){&scale, x, total, width}, tokens);
}

static void copy_some(const void *context, int64_t begin, int64_t end) {
    const rowwise *r = context;
    for (int64_t t = begin; t < end; t++) memcpy(row(r->y, t), row(r->x, t), r->width * sizeof(float));
}

void copy_rows(rows x, int64_t tokens, int64_t width, rows y) {
    if (width) share_rows("copy_rows", copy_some, (rowwise){0, x, y, width}, tokens);
}

static void reorder_some(const void *context, int64_t begin, int64_t end) {
    const rowwise *r = context;
    const int64_t *columns = r->fields;
    for (int64_t t = begin; t < end; t++)
        for (int64_t i = 0; i < r->width; i++) row(r->y, t)[i] = row(r->x, t)[columns[i]];
}

void reorder_rows(const int64_t *columns, rows x, int64_t tokens, rows y) {
    share_rows("reorder_rows", reorder_some, (rowwise){columns, x, y, y.stride}, tokens);
}

void scale_row(float *x, float factor, int64_t n) {
    for (int64_t i = 0; i < n; i++) x[i] *= factor;
}

void apply_temperature(const temperature *t, int64_t position, float *query, int64_t n) {
    if (t->scale) scale_row(query, 1 + t->scale * log1pf((float)((position + t->offset) / t->length)), n);
}

void moe_decode(const matrix *like, const uint8_t *data, int64_t count, float *to) {
    matrix m = *like;
    m.data = data;
    for (int64_t at = 0; at < count; at++) cpu.vectors->decode_row(&m, at, to + at * m.cols);
}

typedef struct {
    const rope *rope;
    const int64_t *positions;
    float *angles;
} angle_table;

/* The angle is rounded to float32, as transformers has it. */
void angles_at(const rope *r, int64_t position, float *angles) {
    for (int64_t i = 0; i < r->pairs; i++) {
        float angle = (float)position * r->frequencies[i];
        angles[i] = cosf(angle) * r->scale, angles[r->pairs + i] = sinf(angle) * r->scale;
    }
}

static void fill_some_angles(const void *context, int64_t begin, int64_t end) {
    const angle_table *table = context;
    for (int64_t t = begin; t < end; t++)
        angles_at(table->rope, table->positions[t], table->angles + 2 * t * table->rope->pairs);
}

void fill_angles(const rope *r, const int64_t *positions, int64_t tokens, float *angles) {
    parallel(fill_some_angles, &(angle_table){r, positions, angles}, tokens, 8, 64);
}

void rotate(const rope *r, const float *angles, int64_t token, float *head) {
    int64_t pairs = r->pairs;
    float *x = head + r->first;
    const float *cosines = angles + 2 * token * pairs, *sines = cosines + pairs;
    float first[pairs + 1], second[pairs + 1];
    if (r->pairing == HALVES)
        memcpy(first, x, pairs * sizeof(float)), memcpy(second, x + pairs, pairs * sizeof(float));
    else
        for (int64_t i = 0; i < pairs; i++) first[i] = x[2 * i], second[i] = x[2 * i + 1];
    if (r->pairing == NEIGHBOURS) {
        for (int64_t i = 0; i < pairs; i++) {
            x[2 * i] = first[i] * cosines[i] - second[i] * sines[i];
            x[2 * i + 1] = second[i] * cosines[i] + first[i] * sines[i];
        }
        return;
    }
    for (int64_t i = 0; i < pairs; i++) x[i] = first[i] * cosines[i] - second[i] * sines[i];
    for (int64_t i = 0; i < pairs; i++) x[pairs + i] = second[i] * cosines[i] + first[i] * sines[i];
}
