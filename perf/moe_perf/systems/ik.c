/* ik_llama.cpp's structs change from commit to commit, so they are filled in against its own header. */
#include <llama.h>

struct llama_context *open_peer(const char *path, int threads, int streams, int context, int repack) {
    llama_backend_init();
    struct llama_model_params loading = llama_model_default_params();
    loading.repack_tensors = repack;
    struct llama_model *model = llama_model_load_from_file(path, loading);
    struct llama_context_params params = llama_context_default_params();
    params.n_seq_max = streams, params.n_ctx = context;
    params.n_threads = params.n_threads_batch = threads;
    return model ? llama_init_from_model(model, params) : 0;
}

int vocabulary_size(struct llama_context *context) { return llama_n_vocab(llama_get_model(context)); }

/* Each token is its sequence, position and id, and whether its logits are wanted. */
int decode(struct llama_context *context, const int32_t (*tokens)[4], int count) {
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.n_seq_id[i] = 1, batch.seq_id[i][0] = tokens[i][0];
        batch.pos[i] = tokens[i][1], batch.token[i] = tokens[i][2], batch.logits[i] = tokens[i][3];
    }
    int status = llama_decode(context, batch);
    llama_batch_free(batch);
    return status;
}
