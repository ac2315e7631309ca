/* hardware.h - measures the two limits on a layer's speed: memory bandwidth and peak arithmetic. */
#pragma once

#include "experts/kernels/kernel.h"
#include "experts/threads/seating.h"

/* A buffer for measuring memory bandwidth, several times as large as its threads' caches. Each NUMA
 * node has a part in proportion to its threads, and only those threads read that part. */
struct bandwidth_probe {
    char *memory;
    size_t bytes;
    struct seating *seating; /* its spread numbers the nodes */
};

/* An upper bound on the bytes of cache that this many threads can reach. It is twice their
 * last-level caches, to allow for the inner ones. It is at least 128 MiB, because a virtual machine
 * may describe smaller caches than it has. */
size_t hardware_cache_bound(unsigned threads);

/* Allocates a buffer of twice hardware_cache_bound, and at least 512 MiB. The threads write their
 * own nodes' parts, which puts the pages there. After a failure too, the probe must be destroyed.
 */
MUST_CHECK enum status probe_create(unsigned threads, struct bandwidth_probe *probe,
                                    struct error *err);

/* Frees the probe's buffer. */
void probe_destroy(struct bandwidth_probe *probe);

/* Reads the whole buffer on all its threads, and returns the bytes read per second. That also
 * pushes everything else out of the caches. */
double probe_bandwidth(const struct bandwidth_probe *probe);

/* The bytes per second that one node's threads read from its part, while the others rest. It is
 * the best of three tries. */
double probe_node_bandwidth(const struct bandwidth_probe *probe, unsigned node);

/* The operations per second that this many threads reach with the kernel's multiply instruction and
 * no memory traffic. A multiply-add counts as two operations. */
double hardware_peak(const struct kernel *kernel, unsigned threads);
