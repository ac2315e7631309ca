/* digest.h - a checksum of stored weights, taken from their planes while those are in the cache.
 *
 * Each row is hashed in its own vector lane. The hashes are then added up, so a matrix has the same
 * checksum however it is cut into tasks. It notices accidents; it does not resist forgery.
 */
#pragma once

#include "experts/storage/step.h"

/* Starts as zeros. */
struct digest {
    uint64_t lanes[PANEL_ROWS];
};

/* Adds count planes to the checksum. place must be different for each call on one matrix, so that
 * swapped planes are noticed. */
void digest_add(struct digest *digest, uint64_t place, const void *planes, size_t count);

/* The same for two planes that need not be adjacent, such as a step's scales and mins. */
void digest_add_pair(struct digest *digest, uint64_t place, const void *first, const void *second);

/* The checksum as one number. If a matrix is spread over several digests, the sum of their values
 * is the value that a single digest would have. */
uint64_t digest_value(const struct digest *digest);
