/* timing.h - times a model's layers on fresh tokens, beside what the hardware allows. */
#pragma once

#include "experts/load/model.h"
#include "experts/timing/hardware.h"

struct timing_setup {
    const struct model *model;
    struct workspace *workspace;
    const struct bandwidth_probe *probe;
    double seconds;    /* to spend on a batch size, past a minimum of runs */
    bool same_experts; /* a batch repeats one token */
};

/* Medians, for one batch through one layer. */
struct timing {
    double seconds;
    double memory_seconds;     /* to read once the weights that the batch touches */
    double arithmetic_seconds; /* to do its experts' multiplications at the CPU's peak */
    double bytes_per_second, operations_per_second; /* those limits, measured between the runs */
};

/* tokens is within the workspace's limit. Runs go through the layers in turn.
 *
 * An experts-only model has no router and no activation, so its experts are timed with SiLU and
 * with uniformly random routing. */
MUST_CHECK enum status time_batches(const struct timing_setup *setup, size_t tokens,
                                    struct timing *timing, struct error *err);
