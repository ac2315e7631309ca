/* seating.h - gives each thread that enters an OpenMP region a seat on the node where it runs.
 *
 * A seat decides which shares of the weights its thread reads first. A pinned thread simply has
 * the seat of its OpenMP number. But a host program's threads, such as llama.cpp's, run anywhere.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/compiler.h"
#include "experts/moed.h"
#include "experts/threads/topology.h"

/* All zeros is a valid state. Only the pages of seats that are used are ever touched. */
struct seating {
    struct spread spread;
    uint64_t round; /* counts the calls of seating_open */
    struct {
        _Alignas(CACHE_LINE) atomic_uint_least64_t round; /* in which it was last taken */
    } seats[MOED_MAX_THREADS];
};

/* Frees all the seats of a team of this size. No thread may be taking one. */
void seating_open(struct seating *seating, unsigned threads);

/* Takes a seat for the calling thread, which has this number in OpenMP, and returns it. If its
 * own node is full, the seat is on another. On a single node, the seat is the number. */
unsigned seating_take(struct seating *seating, unsigned number);
