/* The entry points for dense layers and experts: choose an instruction set, split the work among
 * OpenMP threads. Those that allocate return 0, or 1 when memory ran out. */
#include "core.h"

#include <stdlib.h>

const isa *active_isa = &isa_portable;

/* The instruction sets that this CPU runs, best first; null past the last. */
static const isa *usable_isa(int64_t index) {
    const isa *found[4] = {0};
    int n = 0;
#if defined(EMULATE_AVX512)
    found[n++] = &isa_avx512;
#elif defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))
        found[n++] = &isa_avx512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found[n++] = &isa_avx2;
#elif defined(__aarch64__)
    found[n++] = &isa_neon;
#endif
    found[n] = &isa_portable;
    return found[MIN(index, 3)];
}

const char *moe_isa_name(int64_t index) { return usable_isa(index) ? usable_isa(index)->name : 0; }
void moe_use_isa(int64_t index) { active_isa = usable_isa(index); }

static void run_task(const product *p, int64_t begin, int64_t end) {
    if (!p->weights->transposed) {
        active_isa->multiply(p, begin, end);
        return;
    }
    for (int64_t t = 0; t < p->tokens; t++)
        for (int64_t n = p->column + begin; n < p->column + end; n++)
            p->y[t][n] = p->bias ? p->bias[n] : 0;
    active_isa->accumulate(p, begin, end);
}

static int64_t blocks_of(const product *p) {
    return p->tokens ? ceil_div(outputs_of(p->weights), BLOCK) : 0;
}

/* Called by every thread of a team, with one `taken` that starts at 0. Outputs are handed out as
 * threads come free, because a reader thread may take one's core at any moment. Long runs come
 * first, as they stream best, and short ones last, so that the threads end together. */
static void run_products(const product *products, int64_t count, int64_t threads, int64_t *taken) {
    int64_t all = 0, passed = 0;
    for (int64_t i = 0; i < count; i++) all += blocks_of(&products[i]);
    const product *p = products;
    for (int64_t at; (at = __atomic_load_n(taken, __ATOMIC_RELAXED)) < all;) {
        while (at >= passed + blocks_of(p)) passed += blocks_of(p++);
        int64_t run = MAX(p->weights->transposed ? 4 : 1, (all - at) / (3 * threads));
        int64_t end = MIN(at + run, passed + blocks_of(p));
        if (__sync_bool_compare_and_swap(taken, at, end))
            run_task(p, (at - passed) * BLOCK, MIN((end - passed) * BLOCK, outputs_of(p->weights)));
    }
#pragma omp barrier
}

/* y[T, outputs] = x[T, inputs] times the matrices, whose outputs lie side by side. */
int moe_linear(const matrix *matrices, int64_t count, const float *x, int64_t tokens,
               int64_t inputs, const float *bias, float *y, int64_t outputs, int64_t threads) {
    product *products = malloc(count * sizeof(product) + 2 * tokens * sizeof(float *));
    if (!products) return 1;
    const float **from = (const float **)(products + count);
    float **to = (float **)(from + tokens);
    for (int64_t t = 0; t < tokens; t++) from[t] = x + t * inputs, to[t] = y + t * outputs;
    for (int64_t i = 0, column = 0; i < count; column += outputs_of(&matrices[i++]))
        products[i] = (product){&matrices[i], tokens, from, to, column, bias};
    int64_t taken = 0;
#pragma omp parallel num_threads(threads) if (outputs > 128)
    run_products(products, count, threads, &taken);
    free(products);
    return 0;
}

/* Run `count` SwiGLU experts on the tokens routed to them: outputs[t][k] = expert(x[t]) wherever
 * routes[t][k] is among `ids`. An expert is `each` matrices: gate and up (as one or two), and down.
 *
 * With `mixed`, then also mixed[t] = the sum over k of shares[t][k] * outputs[t][k]. It is taken
 * in the order of k, so the order in which experts arrived from disk leaves no trace. */
