/* A residual of several streams: how a block's input is mixed from them, and its result goes back.
 *
 * Between the two, each token has a row of `shares`: one for each stream, and then the matrix that mixes
 * the streams themselves. */
#include "ops/ops.h"

enum { PIECE = 512, PRODUCT_TOKENS = 8 };

typedef struct {
    const void *op;
    int64_t streams, width; /* of a stream */
    rows residual, shares, y;
    rows logits, normed, gates;
    float scale;
} streams;

static float sigmoid(float x) { return 1 / (1 + expf(-x)); }

/* Items are pieces of a token's row, so that one token has work for several threads. */
static int64_t pieces_of(const streams *s) { return ceil_div(s->width, PIECE); }

static void normalise(float *matrix, int64_t n, int64_t across, int64_t along, float eps) {
    for (int64_t i = 0; i < n; i++) {
        float total = eps;
        for (int64_t j = 0; j < n; j++) total += matrix[i * across + j * along];
        for (int64_t j = 0; j < n; j++) matrix[i * across + j * along] /= total;
    }
}

static void make_doubly_stochastic(const hyper_connection_op *op, float *matrix) {
    int64_t n = op->streams;
    for (int64_t i = 0; i < n; i++) cpu.vectors->softmax(matrix + i * n, n);
    for (int64_t i = 0; i < n * n; i++) matrix[i] += op->eps;
    normalise(matrix, n, 1, n, op->eps);
    for (int64_t i = 1; i < op->iterations; i++)
        normalise(matrix, n, n, 1, op->eps), normalise(matrix, n, 1, n, op->eps);
}

static void connect_tokens(const void *context, int64_t begin, int64_t end) {
    const streams *s = context;
    const hyper_connection_op *op = s->op;
    for (int64_t t = begin, n = s->streams, count = op->weight.rows; t < end; t++) {
        float *x = row(s->residual, t), *logits = row(s->logits, t);
        float *y = memset(row(s->y, t), 0, s->width * sizeof(float));
        float scale = 1 / sqrtf(cpu.vectors->dot(x, x, n * s->width) / (float)(n * s->width) + op->norm_eps);
        for (int64_t i = 0; i < count; i++) logits[i] = logits[i] * scale * op->scales[i] + op->bias[i];
        for (int64_t i = 0; i < n; i++)
            cpu.vectors->add_scaled(y, x + i * s->width, count ? sigmoid(logits[i]) + op->eps : 1 / (float)n, s->width);
        if (count <= n) continue;
        float *shares = memcpy(row(s->shares, t), logits + n, (count - n) * sizeof(float));
        for (int64_t i = 0; i < n; i++) shares[i] = 2 * sigmoid(shares[i]);
        make_doubly_stochastic(op, shares + n);
    }
}

/* The weight has too few rows to share among threads, so they share the tokens. */
void run_hyper_connection(const hyper_connection_op *op, step *s, rows shares, rows y, workspace w) {
    int64_t tokens = s->rows, count = ceil_div(tokens, PRODUCT_TOKENS);
    streams all = {op, op->streams, y.stride, {s->residual, op->streams * y.stride}, shares, y};
    all.logits = (rows){TAKE(&w, float, tokens * op->weight.rows), op->weight.rows};
    input *inputs = TAKE(&w, input, tokens);
    float **outputs = TAKE(&w, float *, tokens);
    product *products = TAKE(&w, product, count);
    if (is_planning(w)) return;
    for (int64_t t = 0; t < tokens; t++)
        inputs[t] = (input){{(uint8_t *)row(all.residual, t)}}, outputs[t] = row(all.logits, t);
    for (int64_t i = 0, t = 0; i < count; i++, t += PRODUCT_TOKENS)
        products[i] = (product){&op->weight, MIN(PRODUCT_TOKENS, tokens - t), inputs + t, outputs + t};
    if (op->weight.rows) run_products(products, count);
    parallel(connect_tokens, &all, tokens, 1, 16);
    s->mixes_streams = 1;
}

