/* projection.h - one thread's share of a batch: some panels of a projection, for some tokens. */
#pragma once

#include "experts/run/workspace.h"

/* What a thread needs to do a task. */
struct worker {
    const struct layer *layer;
    const struct workspace *ws;
    struct scratch *scratch;
    const struct moed_activation *activation; /* NULL, or what replaces the routed experts' own */
};

/* Sets the task's columns of logits, [token][rows, padded], for count tokens from first on. */
void project_logits(const struct worker *worker, const struct projection *projection, size_t first,
                    size_t count, struct task task, float *logits);

/* Runs gate and up for the bundle task.item, and stores the hidden values as down takes them. */
void project_up(const struct worker *worker, struct task task);

/* Runs down for the bundle task.item, into [panel][token][PANEL_ROWS]. If then is not NULL, the
 * thread will do the same panels for that bundle, the following one, next. */
void project_down(const struct worker *worker, struct task task, const struct bundle *then,
                  float *parts);
