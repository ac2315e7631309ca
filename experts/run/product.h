/* product.h - multiplies tokens by one matrix of each of their experts, and by nothing else. */
#pragma once

#include "experts/run/layer.h"

/* Runs a MOED_PROJECT span of any length, in as many OpenMP regions as the workspace needs. NULL
 * experts choose expert 0. Returns the first token whose result is not finite, or else the number
 * of tokens. Like layer_run, it allocates nothing and cannot fail. */
size_t product_run(const struct layer *layer, struct workspace *workspace,
                   const struct moed_span *span);
