/* Matrices, as they are encoded. */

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
    int64_t groups;      /* if several, each has an equal share of the matrices, and inputs of its own */
} linear;

/* Pack bfloat16 weights[rows][cols] into `out`, which is as large. Returns the size, or 0 for a
 * matrix that would not shrink or whose shape the format cannot hold. */
int64_t moe_pack(const uint8_t *weights, int64_t rows, int64_t cols, uint8_t *out);
/* Lay an integer encoding's `data` out for the kernels, in place. Its rows are a multiple of 16, and
 * `spare` has room for so many. */
void moe_interleave(const matrix *, uint8_t *spare);
/* Rows at `data` of an encoding that keeps all of a row together, as floats. */
void moe_decode(const matrix *like, const uint8_t *data, int64_t rows, float *to);