int moe_experts(const matrix *matrices, int64_t each, const int64_t *ids, int64_t count,
                const float *x, const int64_t *routes, const float *shares, int64_t tokens,
                int64_t top_k, float *outputs, float *mixed, int64_t threads) {
    int64_t hidden = outputs_of(&matrices[each - 1]), pairs = tokens * top_k, used = 0;
    int64_t width = outputs_of(&matrices[0]) / (each == 2 ? 2 : 1);
    int64_t stride = 2 * width + 16; /* the padding spreads rows over the cache's sets */
    product *ups = malloc(count * each * sizeof(product) + 3 * pairs * sizeof(float *));
    if (!ups) return 1;
    product *downs = ups + count * (each - 1);
    const float **from = (const float **)(downs + count);
    float **inner = (float **)(from + pairs), **to = inner + pairs;
    for (int64_t e = 0; e < count; e++) {
        int64_t first = used;
        for (int64_t i = 0; i < pairs && used < pairs; i++)
            if (routes[i] == ids[e])
                from[used] = x + i / top_k * hidden, to[used++] = outputs + i * hidden;
        const matrix *m = matrices + e * each;
        for (int64_t i = 0; i < each - 1; i++)
            ups[e * (each - 1) + i] =
                (product){m + i, used - first, from + first, inner + first, i * width, 0};
        downs[e] = (product){m + each - 1, used - first, (const float **)inner + first, to + first, 0, 0};
    }
    float *scratch = malloc(used * stride * sizeof(float) + 64);
    if (!scratch) {
        free(ups);
        return 1;
    }
    float *aligned = scratch + -(uintptr_t)scratch % 64 / sizeof(float);
    for (int64_t i = 0; i < used; i++) inner[i] = aligned + i * stride;

    int64_t taken[2] = {0};
#pragma omp parallel num_threads(threads)
    {
        run_products(ups, count * (each - 1), threads, &taken[0]);
#pragma omp for
        for (int64_t i = 0; i < used; i++) active_isa->swiglu(inner[i], inner[i] + width, width);
        run_products(downs, count, threads, &taken[1]);
#pragma omp for nowait
        for (int64_t t = 0; t < (mixed ? tokens : 0); t++) {
            float *restrict y = memset(mixed + t * hidden, 0, hidden * sizeof(float));
            for (int64_t i = t * top_k; i < (t + 1) * top_k; i++)
                for (int64_t h = 0; h < hidden; h++) y[h] += shares[i] * outputs[i * hidden + h];
        }
    }
    free(scratch);
    free(ups);
    return 0;
}

void moe_rms_norm(const float *x, const float *weight, float eps, float *y, int64_t rows,
                  int64_t width, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows > 32)
    for (int64_t r = 0; r < rows; r++)
        active_isa->rms_norm(x + r * width, weight, eps, y + r * width, width);
}

/* best[t] = the `top_k` rows of router[E, H] that score highest on x[t * stride], best first, and
 * shares[t], unless that is null, the softmax of their scores. */
int moe_rank(const float *router, int64_t experts, int64_t hidden, const float *x, int64_t tokens,
             int64_t stride, int64_t top_k, int64_t *best, float *shares) {
    void *all = malloc(tokens * (experts * sizeof(float) + 2 * sizeof(float *)));
    if (!all) return 1;
    const float **from = all;
    float **scores = (float **)all + tokens;
    for (int64_t t = 0; t < tokens; t++)
        from[t] = x + t * stride * hidden, scores[t] = (float *)(scores + tokens) + t * experts;
    matrix m = {.encoding = F32, .rows = experts, .cols = hidden, .data = (const uint8_t *)router};
    active_isa->multiply(&(product){&m, tokens, from, scores, 0, 0}, 0, experts);
    for (int64_t t = 0; t < tokens; t++) {
        for (int64_t k = 0; k < top_k; k++) {
            int64_t top = 0;
            for (int64_t e = 1; e < experts; e++) top = scores[t][e] > scores[t][top] ? e : top;
            if (shares) shares[k] = scores[t][top];
            scores[t][top] = -INFINITY;
            *best++ = top;
        }
        if (!shares) continue;
        float total = active_isa->exponentiate(shares, top_k, -INFINITY);
        for (int64_t k = 0; k < top_k; k++) *shares++ /= total;
    }
    free(all);
    return 0;
}
