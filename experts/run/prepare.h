/* prepare.h - a batch's first phase: routes its tokens, and encodes them for the kernels. */
#pragma once

#include "experts/run/batch.h"

/* An estimate of the phase's cost, in the unit of schedule.h. */
size_t prepare_cost(const struct batch *batch);

/* Fills the workspace's inputs and pairs, and the experts and weights of spans that use the router.
 * Call it inside a job of the team. */
void prepare_tokens(struct batch *batch);
