/* What ops share. Each takes its memory from a workspace, and none allocates. */
#pragma once

#include "core.h"

/* ---- Scratch memory ----
 *
 * A workspace is passed by value, so what a function takes is free again when it returns. While
 * planning there is no memory: an op takes the most that it could need for a step of this size,
 * and touches nothing. */
typedef struct {
    uint8_t *base;
    int64_t used, size, threads;
    int64_t *most;
} workspace;

INLINE int is_planning(workspace w) { return !w.base; }
void *take(workspace *, int64_t bytes);
#define TAKE(w, type, count) ((type *)take(w, (count) * sizeof(type)))
void end_workspace(workspace);

/* A buffer for each thread, which it borrows for a run of items. */
typedef struct {
    uint8_t *data;
    int64_t stride, count;
} thread_buffers;

thread_buffers take_for_threads(workspace *, int64_t bytes);
void *borrow(const thread_buffers *);
void give_back(void *buffer);

/* ---- Products ---- */

int may_narrow(void);
/* The format that a matrix multiplies so many tokens in, and all that it needs, as a set of bits. */
int format_of(const matrix *, int64_t tokens);
unsigned formats_of(const matrix *, int64_t tokens);
int64_t input_bytes(unsigned formats, int64_t n);
int64_t most_input_bytes(int is_sensitive, int64_t n);
input prepare_input(unsigned formats, const float *x, int64_t n, uint8_t *to);
void prepare_inputs(unsigned formats, const float *x, int64_t stride, int64_t n, int64_t tokens,
                    uint8_t *memory, input *inputs);
void run_products(const product *, int64_t count);
/* A cached matrix, once its key is pinned and ready. */
matrix in_its_slot(const paged_weights *, int64_t key, int64_t index);

typedef struct {
    float *data;
    int64_t stride;
} rows;

INLINE float *row(rows r, int64_t t) { return r.data + t * r.stride; }
INLINE rows from_column(rows r, int64_t column) { return (rows){r.data ? r.data + column : 0, r.stride}; }

void apply_linear(const linear *, rows x, int64_t tokens, rows y, workspace);
/* The same where some of its matrices may be in the cache. This and the other functions that take
 * a step return DONE or LOAD_FAILED. */
int apply_paged_linear(step *, const linear *, rows x, int64_t tokens, rows y, workspace);
int run_low_rank(const low_rank_op *, step *, rows x, rows y, workspace);
/* Head h multiplies x[t] + h * `x_head`, and its outputs go to y[t] + h * `y_head`. */
void apply_per_head(const matrix *, int64_t heads, rows x, int64_t x_head, int64_t tokens, rows y,
                    int64_t y_head, workspace);
/* Calls `work` on pinned keys in batches, as they arrive, and releases them. It reorders them. */
int for_each_ready(step *, int64_t *keys, int64_t count,
                   void (*work)(void *, const int64_t *keys, int64_t count), void *context);

/* ---- Ops ---- */

void norm_rows(const norm_op *, rows x, int64_t tokens, int64_t width, rows y);
void activate_rows(const activation *, rows x, int64_t tokens, int64_t width, rows y);
void add_rows(rows total, rows x, float scale, int64_t tokens, int64_t width);
void copy_rows(rows x, int64_t tokens, int64_t width, rows y);
void reorder_rows(const int64_t *columns, rows x, int64_t tokens, rows y);
void scale_row(float *x, float factor, int64_t n);

/* angles[T][2][pairs]: each token's cosines, and then its sines. */
void fill_angles(const rope *, const int64_t *positions, int64_t tokens, float *angles);
void angles_at(const rope *, int64_t position, float *angles);
void rotate(const rope *, const float *angles, int64_t token, float *head);
void apply_temperature(const temperature *, int64_t position, float *query, int64_t n);

/* These may change `projected`. */
void run_attention(const attention_op *, const step *, const float *angles, rows projected, float *out,
                   workspace);
void run_latent_attention(const latent_attention_op *, const step *, const float *angles, rows projected,
                          float *out, workspace);
void run_compressed_attention(const compressed_attention_op *, const step *, const float *angles, rows projected,
                              float *out, workspace);
void run_compress(const compress_op *, const step *, const float *angles, rows projected, workspace);
/* chosen[T][choices_of][chosen_words] gets a bit for each position. */
void run_indexer(const indexer_op *, step *, const float *angles, rows projected, uint64_t *chosen, workspace);
INLINE int64_t choices_of(const indexer_op *op) { return op->block ? op->heads : 1; }
INLINE int64_t chosen_words(step_size size) { return ceil_div(size.context, BLOCK); }
/* A pool's metadata, for attention that may see only what was chosen. */
attention_metadata with_chosen(const step *, int64_t pool, int64_t most_seen);
void attend(const attention *, const attention_metadata *, step_size, float *out, workspace);
void attend_latent(const latent_heads *, const layer_state *, const attention_metadata *, step_size,
                   rows queries, float *out, workspace);
void run_scan(const scan_op *, const layer_state *, const scan_metadata *, step_size, rows projected,
              float *out, workspace);

/* These read the step's residual. */
void run_hyper_connection(const hyper_connection_op *, step *, rows shares, rows y, workspace);
int run_gated_residual(const gated_residual_op *, step *, rows shares, rows y, workspace);
void add_to_streams(const step *, int64_t hidden, rows shares, float scale);
void gate_ngrams(const gate_ngrams_op *, const step *, rows x, rows y, workspace);

/* routes[T][K], best first, and weights[T][K], with one more column for a shared expert. Of one token in
 * `every`. */
void route(const router *, const step *, rows x, int64_t every, int64_t *routes, float *weights, workspace);
int run_experts(const experts_op *, step *, rows x, const int64_t *routes, const float *weights,
                float *out, workspace);
