/* The CPU and the core's threads. */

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
