/* Dense layers: prepare each token's activations once, and share the outputs among the threads. */
#include "core.h"

enum {
    STRIP = 16,           /* outputs in the least item, while weights are streamed */
    WIDE_STRIP = 64,      /* and while they are multiplied as panels */
    MANY_TOKENS = 8,      /* from which the wide ones pay */
    LONGEST_RUN = 1 << 22 /* weights times tokens: so long a thread may keep the others waiting */
};

static _Thread_local int64_t narrow;

/* Whether the calling thread's products may narrow their activations. Returns what it was. */
int64_t moe_narrow(int64_t allowed) {
    int64_t before = narrow;
    narrow = allowed;
    return before;
}

unsigned plan_products(const linear *layer, const input *x, float *const *y, int64_t tokens,
                       product *to) {
    unsigned formats = 0;
    for (int64_t i = 0, column = 0; i < layer->count; column += outputs_of(&layer->matrices[i++])) {
        const matrix *m = &layer->matrices[i];
        int format = narrow ? cpu.vectors->narrow_format(m, tokens) : FLOATS;
        to[i] = (product){m, tokens, x, y, column, layer->bias, format};
        formats |= 1u << format;
        if (m->sensitive && format > PAIRS) formats |= 1u << rest_of(format);
    }
    return formats;
}

int64_t input_bytes(unsigned formats, int64_t n) {
    int64_t size = 0;
    for (int format = PAIRS; format < FORMATS; format++)
        if (formats >> format & 1) size += prepared_bytes(format, n);
    return size;
}

input prepare_input(unsigned formats, const float *x, int64_t n, uint8_t *to) {
    input prepared = {{(const uint8_t *)x}};
    for (int format = PAIRS; format < FORMATS; format++) {
        if (!(formats >> format & 1)) continue;
        cpu.vectors->prepare(format, x, n, to);
        prepared.as[format] = to, to += prepared_bytes(format, n);
    }
    return prepared;
}

static int64_t strip_of(const product *p) {
    if (p->weights->transposed) return p->tokens < MANY_TOKENS ? 4 * WIDE_STRIP : WIDE_STRIP;
    return p->tokens <= GROUP ? STRIP : WIDE_STRIP;
}

static int64_t strips_of(const product *p) {
    return p->tokens ? ceil_div(outputs_of(p->weights), strip_of(p)) : 0;
}

static void multiply_strips(const void *products, int64_t begin, int64_t end) {
    for (const product *p = products; end > 0; begin -= strips_of(p), end -= strips_of(p), p++) {
        int64_t first = MAX(0, begin) * strip_of(p), last = MIN(end, strips_of(p)) * strip_of(p);
        if (first < last) cpu.vectors->multiply(p, first, MIN(last, outputs_of(p->weights)));
    }
}

void run_products(const product *products, int64_t count) {
    int64_t strips = 0, work = 1;
    for (const product *p = products; p < products + count; p++) {
        strips += strips_of(p);
        work += p->weights->rows * p->weights->cols * ceil_div(p->tokens, MANY_TOKENS);
    }
    /* A run's first weights have not been prefetched, so it has at least a few strips. */
    int64_t most = MAX(4, LONGEST_RUN * strips / work), least = work < 1 << 15 ? strips : 1;
    parallel(multiply_strips, products, strips, least, most);
}

typedef struct {
    const float *x;
    int64_t stride, n;
    unsigned formats;
    uint8_t *memory;
    input *inputs;
} preparation;

static void prepare_tokens(const void *context, int64_t begin, int64_t end) {
    const preparation *p = context;
    int64_t size = input_bytes(p->formats, p->n);
    for (int64_t t = begin; t < end; t++)
        p->inputs[t] = prepare_input(p->formats, p->x + t * p->stride, p->n, p->memory + t * size);
}

void *prepare_inputs(unsigned formats, const float *x, int64_t stride, int64_t n, int64_t tokens,
                     input *inputs) {
    uint8_t *memory = scratch(tokens * input_bytes(formats, n));
    if (memory)
        parallel(prepare_tokens, &(preparation){x, stride, n, formats, memory, inputs}, tokens,
                 formats > 1 ? 4 : tokens, 64);
    return memory;
}

/* y[T, count, outputs]: each of `count` equal layers on its own part of x[T, count, inputs].
 * Strides count floats. */
int moe_linear_each(const linear *layers, int64_t count, const float *x, int64_t token_stride,
                    int64_t layer_stride, int64_t tokens, float *y) {
    int64_t matrices = 0, rows = count * tokens, failed = 0;
    for (int64_t i = 0; i < count; i++) matrices += layers[i].count;
    input *inputs = malloc(rows * (sizeof(input) + sizeof(float *)) + matrices * sizeof(product));
    if (!inputs) return 1;
    float **to = (float **)(inputs + rows);
    product *products = memset(to + rows, 0, matrices * sizeof(product)), *next = products;
    void *prepared[count];
    for (int64_t i = 0; i < count; next += layers[i++].count) {
        input *own = inputs + i * tokens;
        for (int64_t t = 0; t < tokens; t++)
            to[i * tokens + t] = y + (t * count + i) * layers->outputs;
        unsigned formats = plan_products(&layers[i], own, to + i * tokens, tokens, next);
        prepared[i] = prepare_inputs(formats, x + i * layer_stride, token_stride,
                                     inputs_of(layers[i].matrices), tokens, own);
        failed |= !prepared[i];
    }
    if (!failed) run_products(products, matrices);
    for (int64_t i = 0; i < count; i++) free(prepared[i]);
    free(inputs);
    return (int)failed;
}

int moe_linear(const linear *layer, const float *x, int64_t stride, int64_t tokens, float *y) {
    return moe_linear_each(layer, 1, x, stride, 0, tokens, y);
}

/* Rows at `data` of an encoding that keeps all of a row together, as floats. */
void moe_decode(const matrix *like, const uint8_t *data, int64_t rows, float *to) {
    matrix m = *like;
    m.data = data;
    for (int64_t row = 0; row < rows; row++) cpu.vectors->decode_row(&m, row, to + row * m.cols);
}

typedef struct {
    const float *x, *weight;
    float eps, *y;
    int64_t width;
} norm;

static void norm_rows(const void *context, int64_t begin, int64_t end) {
    const norm *n = context;
    for (int64_t at = begin * n->width; at < end * n->width; at += n->width)
        cpu.vectors->rms_norm(n->x + at, n->weight, n->eps, n->y + at, n->width);
}

void moe_rms_norm(const float *x, const float *weight, float eps, float *y, int64_t rows,
                  int64_t width) {
    parallel(norm_rows, &(norm){x, weight, eps, y, width}, rows, ceil_div(1 << 14, width), rows);
}
