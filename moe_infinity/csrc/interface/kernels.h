/* Single kernels, for layers that transformers runs. They allocate their own scratch memory, and
 * return whether it ran out. */

/* Each query has a part for `keys`, and then one for `shared_keys`, which all heads have in common
 * and which may be of no width. The result is [T][heads][D], with `out_stride` for each token. */
typedef struct {
    pages keys, shared_keys, values;
    const float *queries, *sinks; /* `sinks` may be null */
    int64_t heads, head_stride, token_stride, out_stride;
    float scale, softcap; /* `softcap` may be 0 */
    int64_t most_seen;    /* of the metadata's chosen positions; 0 if there are never any */
    float *log_totals;    /* null, or [T][heads] for the log of each softmax's sum */
    int64_t continues;    /* those and the result are of other keys, in the same softmax */
} attention;

int moe_linear(const linear *, const float *x, int64_t tokens, float *y);
/* Write x[head][t] to places[t]. */
void moe_store(const pages *, const float *x, int64_t head_stride, int64_t token_stride,
               const int64_t *places, int64_t tokens);
int moe_attend(const attention *, const attention_metadata *, step_size, float *out);
int moe_attend_latent(const latent_heads *, const layer_state *, const attention_metadata *, step_size,
                      const float *queries, float *out);
int64_t moe_plan_latent(const latent_heads *, step_size); /* bytes that it allocates */
