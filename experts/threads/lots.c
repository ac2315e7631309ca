#include "experts/threads/lots.h"

void lots_open(struct lots *lots, unsigned count, size_t most_claims, bool shrinking)
{
    const unsigned least = (unsigned)max_size((size_t)count * LOT_TICKS / most_claims, 1);

    atomic_store_explicit(&lots->least_ticks, least, memory_order_relaxed);
    atomic_store_explicit(&lots->most_ticks, shrinking ? LOT_TICKS : least, memory_order_relaxed);
    for (size_t row = 0; row < divide_up(count, ROW_LOTS); row++)
        atomic_store_explicit(&lots->finished[row].ticks, 0, memory_order_relaxed);
}

void lots_hurry(struct lots *lots)
{
    lots->least_ticks = LOT_TICKS;
}

static bool row_finished(const struct lots *lots, size_t row, unsigned count)
{
    return lots->finished[row].ticks == min_size(count - row * ROW_LOTS, ROW_LOTS) * LOT_TICKS;
}

/* The size of the next claim in a lot with ticks left. It is a third of them, so that a core of
 * half the speed still ends its first claim before the others end their lots. What would be left
 * goes with it, if that is less than the least claim. */
static unsigned claim_size(const struct lots *lots, unsigned left)
{
    size_t least = lots->least_ticks, size = max_size(least, min_size(left / 3, lots->most_ticks));

    return size + least > left ? left : (unsigned)size;
}

/* Takes a claim from the claimer's current lot, or returns false if the lot is empty. */
static bool claim_in_lot(struct claimer *claimer, struct claim *claim)
{
    atomic_uint_least64_t *claimed = &claimer->lots->lot[claimer->lot].claimed;
    const uint64_t start = claimer->serial * 2 * LOT_TICKS, end = start + LOT_TICKS;
    const double line = (double)claimer->count * LOT_TICKS;

    for (uint_least64_t seen = *claimed; seen < end;) {
        uint64_t at = seen < start ? start : seen;

        claimer->ticks = claim_size(claimer->lots, (unsigned)(end - at));
        if (atomic_compare_exchange_weak(claimed, &seen, at + claimer->ticks)) {
            double first = (double)claimer->lot * LOT_TICKS + (double)(at - start);
            *claim = (struct claim){first / line, (first + claimer->ticks) / line};
            return true;
        }
    }
    return false;
}

bool lots_claim(struct claimer *claimer, struct claim *claim)
{
    /* Trying a lot costs a cache miss, so a helper tries more lots in a longer phase: 4 for each
     * smallest claim that a lot holds. */
    const size_t count = claimer->count, repaid = 1 + 4 * LOT_TICKS / claimer->lots->least_ticks;
    const size_t reach = claimer->visits_all ? count : min_size(count, repaid);

    /* The lots come in the order home, home + 1, home - 1, home + 2 and so on, in a circle. */
    for (; claimer->visited < reach; claimer->visited++) {
        size_t distance = (claimer->visited + 1) / 2;
        claimer->lot =
            (claimer->home + (claimer->visited % 2 ? distance : count - distance)) % count;
        if (claimer->visited > 0 &&
            row_finished(claimer->lots, claimer->lot / ROW_LOTS, claimer->count))
            continue;
        if (claim_in_lot(claimer, claim))
            return true;
    }
    return false;
}

void lots_finish(const struct claimer *claimer)
{
    claimer->lots->finished[claimer->lot / ROW_LOTS].ticks += claimer->ticks;
}

bool lots_finished(const struct lots *lots, unsigned count)
{
    for (size_t row = 0; row < divide_up(count, ROW_LOTS); row++)
        if (!row_finished(lots, row, count))
            return false;
    return true;
}
