#include "experts/threads/seating.h"

void seating_open(struct seating *seating, unsigned threads)
{
    if (spread_threads(&seating->spread) != threads)
        seating->spread = topology_spread(threads);
    seating->round++;
}

/* Takes the first free seat from first to end - 1, going round from the one that the thread's
 * number suggests. Returns false if all are taken. */
static bool take_among(struct seating *seating, unsigned first, unsigned end, unsigned number,
                       unsigned *seat)
{
    const unsigned count = end - first;

    for (unsigned tried = 0; tried < count; tried++) {
        /* This equals number + tried if that lies in the range. */
        *seat = first + (number + tried + count - first % count) % count;
        atomic_uint_least64_t *taken = &seating->seats[*seat].round;
        if (*taken != seating->round && atomic_exchange(taken, seating->round) != seating->round)
            return true;
    }
    return false;
}

unsigned seating_take(struct seating *seating, unsigned number)
{
    const struct spread *spread = &seating->spread;
    unsigned seat = number;

    if (spread->node_count == 1)
        return seat;
    const struct cpu *cpu = topology_current_cpu();
    for (unsigned n = 0; cpu && n < spread->node_count; n++)
        if (spread->nodes[n] == cpu->within[SCOPE_NODE] &&
            take_among(seating, spread->first_seats[n], spread->first_seats[n + 1], number, &seat))
            return seat;
    take_among(seating, 0, spread_threads(spread), number, &seat);
    return seat;
}
