/* The compute thread leads the engine's team, which it holds for as long as the daemon serves.
 *
 *     compute thread   | batch | settle | look ahead | sleep . . . . . .  wake | batch
 *     its helpers      | batch |        | look ahead | yield for 1 ms, sleep . | batch
 *                                  |                                       ^
 *                                  v                                       |
 *     HTTP threads              send the replies . . . . . . . . .  batcher_submit
 *
 * The compute thread sleeps at once, so that the kernel has an idle CPU on which to wake an HTTP
 * thread. The thread that wakes it starts to wake the helpers too, so that they need not wait until
 * it is running.
 */
#include "server/work/compute.h"

#include <assert.h>

#include "base/clock.h"

static void run_batch(void *context, const struct layer_batch *batch)
{
    struct compute *compute = context;
    struct error err;

    if (compute->look_ahead)
        look_ahead_before(compute->look_ahead, batch, clock_now());

    /* The requests have been validated, and the workspace is large enough for every layer. */
    UNUSED enum status status =
        moed_run(compute->workspace, batch->layer->handle, batch->spans, batch->count, err.message);
    assert(status == OK || status == ERR_OVERFLOW);
}

static void count_batch(void *context, const struct layer_batch *batch)
{
    struct compute *compute = context;

    stats_count_batch(compute->stats, batch->spans, batch->count, batch->seconds);
    if (compute->look_ahead)
        look_ahead_after(compute->look_ahead, batch, clock_now());
}

/* Runs batches for as long as the batcher has one that may run. This is also the interlude. */
static void run_ready_batches(void *context)
{
    struct compute *compute = context;
    const struct batch_runner runner = {run_batch, count_batch, compute};

    while (batcher_run(compute->batcher, &runner))
        continue;
}

static bool has_news(void *batcher)
{
    return batcher_has_news(batcher);
}

static void serve_batches(void *context)
{
    struct compute *compute = context;

    while (!batcher_closed(compute->batcher)) {
        run_ready_batches(compute);
        if (compute->look_ahead && batcher_queued(compute->batcher) == 0)
            look_ahead_use_pause(compute->look_ahead, has_news, compute->batcher);
        batcher_await(compute->batcher);
    }
}

static void wake_team(void *workspace)
{
    moed_wake_team(workspace);
}

enum status compute_prepare(struct compute *compute, struct error *err)
{
    batcher_on_wake(compute->batcher, wake_team, compute->workspace);
    return moed_workspace_set_interlude(compute->workspace, run_ready_batches, compute,
                                        err->message);
}

void compute_until_closed(struct compute *compute)
{
    moed_hold_team(compute->workspace, serve_batches, compute);
}
