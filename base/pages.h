/* pages.h - large, zeroed, page-aligned memory, on huge pages where the kernel grants them. */
#pragma once

#include <stddef.h>

/* Returns NULL on failure. A page is only backed once written, on the writer's NUMA node. */
void *pages_alloc(size_t bytes);

/* bytes is what was asked for. NULL is ignored. */
void pages_free(void *pages, size_t bytes);
