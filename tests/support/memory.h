/* memory.h - zeroed memory for tests. These functions abort if memory runs out. */
#pragma once

#include <stddef.h>

/* Like calloc. The caller frees the memory. */
void *zeroed(size_t count, size_t size);

/* Allocates floats that end right at an inaccessible page, so that going past the last one crashes.
 * guarded_free needs the same count. */
float *guarded_alloc(size_t count);
void guarded_free(float *values, size_t count);
