/* hardware.h - measures the two limits on a layer's speed: memory and arithmetic. */
#pragma once

#include "experts/kernels/kernel.h"

/* Memory that is several times the size of the caches that its threads share. */
struct bandwidth_probe {
    char *memory;
    size_t bytes;
    unsigned threads;
};

/* More cache than so many threads reach, on any but a few CPUs with stacked cache. */
size_t hardware_cache_bound(unsigned threads);

MUST_CHECK enum status probe_create(unsigned threads, struct bandwidth_probe *probe,
                                    struct error *err);
void probe_destroy(struct bandwidth_probe *probe);

/* Reads all of it, which also empties the caches. Returns the bytes a second. */
double probe_bandwidth(const struct bandwidth_probe *probe);

/* Operations a second, counting two for a multiply-add, of the kernel's multiply instruction. */
double hardware_peak(const struct kernel *kernel, unsigned threads);
