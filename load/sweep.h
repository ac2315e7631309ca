/* sweep.h - finds the highest rate that meets a latency target. */
#pragma once

#include "load/run.h"

enum { SWEEP_RUNGS = 8, SWEEP_HALVINGS = 3 };

/* Each step is one run at one rate. */
struct rate_sweep {
    struct tally steps[1 + SWEEP_RUNGS + SWEEP_HALVINGS]; /* the first is flat out */
    size_t step_count;
    const struct tally *best; /* NULL if no rate met the target, or the sweep was abandoned */

    bool abandoned; /* during its last step, for this reason */
    struct error reason;
};

/* First runs flat out, to measure the saturation rate. Then offers 1/8, 2/8 and so on up to all of
 * that rate: the rungs. Then bisects three times between the highest rung that met the target and
 * the next. observe, unless NULL, sees each step as it ends.
 *
 * If a request fails, the daemon goes away or the user interrupts, the rates not yet tried might
 * have met the target too. So the sweep is abandoned, and has no best rate. Only moed-load's own
 * failures are returned. Call sweep_release afterwards, whatever the result. */
MUST_CHECK enum status sweep_run(struct traffic *traffic, void (*observe)(const struct tally *),
                                 struct rate_sweep *sweep, struct error *err);

/* Releases the tally of every step. */
void sweep_release(struct rate_sweep *sweep);
