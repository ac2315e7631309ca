/* timing.h - times a model's layers on random tokens, beside the hardware's limits. */
#pragma once

#include "experts/load/model.h"
#include "experts/timing/hardware.h"

struct timing_setup {
    const struct model *model;
    struct workspace *workspace;
    const struct bandwidth_probe *probe;
    double seconds;    /* to spend on one batch size; at least 3 batches run anyway */
    bool same_experts; /* a batch repeats one token, so all choose the same experts */
};

/* The time of one batch through one layer, and two lower bounds on it. Each is a median of runs. */
struct timing {
    double seconds;
    double memory_seconds;     /* to read once the weights that the batch touches */
    double arithmetic_seconds; /* to do its experts' multiplications at the CPU's peak */
    double bytes_per_second, operations_per_second; /* the rates behind those two bounds */
};

/* Times batches of this many tokens, which must be within the workspace's limit. Each batch goes
 * through one layer, and the layers take turns.
 *
 * An experts-only model has no router and no activation, so its experts are timed with SiLU and
 * with uniformly random routing. */
MUST_CHECK enum status time_batches(const struct timing_setup *setup, size_t tokens,
                                    struct timing *timing, struct error *err);
