/* model/ops.py says what the ops and their fields mean. */

enum {
    NORM, LINEAR, LOW_RANK, REORDER, ACTIVATE, ATTENTION, LATENT_ATTENTION, COMPRESSED_ATTENTION, SCAN,
    EXPERTS, SWAP, JOIN, HYPER_CONNECTION, GATED_RESIDUAL, EMBED_NGRAMS, GATE_NGRAMS,
    /* The result of these is the residual stream, */
    EMBED, ADD,
    /* and of these it is where their input was. */
    ROUTE, COMPRESS, INDEXER, FORK, DIVIDE, SELECT_ROWS, ALL_REDUCE
};

typedef struct {
    matrix table;
    float scale;
} embed_op;

typedef struct {
    const float *weight;
    float eps;
} norm_op;

typedef struct {
    linear layer;
    int64_t first_output;
} linear_op;

typedef struct {
    linear layer;
    norm_op norm; /* its weight may be null */
    int64_t first;
} low_rank_op;

/* min(f(min(gate, limit_before)), limit_after) * (clamp(up, up_limit) + up_offset), or f alone */
typedef struct {
    int64_t function, gated, interleaved;
    float sharpness, limit_before, limit_after, up_limit, up_offset;
} activation;

typedef struct {
    const float *frequencies;
    int64_t pairs, pairing, first; /* feature that it rotates */
    float scale;
} rope;

typedef struct {
    float scale; /* 0 for none */
    int64_t length, offset;
} temperature;

typedef struct {
    int64_t layer, heads, kv_heads, head_size, value_size, gated, norms_heads, values_are_keys, most_seen;
    const float *q_norm, *k_norm, *v_norm, *sinks; /* each may be null */
    float eps, scale, value_scale;
    rope rope;
    temperature temperature;
} attention_op;

/* For each head, the part of one layer that makes its keys from a latent, the same transposed, and
 * the part that makes its values. */
typedef struct {
    const matrix *keys, *absorb, *values;
    const float *sinks; /* may be null */
    int64_t heads, rotary_size, most_seen;
    float scale, softcap;
} latent_heads;

typedef struct {
    int64_t layer;
    latent_heads heads;
    norm_op latent_norm;
    rope rope;
    temperature temperature;
} latent_attention_op;

typedef struct {
    int64_t layer, heads, head_size, has_entries, most_seen;
    norm_op q_norm, kv_norm;
    const float *sinks;
    float scale;
    rope rope;
} compressed_attention_op;

typedef struct {
    int64_t layer, column, width, for_indexer, pooling, group, overlaps;
    const float *position_bias, *key_norm_bias;
    norm_op key_norm, entry_norm; /* their weights may be null */
    rope rope;
} compress_op;

typedef struct {
    int64_t layer, column, heads, width, budget, weights_column, spread, block, last_blocks;
    norm_op norm; /* its weight may be null */
    rope rope;
} indexer_op;

typedef struct {
    int64_t layer, rule, heads, groups, key_width, value_width, taps, run, channels, norm_width, gating;
    const int64_t *run_columns, *gate_columns, *step_columns, *beta_columns;
    const float *conv_weights, *conv_bias, *step_bias, *rates, *skips, *norm_weights;
    float eps, least_step, most_step, least_exponent;
} scan_op;

typedef struct {
    linear logits; /* one for each expert, and then one for a shared expert's gate, if it has one */
    const int64_t *table; /* may be null */
    norm_op norm;
    const float *correction, *expert_scales; /* these and the norm's weight may be null */
    int64_t experts, top_k, scoring, groups, top_groups, group_best, normalise, shared;
    float scale;
} router;

typedef struct {
    int64_t layer;        /* of the cache */
    const router *router; /* null: the caller gives the routes */
    int64_t first_place, first_column; /* of the step's `trace` */
} route_op;

typedef struct {
    linear up, down;
    activation activation;
} mlp;

typedef struct {
    int64_t layer, experts, width, weighs_input;
    activation activation;
    const float *up_bias, *down_bias; /* [E][outputs]; may be null */
    const mlp *shared;                /* may be null */
    int64_t next_layer;
    const router *next_router; /* may be null */
} experts_op;

typedef struct {
    int64_t streams, iterations;
    matrix weight; /* of no rows, for the mean */
    const float *scales, *bias;
    float norm_eps, eps;
} hyper_connection_op;

typedef struct {
    int64_t streams, rank;
    norm_op norm;
    linear down, up;
} gated_residual_op;

typedef struct {
    matrix table;
    int64_t index;
} embed_ngrams_op;

typedef struct {
    int64_t layer, streams, taps, dilation;
    norm_op key_norm, query_norm, conv_norm;
    const float *conv_weights;
} gate_ngrams_op;

typedef struct {
    int64_t kind;
    int64_t width; /* of its result */
    const void *fields; /* the struct of its kind; a float for ADD and DIVIDE, and columns for REORDER */
} op;
