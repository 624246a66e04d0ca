/* The C core's whole interface. Python reads this file too, through cffi, so it holds nothing but
 * declarations.
 *
 * Shapes: T tokens, S sequences, H hidden size, I expert width, E experts, K experts per token,
 * D head size. Strides count floats, unless they say otherwise. */
#pragma once

#include <stdint.h>

/* ---- The machine ---- */

const char *moe_isa_name(int64_t index); /* those that this CPU runs, the best first; then null */
void moe_use_isa(int64_t index);
/* Whether the calling thread's products may narrow their activations. Returns what it was. */
int64_t moe_narrow(int64_t allowed);
/* Until it is called with 0, torch computes on the calling thread alone, and the core's own pool
 * gets its number of threads. Returns whether they were taken before. */
int64_t moe_take_threads(int64_t take);
int64_t moe_thread_count(void);
/* Nanoseconds that have been spent in phases that the pool took part in. */
int64_t moe_shared_time(void);

typedef struct {
    const char *phase;
    int64_t index, nanoseconds; /* the first of a phase has index 0 */
} timed_item;

/* From now on the calling thread does each phase alone, and times up to `room` of the least runs that
 * threads could share. Returns how many it has timed since the last call. Null ends that. */
int64_t moe_time_items(timed_item *, int64_t room);
/* Nanoseconds that the pool takes for so many multiplies of bytes, all in registers. */
int64_t moe_time_dots(int64_t multiplies);
/* Interleave pages that are yet to be touched over these NUMA nodes, unless the user has set a policy
 * or the system refuses. */
void moe_spread(void *start, int64_t bytes, const int64_t *nodes, int64_t count);

/* ---- Weights ---- */

/* A row-major matrix as it is stored. A packed one's `scales` are its table of high bytes, its
 * `row_groups` each GROUP's first exception, and its `zeros` the exceptions. */
typedef struct {
    int64_t encoding, rows, cols;
    int64_t transposed;                         /* rows are inputs, not outputs */
    int64_t scale_type, scale_rows, scale_cols; /* weights that share a scale */
    int64_t zero_offset;                        /* GPTQ: added to each zero; NVFP4: divide */
    int64_t sensitive;                          /* its inputs have outlier channels */
    int64_t interleaved;                        /* by `moe_interleave` */
    int64_t row_bytes, exceptions;
    const uint8_t *data, *scales, *zeros, *row_groups;
} matrix;

/* Matrices whose outputs lie side by side. One that has a key is in the cache, and only its shape
 * is here. */
typedef struct {
    const matrix *matrices;
    int64_t count, outputs;
    const float *bias;   /* may be null */
    const int64_t *keys; /* null, or each one's: -1 if it is resident */
} linear;

/* Pack bfloat16 weights[rows][cols] into `out`, which is as large. Returns the size, or 0 for a
 * matrix that would not shrink or whose shape the format cannot hold. */
int64_t moe_pack(const uint8_t *weights, int64_t rows, int64_t cols, uint8_t *out);
/* Lay an integer encoding's `data` out for the kernels, in place. Its rows are a multiple of 16, and
 * `spare` has room for so many. */
void moe_interleave(const matrix *, uint8_t *spare);
/* Rows at `data` of an encoding that keeps all of a row together, as floats. */
void moe_decode(const matrix *like, const uint8_t *data, int64_t rows, float *to);

/* ---- The expert cache ----
 *
 * A key stands for a load unit: an expert, or a piece of a dense layer. Slots come in a few sizes,
 * numbered from the least, and a key may take a slot of its own size or a larger one. */

typedef struct cache cache;

typedef struct {
    int64_t first_key, count;
    int64_t routed;       /* only some are needed at each step */
    int64_t first_expert; /* other ranks have those before */
} cache_layer;

