/* compute.h - the loop that runs the batcher's jobs on the engine's team of threads. */
#pragma once

#include "server/work/batcher.h"
#include "server/work/look_ahead.h"
#include "server/work/stats.h"

struct compute {
    struct batcher *batcher;
    struct moed_workspace *workspace;
    struct stats *stats;
    struct look_ahead *look_ahead; /* may be NULL */
};

/* Has the workspace's long batches make way for the batcher's short ones, and new jobs wake
 * its team. The struct must stay where it is for as long as the workspace is used, and the
 * workspace must outlive every call of batcher_submit. */
MUST_CHECK enum status compute_prepare(struct compute *compute, struct error *err);

/* Runs batches until the batcher is closed. When it returns, every job that it began has been
 * ended. Call it on the thread that loaded the model: OpenMP gives each calling thread a team of
 * its own, and only that thread's team is bound to the CPUs. */
void compute_until_closed(struct compute *compute);
