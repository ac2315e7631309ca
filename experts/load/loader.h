/* loader.h - reads, checks and packs every matrix and vector of a layout, on a team of threads. */
#pragma once

#include "experts/load/layout.h"

/* Hears how many of the layout's bytes are done, many times a second, on the thread that called
 * loader_fill. Returning false ends the load with ERR_CANCELLED. */
typedef bool load_progress(void *context, size_t bytes_done);

/* Loads every placement into block on this many threads, and fills in its notes. share_block
 * must have pointed the layout into the block. progress may be NULL. Fails if quantizing would
 * round a whole projection to zero. If several tensors are damaged, the message names the first in
 * the layout, however the threads ran. */
MUST_CHECK enum status loader_fill(const struct layout *layout, uint8_t *block, unsigned threads,
                                   load_progress *progress, void *context, struct error *err);
