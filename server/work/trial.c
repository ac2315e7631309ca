#include "server/work/trial.h"

#include <math.h>
#include <string.h>

enum {
    MIN_STEPS = 16, /* on each side */
    MAX_STEPS = 256,
    SETTLING_STEPS = 32, /* for the mean pause to show the verdict's own effect */
    MIN_VERDICT_STEPS = 2048,
};

/* A side is clearly faster if it leads by this many standard errors. */
static const double clear_lead = 3;

bool trial_choose(struct payoff_trial *trial)
{
    return trial->is_over ? trial->pays : random_uniform(&trial->coin) < 0.5;
}

static double mean(const struct trial_side *side)
{
    return side->sum / side->count;
}

static double variance_of_mean(const struct trial_side *side)
{
    return (side->squares / side->count - mean(side) * mean(side)) / (side->count - 1);
}

/* Ends the trial if it has seen enough. The verdict stands long enough that only about 3% of all
 * steps are on the slower side. */
static void weigh(struct payoff_trial *trial)
{
    const struct trial_side *without = &trial->sides[false], *with = &trial->sides[true];
    double steps = fmin(without->count, with->count);

    if (steps < MIN_STEPS)
        return;
    double gain = mean(without) - mean(with);
    double variance = variance_of_mean(without) + variance_of_mean(with);
    trial->is_over = gain * gain > clear_lead * clear_lead * variance || steps >= MAX_STEPS;
    trial->pays = gain > 0;
    trial->steps_since = 0;
    trial->verdict_steps = (unsigned)fmax(MIN_VERDICT_STEPS, 32 * steps);
}

/* Counts a step under a verdict, and begins a new trial if the verdict is out of date. */
static void age_verdict(struct payoff_trial *trial)
{
    if (++trial->steps_since <= SETTLING_STEPS)
        trial->pause_at_the_end = trial->pause;
    if (trial->steps_since == trial->verdict_steps ||
        fabs(trial->pause - trial->pause_at_the_end) > log(1.5)) {
        trial->is_over = false;
        memset(trial->sides, 0, sizeof trial->sides);
    }
}

/* Times count by their logarithms, so that one stall of the machine cannot decide a trial. */
void trial_count(struct payoff_trial *trial, bool looked_ahead, double pause_seconds,
                 double slowness)
{
    struct trial_side *side = &trial->sides[looked_ahead];

    trial->pause += (log(pause_seconds) - trial->pause) / 16;
    if (trial->is_over) {
        age_verdict(trial);
        return;
    }
    side->count++;
    side->sum += log(slowness);
    side->squares += log(slowness) * log(slowness);
    weigh(trial);
}
