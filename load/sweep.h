/* sweep.h - finds the most streams, or the highest rate, that meets a latency target. */
#pragma once

#include "load/run.h"

/* Enough to double from 1 stream to the 65,536 that --streams allows, and then to bisect, with
 * two tries for each number. */
enum { MOST_SWEEP_STEPS = 48 };

/* Each step is one run, with one number of streams or at one rate. */
struct load_sweep {
    struct tally steps[MOST_SWEEP_STEPS];
    size_t step_count;
    const struct tally *best; /* NULL if no step met the target, or the sweep was abandoned */

    bool abandoned; /* during its last step, for this reason */
    struct error reason;
};

/* With --streams, it doubles their number from 1 until a step misses the target or has them all.
 * Then it bisects, until the answer is exact or within 1/32 of the least number that missed.
 * A number has missed only if it does so twice in a row.
 *
 * Otherwise it first runs flat out, to measure the saturation rate. Then it offers 1/8, 2/8 and so
 * on up to all of that rate: the rungs. Then it bisects three times between the highest rung that
 * met the target and the next.
 *
 * observe, unless NULL, sees each step as it ends.
 *
 * If a request fails, the daemon goes away or the user interrupts, the steps not yet tried might
 * have met the target too. So the sweep is abandoned, and has no best step. Only moed-load's own
 * failures are returned. Call sweep_release afterwards, whatever the result. */
MUST_CHECK enum status sweep_run(struct traffic *traffic, void (*observe)(const struct tally *),
                                 struct load_sweep *sweep, struct error *err);

/* Releases the tally of every step. */
void sweep_release(struct load_sweep *sweep);
