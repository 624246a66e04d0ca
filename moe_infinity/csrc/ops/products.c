/* Prepare each token's activations once, and share the products' outputs among the threads. */
#include "kernels/quants/layouts.h"
#include "ops/ops.h"

enum {
    WIDE_STRIP = 64,      /* outputs in the least item, while weights are multiplied as panels */
    MANY_TOKENS = 8,      /* from which the wide ones pay */
    LONGEST_RUN = 1 << 22 /* weights times tokens: so long a thread may keep the others waiting */
};

static _Thread_local int64_t narrow;

int64_t moe_narrow(int64_t allowed) {
    int64_t before = narrow;
    narrow = allowed;
    return before;
}

int may_narrow(void) { return narrow != 0; }

int format_of(const matrix *m, int64_t tokens) {
    return narrow ? cpu.vectors->narrow_format(m, tokens) : FLOATS;
}

unsigned formats_of(const matrix *m, int64_t tokens) {
    int format = format_of(m, tokens);
    return 1u << format | (format > PAIRS && takes_rest(m) ? 1u << REST : 0);
}

int64_t input_bytes(unsigned formats, int64_t n) {
    int64_t size = 0;
    for (int format = PAIRS; format < FORMATS; format++)
        if (formats >> format & 1) size += prepared_bytes(format, n);
    return size;
}

int64_t most_input_bytes(int is_sensitive, int64_t n) {
    return input_bytes((1u << (is_sensitive ? FORMATS : REST)) - 1, n);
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

void prepare_inputs(unsigned formats, const float *x, int64_t stride, int64_t n, int64_t tokens,
                    uint8_t *memory, input *inputs) {
    preparation p = {x, stride, n, formats, memory, inputs};
    parallel(prepare_tokens, &p, tokens, formats > 1 ? 4 : tokens, 64);
}

static int64_t strip_of(const product *p) {
    if (p->weights->transposed) return p->tokens < MANY_TOKENS ? 4 * WIDE_STRIP : WIDE_STRIP;
    if (has_quants(p->weights->encoding)) return p->format == FLOATS ? WIDE_STRIP : 2 * STRIP;
    if (p->tokens > GROUP) return WIDE_STRIP;
    return p->tokens == 1 && p->weights->rows < 16 * STRIP ? GROUP : STRIP; /* a router has few rows */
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
