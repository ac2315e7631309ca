#include "load/sweep.h"

#include "load/arrivals.h"
#include "load/streams.h"

enum { SWEEP_RUNGS = 8, SWEEP_HALVINGS = 3, STREAMS_PRECISION = 32 };

/* The number of streams in the next step, or 0 if there is none. */
static unsigned next_streams(const struct load_sweep *sweep, unsigned most)
{
    unsigned held = sweep->best ? sweep->best->streams : 0, missed = 0;
    const struct tally *last = &sweep->steps[sweep->step_count - 1];

    /* The daemon can take seconds to bring more streams into step, so a miss gets a second try. */
    if (last != sweep->best && (last == sweep->steps || last[-1].streams != last->streams))
        return last->streams;
    for (size_t i = 0; i < sweep->step_count; i++)
        if (sweep->steps[i].streams > held)
            missed = sweep->steps[i].streams; /* no miss has more streams than the last */
    if (!missed)
        return held == most ? 0 : (unsigned)min_size(most, max_size(1, 2 * (size_t)held));
    return missed - held > max_size(1, missed / STREAMS_PRECISION) ? (held + missed) / 2 : 0;
}

/* The rate of the next step, or 0 if there is none. The rates first climb in eighths of the
 * saturation rate, and then bisect the gap above the best rate so far, unless the top rung met the
 * target. */
static double next_rate(const struct load_sweep *sweep)
{
    double rung = tally_requests_per_second(&sweep->steps[0]) / SWEEP_RUNGS;

    if (sweep->step_count == 1 + SWEEP_RUNGS + SWEEP_HALVINGS)
        return 0;
    if (sweep->step_count <= SWEEP_RUNGS)
        return rung * (double)sweep->step_count;
    /* Above saturation the queue grows without end, so only a short step could meet the target. */
    if (sweep->best == &sweep->steps[SWEEP_RUNGS])
        return 0;
    return (sweep->best ? sweep->best->rate : 0) + rung / (1U << (sweep->step_count - SWEEP_RUNGS));
}

/* Fails, saying why, if a request of the step failed, all were refused, or the step was cut short.
 * If only some were refused, it asks the daemon whether every layer is still served. */
static enum status check_step(const struct tally *step, struct error *err)
{
    TRY(tally_judge(step, err));
    if (step->cut_short)
        return fail(err, ERR_SYSTEM, "it was interrupted");
    /* A 503 is no failure when it comes of overload. But a proxy also sends it for a dead shard. */
    return step->refused ? target_check_alive(step->target, err) : OK;
}

enum status sweep_run(struct traffic *traffic, void (*observe)(const struct tally *),
                      struct load_sweep *sweep, struct error *err)
{
    unsigned most = traffic->target->options->streams, streams = most ? 1 : 0;
    double rate = 0;

    *sweep = (struct load_sweep){0};
    do {
        struct tally *step = &sweep->steps[sweep->step_count++];
        TRY(most ? run_streams(traffic, streams, step, err)
                 : run_arrivals(traffic, rate, step, err));
        if (observe)
            observe(step);
        if (check_step(step, &sweep->reason) != OK) {
            sweep->abandoned = true;
            sweep->best = NULL;
            break;
        }
        if ((streams || rate > 0) && tally_meets_target(step))
            sweep->best = step;
        if (most)
            streams = next_streams(sweep, most);
        else
            rate = next_rate(sweep);
    } while (streams || rate > 0);
    return OK;
}

void sweep_release(struct load_sweep *sweep)
{
    for (size_t i = 0; i < sweep->step_count; i++)
        tally_release(&sweep->steps[i]);
}