static void norm_streams(const void *context, int64_t begin, int64_t end) {
    const streams *s = context;
    const norm_op *norm = &((const gated_residual_op *)s->op)->norm;
    for (int64_t i = begin, n = s->width; i < end; i++)
        cpu.vectors->rms_norm(s->residual.data + i * n, norm->weight + i % s->streams * n, norm->eps,
                              s->normed.data + i * n, n);
}

static void activate_low_rank(const void *context, int64_t begin, int64_t end) {
    const streams *s = context;
    const activation silu = plain(SILU, 0);
    for (int64_t t = begin, rank = ((const gated_residual_op *)s->op)->rank; t < end; t++) {
        float *x = row(s->logits, t);
        scale_row(x, 1 / (float)s->streams, s->logits.stride);
        cpu.vectors->activate(&silu, x, 0, x, rank);
        for (int64_t i = rank; i < s->logits.stride; i++) row(s->shares, t)[i - rank] = 2 * sigmoid(x[i]);
    }
}

static void gate_streams(const void *context, int64_t begin, int64_t end) {
    const streams *s = context;
    const activation gating = plain(SIGMOID, 1);
    for (int64_t item = begin; item < end; item++) {
        int64_t t = item / pieces_of(s), at = item % pieces_of(s) * PIECE, n = MIN(PIECE, s->width - at);
        float *y = memset(row(s->y, t) + at, 0, n * sizeof(float)), gated[PIECE];
        for (int64_t i = 0; i < s->streams; i++, at += s->width) {
            cpu.vectors->activate(&gating, row(s->gates, t) + at, row(s->normed, t) + at, gated, n);
            cpu.vectors->add_scaled(y, gated, 1 / (float)s->streams, n);
        }
    }
}

int run_gated_residual(const gated_residual_op *op, step *s, rows shares, rows y, workspace w) {
    int64_t tokens = s->rows, hidden = op->streams * y.stride;
    streams all = {op, op->streams, y.stride, {s->residual, hidden}, shares, y};
    all.logits = (rows){TAKE(&w, float, tokens * op->down.outputs), op->down.outputs};
    all.normed = (rows){TAKE(&w, float, tokens * hidden), hidden};
    all.gates = (rows){TAKE(&w, float, tokens * hidden), hidden};
    if (!is_planning(w)) parallel(norm_streams, &all, tokens * op->streams, 2, 64);
    if (apply_paged_linear(s, &op->down, all.normed, tokens, all.logits, w)) return LOAD_FAILED;
    if (!is_planning(w)) parallel(activate_low_rank, &all, tokens, 8, 64);
    if (apply_paged_linear(s, &op->up, all.logits, tokens, all.gates, w)) return LOAD_FAILED;
    if (!is_planning(w)) parallel(gate_streams, &all, tokens * pieces_of(&all), 1, 64);
    s->mixes_streams = 0;
    return DONE;
}

static void add_pieces(const void *context, int64_t begin, int64_t end) {
    const streams *s = context;
    const int64_t count = s->streams, mixes = ((const step *)s->op)->mixes_streams;
    float before[count][PIECE];
    for (int64_t item = begin; item < end; item++) {
        int64_t t = item / pieces_of(s), at = item % pieces_of(s) * PIECE, n = MIN(PIECE, s->width - at);
        float *x = row(s->residual, t) + at, *shares = row(s->shares, t);
        for (int64_t i = 0; mixes && i < count; i++)
            memcpy(before[i], x + i * s->width, n * sizeof(float)), memset(x + i * s->width, 0, n * sizeof(float));
        for (int64_t i = 0; i < count; i++, x += s->width) {
            for (int64_t j = 0; mixes && j < count; j++)
                cpu.vectors->add_scaled(x, before[j], shares[count + j * count + i], n);
            cpu.vectors->add_scaled(x, row(s->y, t) + at, s->scale * shares[i], n);
        }
    }
}

void add_to_streams(const step *s, int64_t hidden, rows shares, float scale) {
    streams all = {s, hidden / s->width, s->width, {s->residual, hidden}, shares, {s->value, s->width}, .scale = scale};
    parallel(add_pieces, &all, s->rows * pieces_of(&all), 2, 64);
}
