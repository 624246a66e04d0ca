/* Latent attention (MLA), whose pages hold one latent vector and one rotary key for each token.
 *
 * One linear layer makes every head's keys and values from a latent. For a few queries it is absorbed:
 * the queries go through its transpose, attention runs on the latents themselves, and the result goes
 * through it. For many, expanding the context is cheaper, and is done a few heads at a time. */
#include "ops/attention.h"
#include "ops/ops.h"

enum { MANY_QUERIES = 128, QUERIES_AT_ONCE = 16, HEADS_AT_ONCE = 4 };

typedef struct {
    const latent_heads *heads;
    pages latents, rotary;
    rows queries, out; /* from the first token of the sequences at hand */
    int64_t rank, key_size, value_size;
} latent;

/* The metadata of the tokens from `first` on, which begin in sequence `s`. */
static attention_metadata from_token(const attention_metadata *m, int64_t s, int64_t first,
                                     const int64_t *bounds) {
    return (attention_metadata){m->tables + s * m->table_stride, bounds, m->starts + first, m->ends + first,
                                0, m->table_stride, m->chosen ? m->chosen + first * m->chosen_stride : 0,
                                m->chosen_stride};
}

static latent for_token(latent l, int64_t first) {
    l.queries.data = row(l.queries, first), l.out.data = row(l.out, first);
    return l;
}

static void absorb(latent l, const attention_metadata *m, step_size size, workspace w) {
    const latent_heads *h = l.heads;
    int64_t wide = l.rank + h->rotary_size, query_size = l.key_size + h->rotary_size;
    rows absorbed = {TAKE(&w, float, size.tokens * h->heads * wide), h->heads * wide};
    rows mixed = {TAKE(&w, float, size.tokens * h->heads * l.rank), h->heads * l.rank};
    apply_per_head(h->absorb, h->heads, l.queries, query_size, size.tokens, absorbed, wide, w);
    for (int64_t t = 0; t < size.tokens && !is_planning(w); t++)
        for (int64_t i = 0; i < h->heads; i++)
            memcpy(row(absorbed, t) + i * wide + l.rank, row(l.queries, t) + i * query_size + l.key_size,
                   h->rotary_size * sizeof(float));
    attention a = {l.latents, l.rotary, l.latents, absorbed.data, h->sinks, h->heads, wide, absorbed.stride,
                   mixed.stride, h->scale, h->softcap, h->most_seen};
    attend(&a, m, size, mixed.data, w);
    apply_per_head(h->values, h->heads, mixed, l.rank, size.tokens, l.out, l.value_size, w);
}

typedef struct {
    const pages *from;
    const int64_t *table;
    float *to;
} gathering;

static void gather_positions(const void *context, int64_t begin, int64_t end) {
    const gathering *g = context;
    matrix like = {g->from->type, 1, g->from->width};
    for (int64_t at = begin; at < end; at++)
        moe_decode(&like, position_in(g->from, g->table[at / PAGE], 0, at % PAGE), 1, g->to + at * like.cols);
}

/* Of [positions][heads][width] */
static pages as_pages(float *x, int64_t heads, int64_t width) {
    int64_t position = heads * width * sizeof(float);
    return (pages){(uint8_t *)x, F32, heads, width, PAGE * position, width * sizeof(float), position};
}

/* For one sequence. */
static void expand(latent l, attention_metadata m, step_size size, workspace w) {
    const latent_heads *h = l.heads;
    int64_t room = round_up(size.context, PAGE), query_size = l.key_size + h->rotary_size;
    int64_t *in_order = TAKE(&w, int64_t, room / PAGE);
    rows latents = {TAKE(&w, float, room * l.rank), l.rank};
    float *rotary = TAKE(&w, float, room * h->rotary_size);
    float *keys = TAKE(&w, float, room * HEADS_AT_ONCE * l.key_size);
    float *values = TAKE(&w, float, room * HEADS_AT_ONCE * l.value_size);
    if (!is_planning(w)) {
        parallel(gather_positions, &(gathering){&l.latents, m.tables, latents.data}, size.context, 64, 256);
        parallel(gather_positions, &(gathering){&l.rotary, m.tables, rotary}, size.context, 256, 1024);
        for (int64_t page = 0; page < room / PAGE; page++) in_order[page] = page;
    }
    m.tables = in_order;
    for (int64_t first = 0; first < (is_planning(w) ? 1 : h->heads); first += HEADS_AT_ONCE) {
        int64_t n = MIN(HEADS_AT_ONCE, h->heads - first);
        apply_per_head(h->keys + first, n, latents, 0, size.context, (rows){keys, n * l.key_size}, l.key_size, w);
        apply_per_head(h->values + first, n, latents, 0, size.context, (rows){values, n * l.value_size},
                       l.value_size, w);
        attention a = {as_pages(keys, n, l.key_size), as_pages(rotary, 1, h->rotary_size),
                       as_pages(values, n, l.value_size), l.queries.data + first * query_size,
                       h->sinks ? h->sinks + first : 0, n, query_size, l.queries.stride, l.out.stride,
                       h->scale, h->softcap, h->most_seen};
        attend(&a, &m, size, l.out.data + first * l.value_size, w);
    }
}

