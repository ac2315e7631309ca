/* hardware.h - measures the two limits on a layer's speed: memory and arithmetic. */
#pragma once

#include "experts/kernels/kernel.h"

/* Memory that is several times the size of the caches that its threads share. */
struct sweep {
    char *memory;
    size_t bytes;
    unsigned threads;
};

/* More cache than so many threads reach, on any but a few CPUs with stacked cache. */
size_t hardware_cache_bound(unsigned threads);

MUST_CHECK enum status sweep_create(unsigned threads, struct sweep *sweep, struct error *err);
void sweep_destroy(struct sweep *sweep);

/* Reads all of it, which also empties the caches. Returns the bytes a second. */
double sweep_read(const struct sweep *sweep);

/* Operations a second, counting two for a multiply-add, of the kernel's multiply instruction. */
double hardware_peak(const struct kernel *kernel, unsigned threads);