/* There are as many slots as keys. The caller keeps the arrays. */
typedef struct {
    int64_t keys, layers, sizes, prefetch;
    const cache_layer *layer;
    const int64_t *key_bytes, *key_sizes, *slot_sizes;
    const int64_t *offsets; /* of each slot, and of the end */
    uint8_t *memory;        /* null if it is not the host's */
} cache_layout;

/* Any may be null, where one thread does everything and never has to wait. */
typedef struct {
    void *context;
    double (*now)(void *);
    void (*lock)(void *);
    void (*unlock)(void *, int has_work);
    void (*wait)(void *, int has_work); /* with the lock, until some load has finished */
} cache_driver;

typedef struct {
    int64_t hits, misses, bytes_read, bytes_filled, prefetches, prefetches_used, prefetches_wasted;
    double stall_seconds, read_seconds;
    int64_t capacity, free, loading, cached, pinned, resident_bytes;
} cache_stats;

cache *moe_cache_new(const cache_layout *, cache_driver); /* with no slots; null without memory */
void moe_cache_free(cache *);
void moe_cache_close(cache *); /* nothing more is loaded or waited for */
cache_stats moe_cache_stats(cache *);

/* These three want no key pinned. `lay_out` leaves no slots, and returns whether memory ran out.
 * `settle` keeps the slots that take memory the same for a moment, and returns their bytes. */
void moe_cache_resize(cache *, int64_t capacity);
int moe_cache_lay_out(cache *, const cache_layout *);
int64_t moe_cache_settle(cache *);
/* Whenever no step runs, load the likeliest keys, until so many slots or all of them are in use. */
void moe_cache_fill(cache *, int64_t slots);

/* The first `streams` tokens are those of sequences that are decoding. */
void moe_cache_begin_step(cache *, int64_t tokens, int64_t sequences, int64_t streams);
void moe_cache_end_step(cache *);
int64_t moe_cache_key(const cache *, int64_t layer, int64_t expert);
/* A layer's routes[T][K], before it acquires them. A dense layer has none. */
void moe_cache_observe(cache *, int64_t layer, const int64_t *routes, int64_t tokens, int64_t top_k);
/* Count each key's chance per token as if it had been seen for so many steps. */
void moe_cache_suggest(cache *, const double *chances, double steps);

/* Pin distinct keys, and start on those that are absent. */
void moe_cache_acquire(cache *, const int64_t *keys, int64_t count, int counted);
/* Wait for any of these pinned keys, move those that are ready to the front, and return how many.
 * With 0, the first has failed, or the cache is closed. */
int64_t moe_cache_next_ready(cache *, int64_t *keys, int64_t count, int counted);
int64_t moe_cache_offset(const cache *, int64_t key); /* of one that is pinned and ready */
void moe_cache_release(cache *, const int64_t *keys, int64_t count);
int moe_cache_has(cache *, int64_t key, int or_loads);

/* Keep or load the dense layers that come next, and what is worth it of the routes[T][K] that are
 * predicted for `layer`, best first. T may be 0. */
int moe_cache_wants_prefetch(const cache *);
void moe_cache_prefetch(cache *, int64_t layer, const int64_t *routes, int64_t tokens, int64_t top_k);
/* The keys that this chose, and a choice of the caller's own in their place. */
int64_t moe_cache_expected(cache *, int64_t *keys);
void moe_cache_expect(cache *, const int64_t *keys, int64_t count);

enum { DEMAND, PREFETCH, FILL };

typedef struct {
    int64_t key; /* -1: there is none, or none before `retry_in` seconds */
    int64_t offset, reason;
    double retry_in;
} cache_load;

/* For the driver, which holds the lock. */
int moe_cache_has_work(const cache *);
cache_load moe_cache_next_load(cache *);
void moe_cache_finish_load(cache *, int64_t key, int succeeded);

/* ---- Readers ---- */

typedef struct readers readers;

typedef struct {
    int64_t size, mtime_ns, ctime_ns;
} stamp;

typedef struct {
    int direct, buffered; /* descriptors; the first may be -1 */
    int wants_digests;
    stamp stamp; /* at which it may be read */
} source_file;

