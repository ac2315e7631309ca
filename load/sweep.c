#include "load/sweep.h"

/* The rate of the next step, or 0 if there is none. */
static double next_rate(const struct sweep *sweep)
{
    const struct tally *last = &sweep->steps[sweep->step_count - 1];
    double rung = tally_requests_per_second(&sweep->steps[0]) / SWEEP_RUNGS;

    if (last->cut_short || last->failed || sweep->step_count == COUNT_OF(sweep->steps))
        return 0;
    if (sweep->step_count <= SWEEP_RUNGS)
        return rung * (double)sweep->step_count;
    if (sweep->best == &sweep->steps[SWEEP_RUNGS]) /* a higher rate could only be met for a while */
        return 0;
    return (sweep->best ? sweep->best->rate : 0) + rung / (1U << (sweep->step_count - SWEEP_RUNGS));
}

enum status sweep_run(struct traffic *traffic, void (*observe)(const struct tally *),
                      struct sweep *sweep, struct error *err)
{
    double rate = 0;

    *sweep = (struct sweep){0};
    do {
        struct tally *step = &sweep->steps[sweep->step_count++];
        TRY(run_load(traffic, rate, step, err));
        if (rate > 0 && !step->cut_short && tally_meets(step, traffic->target->options->p99_ms))
            sweep->best = step;
        if (observe)
            observe(step);
        rate = next_rate(sweep);
    } while (rate > 0);
    return OK;
}

void sweep_release(struct sweep *sweep)
{
    for (size_t i = 0; i < sweep->step_count; i++)
        tally_release(&sweep->steps[i]);
}
