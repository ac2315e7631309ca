#include "server/work/trial.h"

#include <math.h>
#include <string.h>

enum {
    MIN_RUN_STEPS = 8,
    MIN_STEPS = 32, /* that a trial takes with looking ahead, and as many again without */
    MAX_STEPS = 256,
    MIN_VERDICT_STEPS = 2048,

    /* Following a verdict may itself change the clients' pauses. So the mean pause against which
     * later ones are compared is taken only this many steps after the trial. */
    SETTLING_STEPS = 32,
};

/* A side is clearly faster if it leads by this many standard errors. */
static const double clear_lead = 3;

/* Looking ahead costs power, so it must gain at least this share of the time. */
static const double min_gain = 0.02;

/* The sides take turns in runs of steps, because looking ahead in one step can slow the next few:
 * the kernel makes up to a client for the CPU time that it lost. The runs' lengths are random, so
 * that no layer always falls to the same side. */
bool trial_choose(struct payoff_trial *trial)
{
    if (trial->is_over)
        return trial->pays;
    if (trial->run_left == 0) {
        trial->looks_ahead = !trial->looks_ahead;
        trial->run_left = (unsigned)(MIN_RUN_STEPS * (1 + random_uniform(&trial->random)));
    }
    trial->run_left--;
    return trial->looks_ahead;
}

static double mean(const struct trial_side *side)
{
    return side->sum / side->count;
}

static double variance_of_mean(const struct trial_side *side)
{
    return (side->squares / side->count - mean(side) * mean(side)) / (side->count - 1);
}

/* Ends the trial if it has seen enough. A verdict in favour stands long enough that trials take
 * only about 3% of the steps from it. One against is soon checked, since the share of the cache
 * that a virtual machine gets changes from second to second. */
static void weigh(struct payoff_trial *trial)
{
    const struct trial_side *without = &trial->sides[false], *with = &trial->sides[true];
    double steps = fmin(without->count, with->count);

    if (steps < MIN_STEPS)
        return;
    double gain = mean(without) - mean(with);
    double variance = variance_of_mean(without) + variance_of_mean(with);
    trial->is_over = gain * gain > clear_lead * clear_lead * variance || steps >= MAX_STEPS;
    trial->pays = gain > min_gain;
    trial->steps_since = 0;
    trial->verdict_steps = (unsigned)fmax(MIN_VERDICT_STEPS, trial->pays ? 32 * steps : 0);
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
