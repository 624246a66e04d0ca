/* Choose what each token attends to. */
#include "ops/attention.h"
#include "ops/ops.h"

enum {
    WAVE = 48,       /* tokens whose scores are held at once */
    ENTRIES = 256,   /* that are scored together, */
    QUERIES = 192,   /* by about so many heads */
    RADIX_BITS = 11,
};

/* Some tokens of one sequence. */
typedef struct {
    const indexer_op *op;
    const step *step;
    const pages *entries;
    const int64_t *table, *ends; /* the second has each token's number of entries */
    const float *angles;
    rows x, scores;
    uint64_t *chosen;
    int64_t first, tokens;
    int64_t index; /* of the first, in its sequence */
    thread_buffers buffers;
} wave;

static int64_t tile_tokens(const indexer_op *op) { return MAX(1, QUERIES / op->heads); }
static int64_t runs_of(const wave *w) { return ceil_div(w->ends[w->first + w->tokens - 1], ENTRIES); }

static void prepare_queries(const void *context, int64_t begin, int64_t end) {
    const wave *w = context;
    const indexer_op *op = w->op;
    for (int64_t i = begin; i < end; i++) {
        int64_t t = w->first + i / op->heads;
        float *query = row(w->x, t) + op->column + i % op->heads * op->width;
        if (op->norm.weight) cpu.vectors->rms_norm(query, op->norm.weight, op->norm.eps, query, op->width);
        rotate(&op->rope, w->angles, t, query);
    }
}

static matrix gather_entries(const wave *w, int64_t first, int64_t count, uint8_t *to) {
    int64_t size = w->entries->position_stride;
    for (int64_t at = 0; at < count; at += PAGE)
        memcpy(to + at * size, position_in(w->entries, w->table[(first + at) / PAGE], 0, 0), PAGE * size);
    return (matrix){w->entries->type, count, w->op->width, .row_bytes = size, .data = to};
}

/* Each takes a token's `logits`: a row of ENTRIES for each head, for the n entries from `at`. */
static void add_up_heads(const wave *w, int64_t t, float *logits, int64_t at, int64_t n) {
    const indexer_op *op = w->op;
    const activation relu = plain(RELU, 0);
    float *scores = memset(row(w->scores, t) + at, 0, n * sizeof(float));
    for (int64_t h = 0; h < op->heads; h++, logits += ENTRIES) {
        float weight = op->weights_column < 0 ? 1 : row(w->x, w->first + t)[op->weights_column + h];
        cpu.vectors->activate(&relu, logits, 0, logits, n);
        cpu.vectors->add_scaled(scores, logits, weight, n);
    }
}

static float *scores_of(const wave *w, int64_t t, int64_t choice) {
    return row(w->scores, t) + choice * w->scores.stride / choices_of(w->op);
}

static void find_block_tops(const wave *w, int64_t t, const float *logits, int64_t at, int64_t n) {
    int64_t block = w->op->block, seen = MIN(n, w->ends[w->first + t] - at);
    for (int64_t h = 0; h < w->op->heads; h++, logits += ENTRIES) {
        for (int64_t first = 0; first < seen; first += block) {
            float top = logits[first];
            for (int64_t i = first; i < MIN(seen, first + block); i++) top = MAX(top, logits[i]);
            scores_of(w, t, h)[(at + first) / block] = top;
        }
    }
}

static void score_entries(const void *context, int64_t begin, int64_t end) {
    const wave *w = context;
    const indexer_op *op = w->op;
    float *keys = borrow(&w->buffers), *logits = keys + ENTRIES * op->width;
    for (int64_t item = begin, tile = tile_tokens(op); item < end; item++) {
        int64_t first = item / runs_of(w) * tile, at = item % runs_of(w) * ENTRIES;
        int64_t tokens = MIN(tile, w->tokens - first), n = MIN(ENTRIES, w->ends[w->first + first + tokens - 1] - at);
        if (n <= 0) continue;
        input queries[tokens * op->heads];
        float *outputs[tokens * op->heads];
        for (int64_t r = 0; r < tokens * op->heads; r++) {
            float *own = row(w->x, w->first + first + r / op->heads) + op->column + r % op->heads * op->width;
            queries[r] = (input){{(uint8_t *)own}}, outputs[r] = logits + r * ENTRIES;
        }
        matrix entries = gather_entries(w, at, n, (uint8_t *)keys);
        cpu.vectors->multiply(&(product){&entries, tokens * op->heads, queries, outputs, .format = FLOATS}, 0, n);
        for (int64_t t = 0; t < tokens; t++)
            if (op->block) find_block_tops(w, first + t, outputs[t * op->heads], at, n);
            else add_up_heads(w, first + t, outputs[t * op->heads], at, n);
    }
    give_back(keys);
}

