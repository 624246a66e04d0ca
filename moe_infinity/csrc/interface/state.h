/* What sequences remember. */

/* One layer's keys or values, [page][head][position][D]. Strides count bytes. */
typedef struct {
    uint8_t *data;
    int64_t type, heads, width, page_stride, head_stride, position_stride;
} pages;

/* One recurrent state for each slot. */
typedef struct {
    float *data;
    int64_t stride;
} slots;

/* An entry for each group of tokens, and the tokens' rows that later entries still need. */
typedef struct {
    pages entries;
    slots tail;
    int64_t pool;
} compressed_state;

typedef struct {
    pages keys, values; /* for latent attention: the latents, and the rotary keys */
    slots conv, scan, ngram_conv;
    int64_t pool;                          /* of the pages */
    compressed_state indexer, compressor;
} layer_state;

/* Sequence s has tokens [bounds[s], bounds[s + 1]), and its pages in row s of `tables`. Token t sees
 * positions [starts[t], ends[t]) of those; neither falls from one token of a sequence to the next.
 * Its own keys go to places[t], a page times its size plus a position. In a pool of entries, a token
 * sees those that are whole, and its place is its group's. */
typedef struct {
    const int64_t *tables, *bounds, *starts, *ends, *places;
    int64_t table_stride;
    const uint64_t *chosen; /* null, or a row of bits for each token: it sees only those positions */
    int64_t chosen_stride, chosen_head_stride; /* the second is 0 if all KV heads see the same */
} attention_metadata;

/* Sequence s has its states in slot own[s], unless it begins at position 0. The states after token t
 * also go to slot snapshots[t], unless that is negative. */
typedef struct {
    const int64_t *bounds, *own, *begins, *snapshots;
} scan_metadata;

/* All that a step's scratch memory depends on. Sequences that add one token come first. */
typedef struct {
    int64_t tokens, sequences;
    int64_t context, prefill_context; /* the longest sequence, and of those that add several */
    int64_t top_k;                    /* of routes that the caller gives */
} step_size;
