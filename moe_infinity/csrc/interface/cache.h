/* The expert cache.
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
int moe_cache_has(cache *, int64_t key);

/* Keep or load the dense layers that come next, and what is worth it of the routes[T][K] that are
 * predicted for `layer`, best first. T may be 0. */
int moe_cache_wants_prefetch(const cache *);
void moe_cache_prefetch(cache *, int64_t layer, const int64_t *routes, int64_t tokens, int64_t top_k);
/* The keys that this chose, and a choice of the caller's own in their place. */
int64_t moe_cache_expected(cache *, int64_t *keys);
void moe_cache_expect(cache *, const int64_t *keys, int64_t count);

/* A cache nearer to the arithmetic now has this key, or is about to lose it. If `take_back` returns
 * 1, the key has a slot again and is pinned, and the caller must put its bytes there. */
void moe_cache_lend(cache *, int64_t key);
int moe_cache_take_back(cache *, int64_t key);

/* The layer after the last that the running step has observed. For that step's own thread. */
int64_t moe_cache_reached(const cache *);
/* Each key's flags. It is USED if its layer's latest routes led to it and it is still here, and READ
 * if it is loading or was loaded for those routes. Both end so many seconds after the last step. */
enum { VIEW_CACHED = 1, VIEW_USED = 2, VIEW_READ = 4, VIEW_ABOVE = 8 };
void moe_cache_view(cache *, double seconds, uint8_t *flags);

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