/* In the order of the floats. */
static uint32_t rank_of(float score) {
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

/* The rank of the kth best. `k` becomes the number that are chosen of that very rank. */
static uint32_t threshold_of(const float *scores, int64_t n, int64_t *k) {
    uint64_t found = 0;
    for (int shift = 2 * RADIX_BITS; shift >= 0; shift -= RADIX_BITS) {
        int32_t counts[1 << RADIX_BITS] = {0}, digit = (1 << RADIX_BITS) - 1;
        for (int64_t i = 0; i < n; i++) {
            uint64_t upper = rank_of(scores[i]) >> shift;
            counts[upper % (1 << RADIX_BITS)] += upper >> RADIX_BITS == found;
        }
        for (; counts[digit] < *k; digit--) *k -= counts[digit];
        found = found << RADIX_BITS | digit;
    }
    return (uint32_t)found;
}

static void set_bits(uint64_t *bits, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i++) bits[i / BLOCK] |= 1ull << i % BLOCK;
}

/* Of equal scores, the earliest. */
static void choose_entries(const void *context, int64_t begin, int64_t end) {
    const wave *w = context;
    const indexer_op *op = w->op;
    int64_t spread = op->block ? op->block : op->spread, words = chosen_words(w->step->size);
    for (int64_t item = begin; item < end; item++) {
        int64_t t = item / choices_of(op), entries = w->ends[w->first + t], ties = op->budget;
        int64_t n = op->block ? ceil_div(entries, op->block) : entries, last = op->block ? entries : n * spread;
        float *scores = scores_of(w, t, item % choices_of(op));
        for (int64_t i = MAX(0, n - op->last_blocks); i < n; i++) scores[i] = INFINITY;
        uint32_t least = threshold_of(scores, n, &ties);
        uint64_t *bits = memset(w->chosen + (w->first * choices_of(op) + item) * words, 0, words * sizeof *bits);
        for (int64_t i = 0; i < n; i++) {
            uint32_t rank = rank_of(scores[i]);
            if (rank > least || (rank == least && ties-- > 0)) set_bits(bits, i * spread, MIN((i + 1) * spread, last));
        }
        if (op->spread > 1) set_bits(bits, last, w->index + t + 1);
    }
}

void run_indexer(const indexer_op *op, step *s, const float *angles, rows x, uint64_t *chosen, workspace memory) {
    int64_t block = MAX(1, op->block), most = round_up(s->size.context, ENTRIES) / block * choices_of(op);
    int64_t words = choices_of(op) * chosen_words(s->size);
    wave w = {op, s, .angles = angles, .x = x, .chosen = chosen};
    w.scores = (rows){TAKE(&memory, float, MIN(WAVE, s->rows) * most), most};
    w.buffers = take_for_threads(&memory, ENTRIES * (op->width + tile_tokens(op) * op->heads) * sizeof(float));
    if (is_planning(memory)) return;
    const compressed_state *state = &s->states[op->layer].indexer;
    const attention_metadata *m = &s->attention[state->pool];
    w.entries = &state->entries, w.ends = m->ends, s->chosen = 0, s->choices = choices_of(op);
    for (int64_t sequence = 0; sequence < s->size.sequences; sequence++) {
        int64_t begin = m->bounds[sequence], end = m->bounds[sequence + 1];
        w.table = m->tables + sequence * m->table_stride;
        for (w.first = begin; w.first < end && m->ends[w.first] <= op->budget * block; w.first++)
            memset(chosen + w.first * words, 255, words * sizeof *chosen);
        for (; w.first < end; w.first += w.tokens, s->chosen = chosen) {
            w.tokens = MIN(WAVE, end - w.first);
            w.index = op->spread > 1 ? s->scan.begins[sequence] + w.first - begin : 0;
            parallel(prepare_queries, &w, w.tokens * op->heads, 16, 256);
            parallel(score_entries, &w, ceil_div(w.tokens, tile_tokens(op)) * runs_of(&w), 1, 4);
            parallel(choose_entries, &w, w.tokens * s->choices, 1, 4);
        }
    }
}

attention_metadata with_chosen(const step *s, int64_t pool, int64_t most_seen) {
    attention_metadata m = s->attention[pool];
    if (!most_seen) return m;
    m.chosen = s->chosen, m.chosen_stride = s->choices * chosen_words(s->size);
    m.chosen_head_stride = s->choices > 1 ? chosen_words(s->size) : 0;
    return m;
}