/* Past a few times what a token sees, it is cheaper to absorb than to expand and mask. */
static int64_t most_expanded(const latent_heads *h) { return h->most_seen ? 3 * h->most_seen : INT64_MAX; }

/* queries[T][heads][key_size + rotary_size] are rotated, and the step's latents are in the pages. */
void attend_latent(const latent_heads *h, const layer_state *state, const attention_metadata *m,
                   step_size size, rows queries, float *out, workspace w) {
    int64_t rank = inputs_of(h->keys), value_size = outputs_of(h->values);
    latent l = {h, {.heads = 1, .width = rank}, {.heads = 1, .width = h->rotary_size}, queries,
                {out, h->heads * value_size}, rank, outputs_of(h->keys), value_size};
    if (is_planning(w)) {
        int64_t most = MIN(size.tokens, QUERIES_AT_ONCE), longest = MIN(size.prefill_context, most_expanded(h));
        absorb(l, 0, (step_size){most, most, size.context}, w);
        longest = size.tokens < MANY_QUERIES ? MIN(longest, 2 * size.tokens) : longest;
        if (longest) expand(l, (attention_metadata){0}, (step_size){size.tokens, 1, longest}, w);
        return;
    }
    l.latents = state->keys, l.rotary = state->values;
    int64_t singles = 0;
    while (singles < size.sequences && m->bounds[singles + 1] == singles + 1) singles++;
    for (int64_t s = 0; s < singles; s += QUERIES_AT_ONCE) {
        int64_t count = MIN(QUERIES_AT_ONCE, singles - s);
        attention_metadata own = from_token(m, s, s, m->bounds);
        absorb(for_token(l, s), &own, (step_size){count, count, size.context}, w);
    }
    for (int64_t s = singles; s < size.sequences; s++) {
        int64_t first = m->bounds[s], end = m->bounds[s + 1], context = m->ends[end - 1];
        int is_expanded = end - first >= MIN(MANY_QUERIES, context - (end - first)) && context <= most_expanded(h);
        for (int64_t t = first, count; t < end; t += count) {
            count = is_expanded ? end - first : MIN(QUERIES_AT_ONCE, end - t);
            int64_t bounds[] = {0, count};
            attention_metadata own = from_token(m, s, t, bounds);
            if (is_expanded) expand(for_token(l, t), own, (step_size){count, 1, context}, w);
            else absorb(for_token(l, t), &own, (step_size){count, 1, context}, w);
        }
    }
}

typedef struct {
    const latent_attention_op *op;
    const layer_state *state;
    const int64_t *places, *positions;
    const float *angles;
    rows projected;
} placing;

static void place_tokens(const void *context, int64_t begin, int64_t end) {
    const placing *p = context;
    const latent_attention_op *op = p->op;
    int64_t rank = p->state->keys.width, rotary = op->heads.rotary_size, key_size = outputs_of(op->heads.keys);
    for (int64_t t = begin; t < end; t++) {
        float *queries = row(p->projected, t), *own = row(p->projected, t + 1) - rotary - rank;
        cpu.vectors->rms_norm(own, op->latent_norm.weight, op->latent_norm.eps, own, rank);
        rotate(&op->rope, p->angles, t, own + rank);
        store_token(&p->state->keys, own, 0, p->places[t]);
        store_token(&p->state->values, own + rank, 0, p->places[t]);
        for (int64_t h = 0; h < op->heads.heads; h++)
            rotate(&op->rope, p->angles, t, queries + h * (key_size + rotary) + key_size);
        apply_temperature(&op->temperature, p->positions[t], queries, op->heads.heads * (key_size + rotary));
    }
}

void run_latent_attention(const latent_attention_op *op, const step *s, const float *angles, rows projected,
                          float *out, workspace w) {
    if (is_planning(w)) return attend_latent(&op->heads, 0, 0, s->size, projected, out, w);
    const layer_state *state = &s->states[op->layer];
    const attention_metadata metadata = with_chosen(s, state->pool, op->heads.most_seen);
    parallel(place_tokens, &(placing){op, state, metadata.places, s->positions, angles, projected}, s->rows, 2, 64);
    attend_latent(&op->heads, state, &metadata, s->size, projected, out, w);
}
