/* gather_lanes.h - grid_gather.h's gather for vectors of four lanes, with a load for each lane. */
#pragma once

#include "experts/kernels/vector.h"

/* For each lane, takes that byte of the lane's word in indexes, and loads the first word of the
 * pair that it picks. If second is not NULL, its negative lanes get the pair's second word. */
static ALWAYS_INLINE vu32 gather(const uint32_t *pairs, const uint8_t *indexes, size_t byte,
                                 const vi32 *second)
{
    const uint32_t *a = pairs + 2 * indexes[byte], *b = pairs + 2 * indexes[4 + byte];
    const uint32_t *c = pairs + 2 * indexes[8 + byte], *d = pairs + 2 * indexes[12 + byte];
    const vu32 firsts = {a[0], b[0], c[0], d[0]}, seconds = {a[1], b[1], c[1], d[1]};

    return second ? firsts ^ ((firsts ^ seconds) & (vu32)(*second >> 31)) : firsts;
}
