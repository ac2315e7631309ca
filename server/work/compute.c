/* The team alternates between two parallel regions. Thread 0 is the caller, which the other files
 * call the compute thread.
 *
 *                   | batcher_run |  the waiting region                   | batcher_run
 *     thread 0      |   batch     |  settle, sleep . . . . . . . .  wake  |   batch
 *     threads 1..N  |   batch     |  yield for 1 ms, sleep . . . .  wake  |   batch
 *                                       |                            ^
 *                                       v                            |
 *     HTTP threads                   send the replies . . . .  batcher_submit
 *
 * Why wait inside a region? Between two regions, OpenMP's threads spin for milliseconds and give
 * way to nobody. That is just when the HTTP threads need a CPU to send the replies, and when a
 * client on this machine needs every CPU for its attention. Inside a region, we choose how they
 * wait.
 *
 * Why settle inside it? Settling hands the finished jobs back, which wakes the HTTP threads. Done
 * before the region, it would wake them while all the other threads of the team were still
 * spinning.
 *
 * Why do the threads wait differently? Thread 0 sleeps at once, so that the kernel has an idle CPU
 * on which to wake an HTTP thread. The others only yield at first, because a client's next layer
 * comes soon, and waking a whole team would delay it.
 *
 * No wake-up can be lost. batcher_await waits for a state, "a job is queued or the batcher is
 * closed", and only batcher_run takes that state back. The barrier that ends the region keeps
 * batcher_run from starting until every thread has seen the state.
 */
#include "server/work/compute.h"

#include <assert.h>
#include <omp.h>

#include "base/clock.h"

static const double yield_seconds = 0.001;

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

/* Hands back the last batch's jobs, and then keeps the team waiting until there is more work.
 *
 * If work is queued already, there is nothing to wait for, and thread 0 runs the region alone. That
 * work may be the rest of a long job, which batcher_settle puts back into the queue. */
static void settle_and_wait(struct batcher *batcher, unsigned threads)
{
#pragma omp parallel num_threads(threads) if (batcher_queued(batcher) == 0)
    {
        bool is_compute_thread = omp_get_thread_num() == 0;

        if (is_compute_thread)
            batcher_settle(batcher);
        batcher_await(batcher, is_compute_thread ? 0 : yield_seconds);
    }
}

void compute_until_closed(struct compute *compute)
{
    while (!batcher_closed(compute->batcher)) {
        batcher_run(compute->batcher, run_batch, compute);
        settle_and_wait(compute->batcher, compute->threads);
    }
}
