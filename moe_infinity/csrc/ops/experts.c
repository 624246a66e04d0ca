/* Experts, on the tokens that were routed to them. */
#include "ops/layer.h"

enum { WAVE_BYTES = 8 << 20 }; /* of activations between the projections, so that caches hold them */

static linear biased(linear layer, const float *biases, int64_t id) {
    if (biases && id != SHARED) layer.bias = biases + id * layer.outputs;
    return layer;
}

/* A token on its way through an expert. */
typedef struct {
    int64_t token, width;
    unsigned formats; /* that `down` takes */
} visit;

typedef struct {
    const activation *activation;
    visit *visits;
    input *before, *after; /* the activation */
    float **inner, **results;
} plan;

static int64_t inner_bytes(const activation *a, const visit *v) {
    return round_up(4 * v->width << a->gated, LINE) + LINE; /* spreads rows over a cache's sets */
}

static void activate_visits(const void *context, int64_t begin, int64_t end) {
    const plan *p = context;
    for (int64_t i = begin; i < end; i++) {
        const visit *v = &p->visits[i];
        float *x = p->inner[i];
        cpu.vectors->activate(p->activation, x, x + v->width, x, v->width);
        uint8_t *spare = (uint8_t *)x + inner_bytes(p->activation, v);
        p->after[i] = prepare_input(v->formats, x, v->width, spare);
    }
}

/* Visits [begin, end) are those of the experts that have these products. */
static int run_wave(const plan *p, int64_t begin, int64_t end, int64_t bytes, const product *ups,
                    int64_t up_count, const product *downs, int64_t down_count) {
    uint8_t *memory = scratch(bytes), *next = memory;
    if (!memory) return 1;
    for (int64_t i = begin; i < end; i++) {
        const visit *v = &p->visits[i];
        p->inner[i] = (float *)next;
        next += inner_bytes(p->activation, v) + input_bytes(v->formats, v->width);
    }
    plan own = {p->activation, p->visits + begin, 0, p->after + begin, p->inner + begin, 0};
    run_products(ups, up_count);
    parallel(activate_visits, &own, end - begin, 2, 32);
    run_products(downs, down_count);
    free(memory);
    return 0;
}

typedef struct {
    const float *outputs, *shares;
    float *mixed;
    int64_t columns, hidden;
} mixing;

static void mix_tokens(const void *context, int64_t begin, int64_t end) {
    const mixing *m = context;
    for (int64_t t = begin; t < end; t++) {
        float *y = memset(m->mixed + t * m->hidden, 0, m->hidden * sizeof(float));
        for (int64_t i = t * m->columns; i < (t + 1) * m->columns; i++)
            cpu.vectors->add_scaled(y, m->outputs + i * m->hidden, m->shares[i], m->hidden);
    }
}

/* outputs[t][k] = expert(x[t]), wherever routes[t][k] is among the `ids`. `outputs` has `columns`
 * for each token: K, and one more if the layer has a shared expert.
 *
 * With `mixed`, then also mixed[t] = the sum over k of shares[t][k] * outputs[t][k]. It is taken
 * in the order of k, so the order in which experts arrived from disk leaves no trace. */
int moe_experts(const expert *experts, const int64_t *ids, int64_t count, const expert_spec *spec,
                const float *x, const int64_t *routes, const float *shares, int64_t tokens,
                int64_t top_k, int64_t columns, float *outputs, float *mixed) {
    const activation *a = &spec->activation;
    int64_t hidden = experts->down.outputs, most = tokens * columns, up_count = 0, down_count = 0;
    for (int64_t e = 0; e < count; e++)
        up_count += experts[e].up.count, down_count += experts[e].down.count;
    int64_t each = sizeof(visit) + 2 * sizeof(input) + 2 * sizeof(float *);
    input *inputs = malloc(tokens * sizeof(input) + most * each +
                           (up_count + down_count) * sizeof(product));
    if (!inputs) return 1;
    plan p = {a, .before = inputs + tokens, .after = inputs + tokens + most};
    p.inner = (float **)(p.after + most), p.results = p.inner + most;
    p.visits = (visit *)(p.results + most);
    product *ups = (product *)(p.visits + most), *downs = ups + up_count, *up = ups, *down = downs;
    prefer_huge_pages(outputs, most * hidden * sizeof(float));

    int64_t firsts[count + 1], used = 0;
    unsigned formats = 0;
    for (int64_t e = 0; e < count; up += experts[e].up.count, down += experts[e++].down.count) {
        int64_t first = firsts[e] = used, id = ids[e];
        for (int64_t t = 0; t < tokens; t++) {
            for (int64_t k = 0; k < columns && used < most; k++) {
                if (k < top_k ? routes[t * top_k + k] != id : id != SHARED) continue;
                p.visits[used].token = t, p.results[used++] = outputs + (t * columns + k) * hidden;
            }
        }
        int64_t n = used - first;
        linear inward = biased(experts[e].up, spec->up_bias, id);
        linear outward = biased(experts[e].down, spec->down_bias, id);
        formats |= plan_products(&inward, p.before + first, p.inner + first, n, up);
        unsigned after = plan_products(&outward, p.after + first, p.results + first, n, down);
        for (visit *v = p.visits + first; v < p.visits + used; v++)
            v->width = inputs_of(experts[e].down.matrices), v->formats = after;
    }
    firsts[count] = used;

    void *prepared = prepare_inputs(formats, x, hidden, hidden, tokens, inputs);
    int failed = !prepared;
    for (int64_t i = 0; i < used && !failed; i++) p.before[i] = inputs[p.visits[i].token];
    for (int64_t e = 0; e < count && !failed; ups = up, downs = down) {
        int64_t begin = firsts[e], bytes = 0;
        for (up = ups, down = downs; e < count && bytes < WAVE_BYTES; e++) {
            up += experts[e].up.count, down += experts[e].down.count;
            for (const visit *v = p.visits + firsts[e]; v < p.visits + firsts[e + 1]; v++)
                bytes += inner_bytes(a, v) + input_bytes(v->formats, v->width);
        }
        failed = run_wave(&p, begin, firsts[e], bytes, ups, up - ups, downs, down - downs);
    }
    if (mixed && !failed)
        parallel(mix_tokens, &(mixing){outputs, shares, mixed, columns, hidden}, tokens, 2, 32);
    free(prepared);
    free(inputs);
    return failed;
}
