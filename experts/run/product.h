/* product.h - multiplies tokens by one matrix of each of their experts, and by nothing else. */
#pragma once

#include "experts/run/layer.h"

/* Runs a MOED_PROJECT span of any length, and sets its overflow. NULL experts choose expert 0. Like
 * layer_run, it allocates nothing and cannot fail. */
void product_run(const struct layer *layer, struct workspace *workspace, struct moed_span *span);
