/* pages.h - large, zeroed, page-aligned memory, on huge pages where the kernel grants them. */
#pragma once

#include <stddef.h>

/* Returns NULL on failure. A page is only backed once written, on the writer's NUMA node. */
void *pages_alloc(size_t bytes);

/* Lengthens pages that were given for bytes, and may move them, though without copying. Returns
 * NULL on failure, and then the pages are as before. */
void *pages_grow(void *pages, size_t bytes, size_t new_bytes);

/* Likewise, for memory of which much will never be written. The kernel does not count it in
 * advance, so it may exceed what the machine has. */
void *pages_reserve(size_t bytes);

/* bytes is what was asked for. NULL is ignored. */
void pages_free(void *pages, size_t bytes);
