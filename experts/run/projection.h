/* projection.h - one thread's share of a batch: some panels of a projection, for some tokens. */
#pragma once

#include "experts/run/workspace.h"

/* What a thread needs to do a task. */
struct worker {
    const struct layer *layer;
    const struct workspace *ws;
    struct scratch *scratch;
    const struct moed_activation *activation; /* NULL, or what replaces the routed experts' own */
    struct seat seat;
    bool pauses; /* for the team's interlude, between panels */
};

/* Multiplies count of the batch's tokens, from first on, by the task's panels of a router's matrix,
 * and applies its scale and bias. In a layer with a router_norm, the inputs are the normalized
 * router_x. logits is the whole batch's [token][rows, padded to whole panels]. */
void project_logits(const struct worker *worker, const struct projection *projection, size_t first,
                    size_t count, struct task task, float *logits);

/* Runs the task's panels of gate and up, and the activation, for the bundle task.item. The hidden
 * values are stored in the workspace, encoded for down. If the layer's routing weights scale its
 * experts' inputs, they are applied here. `then` is the thread's likely next task, whose
 * weights are prefetched if it has panels. */
void project_up(const struct worker *worker, struct task task, struct task then);

/* Runs the task's panels of down, with its scale and bias but no routing weight, for the bundle
 * task.item, into [panel][token][PANEL_ROWS]. `then` is as for project_up. */
void project_down(const struct worker *worker, struct task task, struct task then,
                  float *expert_outputs);
