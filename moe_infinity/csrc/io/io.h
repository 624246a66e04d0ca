/* Reading a unit by its plan. None of this needs a lock. */
#pragma once

#include "core.h"

enum { MOST_EXTENTS = 32 }; /* in a plan that is followed here */

/* One thread's means to have several reads under way. It starts as 0. */
typedef unsigned long io_queue;

/* Returns whether all was well. `stamps` has that of each extent's file, from before the read. */
int read_unit(io_queue *, const source *, const read_plan *, const stamp *stamps, uint8_t *unit);
void close_queue(io_queue);
