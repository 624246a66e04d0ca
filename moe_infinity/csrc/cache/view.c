/* What the cache shows of itself. Looking changes nothing. */
#include "cache/cache.h"

int64_t moe_cache_reached(const cache *c) { return c->reached; }

void moe_cache_view(cache *c, double seconds, uint8_t *flags) {
    lock(c);
    int is_active = c->in_step || c->quiet_from > time_now(c) - seconds;
    for (int64_t key = 0; key < c->layout.keys; key++) {
        const entry *e = &c->entries[key];
        int64_t step = c->steps - (c->in_step && e->layer >= c->reached); /* its layer's latest */
        int is_used = is_active && step && e->used_in == step && (e->state != ABSENT || e->above);
        int is_read = e->state == LOADING || (is_used && e->reason != FILL && e->read_in == step);
        flags[key] = VIEW_CACHED * (e->state == CACHED) | VIEW_USED * is_used | VIEW_READ * is_read |
                     VIEW_ABOVE * e->above;
    }
    unlock(c);
}
