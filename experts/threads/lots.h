/* lots.h - shares a phase's work among threads, none of which has to turn up.
 *
 * The work is a line from 0 to 1, cut into one equal lot for each thread. A thread claims its own
 * lot from left to right, and then helps with its neighbours' lots:
 *
 *                 lot 0                 lot 1, whose thread sleeps   lot 2
 *     claims    |-------|----|---|--| |-------|----|---|--|        |-------|----|---|--|
 *     taken by      0     0    0   0      0     2    2   0             2     2    2   2
 *
 * Claims shrink towards a lot's end, so that the threads finish together. Each lot has a cache line
 * of its own, so threads do not contend until they help one another.
 *
 * A phase cannot end while a claim is open, and a thread can get no claim in a phase that has
 * ended. So a thread that comes late does no harm, provided that it reads the phase's data only
 * while it holds a claim.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/compiler.h"
#include "experts/moed.h"

/* A lot is claimed in ticks. A row of lots shares one count of the ticks that are finished. */
enum { LOT_TICKS = 1024, ROW_LOTS = 16 };

/* All zeros is a valid state. */
struct lots {
    atomic_uint least_ticks, most_ticks; /* in a claim */
    struct {
        _Alignas(CACHE_LINE) atomic_uint ticks;
    } finished[MOED_MAX_THREADS / ROW_LOTS];
    struct {
        /* The phase's serial number * 2 * LOT_TICKS + the ticks claimed. A lower value is left over
         * from an earlier phase and counts as no ticks, so no lot has to be reset. */
        _Alignas(CACHE_LINE) atomic_uint_least64_t claimed;
    } lot[MOED_MAX_THREADS];
};

/* A stretch of the line. Where two claims meet, one's `to` equals the other's `from` exactly. */
struct claim {
    double from, to;
};

/* The item at which a point of the line lies, if the line stands for count equal items. A claim
 * covers the items from item_at(from) up to, but not including, item_at(to). */
static inline size_t item_at(double point, size_t count)
{
    return (size_t)(point * (double)count + 0.5);
}

/* One thread's way through one phase. */
struct claimer {
    struct lots *lots;
    uint64_t serial;     /* of the phase: above 0, and above that of every earlier phase */
    unsigned count;      /* of the phase's lots */
    unsigned home;       /* the lot to begin with */
    bool visits_all;     /* set for the leader, so that no lot is missed; helpers try nearby lots */
    unsigned visited;    /* lots found empty so far */
    unsigned lot, ticks; /* of the open claim */
};

/* Readies count lots for a new phase, once the last is finished. The smallest claim is one part in
 * most_claims of the line, and unless claims shrink, every claim is that small. */
void lots_open(struct lots *lots, unsigned count, size_t most_claims, bool shrinking);

/* Makes every later claim of this phase as large as it can be. */
void lots_hurry(struct lots *lots);

/* Takes the next claim, or returns false if the lots in reach are empty. */
bool lots_claim(struct claimer *claimer, struct claim *claim);

/* Closes the claimer's open claim, and publishes all that the thread wrote under it. */
void lots_finish(const struct claimer *claimer);

/* Whether all the count lots of the current phase have been claimed and finished. */
bool lots_finished(const struct lots *lots, unsigned count);
