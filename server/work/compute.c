/* The compute thread leads the engine's team, which it holds for as long as the daemon serves.
 *
 *     compute thread   | batch | settle, sleep . . . . . . . .  wake | batch
 *     its helpers      | batch | yield for up to 1 ms, sleep . . . . | batch
 *                                  |                             ^
 *                                  v                             |
 *     HTTP threads              send the replies . . . .  batcher_submit
 *
 * The compute thread sleeps at once, so that the kernel has an idle CPU on which to wake an HTTP
 * thread.
 */
#include "server/work/compute.h"

#include <assert.h>

#include "base/clock.h"

/* Runs a batch in the engine, and counts it in the stats. */
static void run_batch(void *context, const struct moed_layer_info *layer, struct moed_span *spans,
                      size_t count)
{
    struct compute *compute = context;
    double start = clock_now();
    struct error err;

    /* The requests have been validated, and the workspace is large enough for every layer. */
    UNUSED enum status status =
        moed_run(compute->workspace, layer->handle, spans, count, err.message);
    assert(status == OK || status == ERR_OVERFLOW);
    stats_count_batch(compute->stats, spans, count, clock_now() - start);
}

static void run_batches(void *context)
{
    struct compute *compute = context;

    while (!batcher_closed(compute->batcher)) {
        batcher_run(compute->batcher, run_batch, compute);
        batcher_settle(compute->batcher);
        batcher_await(compute->batcher, 0);
    }
}

void compute_until_closed(struct compute *compute)
{
    moed_hold_team(compute->workspace, run_batches, compute);
}
