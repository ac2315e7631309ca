/* runner.h - computes the nodes that ggml's scheduler hands to the plugin.
 *
 * A whole block is one call of the engine or the daemon. Where the pattern breaks, each product is
 * a call, and the nodes between the products go to a CPU backend of the runner's own.
 */
#pragma once

#include "base/error.h"
#include "ggml.h"

/* Serves one thread at a time. */
struct runner;

/* Makes a runner, with a CPU backend, a workspace and, given MOED_URL, a connection. Fails if the
 * daemon answers, and refuses the key or lacks the weights. *runner is NULL after a failure. */
MUST_CHECK enum status runner_create(struct runner **runner, struct error *err);

/* Frees the runner, and logs how much it ran, at ggml's debug level. NULL is ignored. */
void runner_destroy(struct runner *runner);

/* Sets the number of threads for later graphs. */
void runner_set_threads(struct runner *runner, int threads);

/* Computes a graph's nodes in order, until one fails: blocks and products with moed, and the rest
 * with ggml's CPU backend. */
MUST_CHECK enum status runner_compute(struct runner *runner, struct ggml_cgraph *graph,
                                      struct error *err);
