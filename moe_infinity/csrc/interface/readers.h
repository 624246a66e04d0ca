/* The threads that fill the cache. */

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
