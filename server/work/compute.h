/* compute.h - the loop that runs the batcher's jobs on the OpenMP team. */
#pragma once

#include "server/work/batcher.h"
#include "server/work/stats.h"

struct compute {
    struct batcher *batcher;
    struct moed_workspace *workspace;
    struct stats *stats;
    unsigned threads; /* as many as the workspace was made for */
};

/* Runs batches until the batcher is closed. When it returns, every job that it began has been
 * ended. Call it on the thread that loaded the model: OpenMP gives each calling thread a team of
 * its own, and only that thread's team is bound to the CPUs. */
void compute_until_closed(struct compute *compute);
