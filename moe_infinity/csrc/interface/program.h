/* Programs, and a step of one. */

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
    const int64_t *positions, *tokens; /* the second may be null, unless a table routes */
    const int64_t *wanted; /* the tokens whose results are needed, in order */
    int64_t wanted_count;
    const uint8_t *embedding_rows, *const *ngram_rows; /* the second by an op's `index` */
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
    int64_t next_op, rows, width, top_k, columns, aside_width, mixes_streams;
    float *value; /* [rows][width]: the last op's result */
    const float *frequencies;
    const uint64_t *chosen; /* by the last indexer; null if every token sees all */
    int64_t choices;        /* that it has for each token: one, or one for each KV head */
    int64_t failed_key;
} step;

/* After PAUSED, and after adding up the ranks' `value`, call `moe_run` again. A long step pauses now
 * and then with nothing pinned, so that it can be given up. */
enum { DONE, PAUSED, NEEDS_ALL_REDUCE, LOAD_FAILED };

int64_t moe_plan(const program *, step_size); /* bytes of scratch */
int moe_run(const program *, step *);
