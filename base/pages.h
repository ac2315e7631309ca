/* pages.h - large, zeroed, page-aligned memory, on huge pages where the kernel grants them. */
#pragma once

#include <stddef.h>

/* Maps zeroed memory, or returns NULL. A page takes physical memory only when it is first written,
 * on the writer's NUMA node. */
void *pages_alloc(size_t bytes);

/* Grows a mapping from bytes to new_bytes, and returns its address, which may have changed. Nothing
 * is copied. On failure it returns NULL, and the old mapping is still valid. */
void *pages_grow(void *pages, size_t bytes, size_t new_bytes);

/* Like pages_alloc, for memory of which much will never be written. The kernel does not count it in
 * advance, so it may exceed what the machine has. */
void *pages_reserve(size_t bytes);

/* Unmaps pages. bytes must be the size that was asked for. NULL is ignored. */
void pages_free(void *pages, size_t bytes);