/* Aligned blocks of a file, of which the first `needed` bytes must go to `at` in a unit's slot. */
typedef struct {
    int64_t file, offset, size, needed, at;
    int64_t has_digest;
    uint64_t digest; /* of those bytes as they were first read */
} extent;

typedef struct {
    int64_t first, count; /* extents; with none, it is left to `load` */
    int64_t checksummed;  /* bytes, or 0 */
    uint64_t checksum;
    int64_t checked_in;
} read_plan;

typedef struct {
    source_file *files;
    extent *extents;
    read_plan *plans; /* by key */
    uint8_t *memory;
    /* On a reader's thread, for a unit that its plan did not bring. Returns whether it did. */
    int (*load)(int64_t key, int64_t offset);
} source;

readers *moe_readers_new(void);
cache_driver moe_readers_driver(readers *);
/* Again for another source, while the cache has no slots. Returns whether no thread could start. */
int moe_readers_serve(readers *, cache *, source *, int64_t threads);
void moe_readers_trust(readers *, source_file *, stamp, int wants_digests);
void moe_readers_stop(readers *);
void moe_readers_free(readers *);

enum { LEAST_CHECKSUMMED = 256 };
uint64_t moe_checksum(const uint8_t *data, int64_t size); /* XXH3's 64 bits */

/* ---- What sequences remember ---- */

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

typedef struct {
    pages keys, values; /* for latent attention: the latents, and the rotary keys */
    slots conv, scan;
    int64_t pool; /* of the pages */
} layer_state;

/* Sequence s has tokens [bounds[s], bounds[s + 1]), and its pages in row s of `tables`. Token t sees
 * positions [starts[t], ends[t]) of those; neither falls from one token of a sequence to the next.
 * Its own keys go to places[t], a page times its size plus a position. */
typedef struct {
    const int64_t *tables, *bounds, *starts, *ends, *places;
    int64_t table_stride;
} attention_metadata;

/* Sequence s has its states in slot own[s], unless it is `fresh`. The states after token t also go
 * to slot snapshots[t], unless that is negative. */
typedef struct {
    const int64_t *bounds, *own, *fresh, *snapshots;
} scan_metadata;

/* All that a step's scratch memory depends on. Sequences that add one token come first. */
typedef struct {
    int64_t tokens, sequences;
    int64_t context, prefill_context; /* the longest sequence, and of those that add several */
    int64_t top_k;                    /* of routes that the caller gives */
} step_size;

/* ---- Ops. model/ops.py says what they and their fields mean. ---- */

enum { EMBED, NORM, LINEAR, ACTIVATE, ATTENTION, LATENT_ATTENTION, SCAN, ROUTE, EXPERTS, ADD, DIVIDE,
       SELECT_ROWS, ALL_REDUCE };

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

/* min(f(min(gate, limit_before)), limit_after) * (clamp(up, up_limit) + up_offset), or f alone */
typedef struct {
    int64_t function, gated, interleaved;
    float sharpness, limit_before, limit_after, up_limit, up_offset;
} activation;

typedef struct {
    const float *frequencies;
    int64_t pairs, pairing;
    float scale;
} rope;

typedef struct {
    int64_t layer, heads, kv_heads, head_size, gated, norms_heads;
    const float *q_norm, *k_norm, *sinks; /* each may be null */
    float eps, scale;
    rope rope;
} attention_op;

/* For each head, the part of one layer that makes its keys from a latent, the same transposed, and
 * the part that makes its values. */
typedef struct {
    const matrix *keys, *absorb, *values;
    const float *sinks; /* may be null */
    int64_t heads, rotary_size;
    float scale, softcap;
} latent_heads;

typedef struct {
    int64_t layer;
    latent_heads heads;
    linear query; /* of no matrices, if the op's input has the queries themselves */
    const float *q_norm, *latent_norm;
    float eps;
    rope rope;
} latent_attention_op;

