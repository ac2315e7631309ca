/* hardware.h - measures the two limits on a layer's speed: memory bandwidth and peak arithmetic. */
#pragma once

#include "experts/kernels/kernel.h"

/* A buffer for measuring memory bandwidth, several times as large as its threads' caches. */
struct bandwidth_probe {
    char *memory;
    size_t bytes;
    unsigned threads;
};

/* An upper bound on the bytes of cache that this many threads can reach: 32 MiB for each of 4 to 40
 * threads. Only a few CPUs with stacked cache have more. */
size_t hardware_cache_bound(unsigned threads);

/* Allocates a buffer of four times hardware_cache_bound, and has the threads write all of it, so
 * that its pages exist. */
MUST_CHECK enum status probe_create(unsigned threads, struct bandwidth_probe *probe,
                                    struct error *err);

/* Frees the probe's buffer. */
void probe_destroy(struct bandwidth_probe *probe);

/* Reads the whole buffer on all its threads, and returns the bytes read per second. That also
 * pushes everything else out of the caches. */
double probe_bandwidth(const struct bandwidth_probe *probe);

/* The operations per second that this many threads reach with the kernel's multiply instruction and
 * no memory traffic. A multiply-add counts as two operations. */
double hardware_peak(const struct kernel *kernel, unsigned threads);
