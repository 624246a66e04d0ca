/* A scan over SCAN_TOKENS at once, as matrix products. With S the state before them, and d(j, t) the
 * decay after token j up to token t:
 *
 *   read(x, t) = d(start, t) * x S + the sum over earlier j of d(j, t) * (x . key[j]) * change[j]
 *   change[t]  = rate[t] * (value[t] - read(key[t], t)), where Mamba reads nothing
 *   out[t]     = read(query[t], t) + (query[t] . key[t]) * change[t]
 *   S          = d(start, end) * S + the sum over j of d(j, end) * key[j]' change[j] */

typedef struct {
    float *state;      /* [value_width / BLOCK][key_width][BLOCK], so that each part is a panel */
    float *keys;       /* [key_width][SCAN_TOKENS] */
    float *normalised; /* [SCAN_TOKENS][2][key_width] */
    input *columns;    /* each row of `keys` */
} chunk_memory;

INLINE chunk_memory chunk_memory_in(const scan_op *m, float *scratch) {
    float *keys = scratch + m->key_width * round_up(m->value_width, BLOCK);
    float *normalised = keys + m->key_width * SCAN_TOKENS;
    return (chunk_memory){scratch, keys, normalised, (input *)(normalised + 2 * SCAN_TOKENS * m->key_width)};
}

/* Into its panels, or back. */
static void move_state(const scan_op *m, float *state, float *panels, int is_inward) {
    const int64_t rows = m->key_width, width = m->value_width;
    if (is_inward && width % BLOCK) memset(panels, 0, rows * round_up(width, BLOCK) * sizeof(float));
    for (int64_t col = 0; col < width; col += BLOCK) {
        for (int64_t i = 0, n = MIN(BLOCK, width - col); i < rows; i++, panels += BLOCK) {
            float *own = state + i * width + col;
            if (m->rule == DELTA_RULE) memcpy(is_inward ? panels : own, is_inward ? own : panels, n * sizeof(float));
            else if (is_inward) for (int64_t j = 0; j < n; j++) panels[j] = state[(col + j) * rows + i];
            else for (int64_t j = 0; j < n; j++) state[(col + j) * rows + i] = panels[j];
        }
    }
}

/* x . key[j] for each j up to t, and perhaps a few more. */
INLINE void overlaps(const float *x, const scan_token *tokens, int64_t t, int64_t n, float *to) {
    for (int64_t j = 0; j <= t; j += 4) {
        vec acc[4] = {{0}};
        for (int64_t i = 0; i < n; i += LANES)
            UNROLL for (int r = 0; r < 4; r++)
                acc[r] = madd(load_up_to(x + i, n - i), load_up_to(tokens[MIN(j + r, t)].key + i, n - i), acc[r]);
        quad four = sums(acc[0], acc[1], acc[2], acc[3]);
        memcpy(to + j, &four, sizeof four);
    }
}

/* Subnormal numbers are slow. */
INLINE float decayed(float x, float decay) { return x * decay < 1e-18f ? 0 : x * decay; }

typedef struct {
    float by_query[SCAN_TOKENS][SCAN_TOKENS], by_key[SCAN_TOKENS][SCAN_TOKENS]; /* d(j, t) * overlap, at [t][j] */
    float from_start[SCAN_TOKENS], to_end[SCAN_TOKENS];
} chunk_factors;

static void fill_factors(const scan_op *m, const scan_token *tokens, int64_t count, chunk_factors *f) {
    for (int64_t t = 0; t < count; t++) {
        f->from_start[t] = decayed(t ? f->from_start[t - 1] : 1, tokens[t].decay);
        for (int64_t j = 0; j < t; j++) f->to_end[j] = decayed(f->to_end[j], tokens[t].decay);
        f->to_end[t] = 1;
        overlaps(tokens[t].query, tokens, t, m->key_width, f->by_query[t]);
        for (int64_t j = 0; j < t; j++) f->by_query[t][j] *= f->to_end[j];
        if (m->rule != DELTA_RULE) continue;
        overlaps(tokens[t].key, tokens, t, m->key_width, f->by_key[t]);
        for (int64_t j = 0; j < t; j++) f->by_key[t][j] *= f->to_end[j];
    }
}

/* WIDE vectors from `part` of the panel at `col`. `reads` has the queries', and then the keys'. */
INLINE void solve_columns(int is_delta, const scan_token *tokens, int64_t count, const chunk_factors *f, int64_t col,
                          int64_t width, int part, vec (*reads)[VECS], vec (*changes)[VECS]) {
    for (int64_t t = 0; t < count; t++) {
        vec out[WIDE], known[WIDE];
        UNROLL for (int v = 0; v < WIDE; v++) {
            out[v] = reads[t][part + v] * f->from_start[t];
            known[v] = is_delta ? reads[count + t][part + v] * f->from_start[t] : (vec){0};
        }
        for (int64_t j = 0; j < t; j++) {
            UNROLL for (int v = 0; v < WIDE; v++) {
                out[v] = madd(changes[j][part + v], splat(f->by_query[t][j]), out[v]);
                if (is_delta) known[v] = madd(changes[j][part + v], splat(f->by_key[t][j]), known[v]);
            }
        }
        UNROLL for (int v = 0; v < WIDE; v++) {
            int64_t at = col + (part + v) * LANES, left = MAX(0, width - at);
            vec change = changes[t][part + v] = (load_up_to(tokens[t].value + at, left) - known[v]) * tokens[t].rate;
            store_up_to(tokens[t].out + at, madd(change, splat(f->by_query[t][t]), out[v]), left);
        }
    }
}

static void scan_chunk(const scan_op *m, const scan_token *tokens, int64_t count, chunk_memory memory) {
    const int64_t rows = m->key_width, is_delta = m->rule == DELTA_RULE;
    chunk_factors f;
    input readers[2 * SCAN_TOKENS];
    vec reads[2 * SCAN_TOKENS][VECS], changes[SCAN_TOKENS][VECS];
    lookahead none = {(uintptr_t)reads, 0};
    fill_factors(m, tokens, count, &f);
    for (int64_t t = 0; t < count; t++) {
        readers[t].as[FLOATS] = (const void *)tokens[t].query;
        readers[count + t].as[FLOATS] = (const void *)tokens[t].key;
        for (int64_t i = 0; i < rows; i++) memory.keys[i * SCAN_TOKENS + t] = tokens[t].key[i];
    }
    for (int64_t i = 0; i < rows; i++) memory.columns[i].as[FLOATS] = (const void *)(memory.keys + i * SCAN_TOKENS);
    for (int64_t col = 0; col < m->value_width; col += BLOCK) {
        float *state = memory.state + col * rows;
        memset(reads, 0, (count << is_delta) * sizeof *reads);
        multiply_floats(&(panel){state, 0, rows}, readers, count << is_delta, (float *)reads, BLOCK, &none);
        for (int part = 0; part < VECS; part += WIDE) {
            if (is_delta) solve_columns(1, tokens, count, &f, col, m->value_width, part, reads, changes);
            else solve_columns(0, tokens, count, &f, col, m->value_width, part, reads, changes);
        }
        for (int64_t t = 0; t < count; t++)
            UNROLL for (int v = 0; v < VECS; v++) changes[t][v] *= f.to_end[t];
        const float decay = f.from_start[count - 1];
        for (int64_t i = 0; i < rows * BLOCK; i += LANES) store(state + i, load(state + i) * decay);
        multiply_floats(&(panel){changes, 0, count}, memory.columns, rows, state, BLOCK, &none);
    }
}
