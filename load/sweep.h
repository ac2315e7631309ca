/* sweep.h - finds the highest rate that meets a latency target. */
#pragma once

#include "load/run.h"

enum { SWEEP_RUNGS = 8, SWEEP_HALVINGS = 3 };

struct sweep {
    struct tally steps[1 + SWEEP_RUNGS + SWEEP_HALVINGS]; /* the first is the one at saturation */
    size_t step_count;
    const struct tally *best; /* NULL if no rate met the target */
};

/* Measures saturation, climbs to it in equal rungs, then halves the gap above the best rung.
 * observe, unless NULL, sees each step as it ends. A step with failed requests ends the sweep.
 * Call sweep_release afterwards, whatever the result. */
MUST_CHECK enum status sweep_run(struct traffic *traffic, void (*observe)(const struct tally *),
                                 struct sweep *sweep, struct error *err);
void sweep_release(struct sweep *sweep);
