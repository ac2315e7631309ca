/* memory.h - zeroed memory for tests, which abort if there is none. */
#pragma once

#include <stddef.h>

/* The caller frees it. */
void *zeroed(size_t count, size_t size);

/* Floats that end right at a page which faults. */
float *guarded_alloc(size_t count);
void guarded_free(float *values, size_t count);
