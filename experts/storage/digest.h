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

/* Adds some planes. place tells them from all the others that this matrix adds. */
void digest_add(struct digest *digest, uint64_t place, const void *planes, size_t count);

/* The values of a matrix's several digests add up to the value that a single one would have. */
uint64_t digest_value(const struct digest *digest);
