/* trial.h - finds out by experiment whether looking ahead makes streams faster.
 *
 * Whether it does depends on the pause, the caches and whoever else needs the cores, none of which
 * the daemon can see. So a trial looks ahead in half of the steps from one layer to the next, and
 * times each whole step, the client's pause included. It ends once one side is clearly faster. The
 * verdict then stands for 2,048 to 8,192 steps, or until the pauses change by half.
 *
 * This is only the policy, and has no clock.
 */
#pragma once

#include <stdbool.h>

#include "base/random.h"

/* All zeros is a trial that has just begun. */
struct payoff_trial {
    struct trial_side {
        double count, sum, squares;
    } sides[2];        /* without and with looking ahead */
    bool looks_ahead;  /* in the current run of steps */
    unsigned run_left; /* its steps to come */
    struct random random;

    bool is_over, pays;
    unsigned verdict_steps;         /* for which the verdict stands */
    unsigned steps_since;           /* it ended */
    double pause, pause_at_the_end; /* running means of the logarithm */
};

/* Whether to look ahead in the next step. */
bool trial_choose(struct payoff_trial *trial);

/* Counts a step. slowness is its time divided by the usual time of a step to that layer. */
void trial_count(struct payoff_trial *trial, bool looked_ahead, double pause_seconds,
                 double slowness);
