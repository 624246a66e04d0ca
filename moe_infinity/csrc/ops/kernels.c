/* Single kernels, outside any program. */
#include "ops/ops.h"

/* Makes the call twice: to plan `w`, and then with it. */
#define WITH_SCRATCH(call)                                                                          \
    int64_t most = LINE;                                                                            \
    workspace w = {.threads = moe_thread_count(), .most = &most};                                   \
    call;                                                                                           \
    w.base = aligned_alloc(LINE, most), w.size = most;                                              \
    if (!w.base) return 1;                                                                          \
    prefer_huge_pages(w.base, w.size);                                                              \
    call;                                                                                           \
    end_workspace(w);                                                                               \
    free(w.base);                                                                                   \
    return 0

void moe_interleave(const matrix *m, uint8_t *spare) { cpu.bytes->interleave(m, spare); }

int moe_linear(const linear *layer, const float *x, int64_t tokens, float *y) {
    rows inputs = {(float *)x, inputs_of(layer->matrices)}, outputs = {y, layer->outputs};
    WITH_SCRATCH(apply_linear(layer, inputs, tokens, outputs, w));
}

int moe_attend(const attention *a, const attention_metadata *metadata, step_size size, float *out) {
    WITH_SCRATCH(attend(a, metadata, size, out, w));
}

int moe_attend_latent(const latent_heads *h, const layer_state *state, const attention_metadata *metadata,
                      step_size size, const float *queries, float *out) {
    rows each = {(float *)queries, h->heads * (outputs_of(h->keys) + h->rotary_size)};
    WITH_SCRATCH(attend_latent(h, state, metadata, size, each, out, w));
}

int64_t moe_plan_latent(const latent_heads *h, step_size size) {
    int64_t most = 0;
    attend_latent(h, 0, 0, size, (rows){0}, 0, (workspace){.threads = moe_thread_count(), .most = &most});
    return most;
}