typedef struct {
    int64_t layer, rule, heads, groups, key_width, value_width, taps, run, channels, norm_width;
    const int64_t *run_columns, *gate_columns, *step_columns, *beta_columns;
    const float *conv_weights, *conv_bias, *step_bias, *rates, *skips, *norm_weights;
    float eps, least_step, most_step;
} scan_op;

typedef struct {
    linear logits; /* one for each expert, and then one for a shared expert's gate, if it has one */
    const float *correction; /* may be null */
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
    int64_t layer, experts, width;
    activation activation;
    const float *up_bias, *down_bias; /* [E][outputs]; may be null */
    const mlp *shared;                /* may be null */
    int64_t next_layer;
    const router *next_router; /* may be null */
} experts_op;

typedef struct {
    int64_t kind;
    int64_t width; /* of its result */
    const void *fields; /* the struct of its kind; a float for ADD and DIVIDE */
} op;

/* ---- Programs ---- */

typedef struct {
    const op *ops;
    int64_t count, hidden;
    int64_t threads;   /* that its scratch memory is planned for */
    int64_t output_op; /* whose result goes to the step's `output`; -1 if none's does */
    int64_t trace_width;
} program;

/* A matrix of a cached unit. Its pointers are offsets into the slot, where their bit is set. */
typedef struct {
    matrix matrix;
    int64_t in_slot;
} paged_matrix;

typedef struct {
    const paged_matrix *matrices; /* an expert's `down` is the last */
    int64_t count;
} paged_unit;

typedef struct {
    cache *cache;
    uint8_t *memory;
    const paged_unit *units;  /* by key */
    const int64_t *layers;    /* by key */
} paged_weights;

typedef struct {
    step_size size;
    const int64_t *positions;
    const int64_t *wanted; /* the tokens whose results are needed, in order */
    int64_t wanted_count;
    const uint8_t *embedding_rows;
    int64_t *routes; /* [T][K], with */
    float *routing_weights;
    const layer_state *states;
    const attention_metadata *attention; /* by pool */
    scan_metadata scan;
    const paged_weights *weights;
    float *residual; /* [T][H]: the input, unless the program embeds */
    float *output;
    int64_t *trace; /* [T][trace_width] gets each route, as a place in a trace */
    uint8_t *scratch;
    int64_t scratch_bytes;

    /* How far it has come. All are 0 at first. */
    int64_t next_op, rows, width, top_k, columns;
    float *value; /* [rows][width]: the last op's result */
    const float *frequencies;
    int64_t failed_key;
} step;

/* After PAUSED, and after adding up the ranks' `value`, call `moe_run` again. A long step pauses now
 * and then with nothing pinned, so that it can be given up. */
enum { DONE, PAUSED, NEEDS_ALL_REDUCE, LOAD_FAILED };

int64_t moe_plan(const program *, step_size); /* bytes of scratch */
int moe_run(const program *, step *);

/* ---- Single kernels, for layers that transformers runs. They allocate their own scratch memory, and
 * return whether it ran out. ---- */

/* Each query has a part for `keys`, and then one for `shared_keys`, which all heads have in common
 * and which may be of no width. The result is [T][heads][D], with `out_stride` for each token. */
typedef struct {
    pages keys, shared_keys, values;
    const float *queries, *sinks; /* `sinks` may be null */
    int64_t heads, head_stride, token_stride, out_stride;
    float scale, softcap; /* `softcap` may be 0 */
} attention;

int moe_linear(const linear *, const float *x, int64_t tokens, float *y);
/* Write x[head][t] to places[t]. */
void moe_store(const pages *, const float *x, int64_t head_stride, int64_t token_stride,
               const int64_t *places, int64_t tokens);
int moe_attend(const attention *, const attention_metadata *, step_size, float *out);
int moe_attend_latent(const latent_heads *, const layer_state *, const attention_metadata *, step_size,
                      const float *queries, float *out);
int64_t moe_plan_latent(const latent_heads *, step_size); /* bytes that it allocates */
