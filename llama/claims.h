/* claims.h - which nodes of a graph the plugin asks ggml's scheduler for, and who computes them. */
#pragma once

#include "ggml.h"

/* Whether to ask for a node. The plugin wants its weights' products, the rest of their blocks, and,
 * unless there is a GPU, small nodes. It must also accept views, and every node that reads a tensor
 * in its buffer, but of a tensor that it has taken, it accepts only views and products. */
bool claims_node(const struct ggml_tensor *node);

/* Whether a claimed node is a product for moed's kernels. ggml's own code computes the others,
 * unless they turn out to be within a block. */
bool is_for_moed(const struct ggml_tensor *node);

/* Whether one thread computes a node sooner than a team, which must start and then wait for all its
 * members. Most of the nodes between two products are that small while tokens are generated. It is
 * true only for cheap operations, such as ADD, norms and ROPE, on at most 8,192 values. */
bool is_small(const struct ggml_tensor *node);
