/* look_ahead.h - uses a stream's pause to read its next experts into the cache.
 *
 * One token takes as long as its experts take to come from memory. But a token changes little from
 * layer to layer, so the next layer's router, given this layer's input, names most of the experts
 * that it will choose. The team reads those while the client computes attention:
 *
 *     without   |  layer n  |  idle . . . . . . . . . . .  |  layer n + 1  |
 *     with      |  layer n  | guess | warm the cache | . . | n + 1 |
 *
 * No result changes. A layer whose guesses are mostly wrong is not warmed, and trial.h decides
 * whether the rest is worth doing. Only the compute thread calls these functions.
 */
#pragma once

#include "server/work/batcher.h"
#include "server/work/stats.h"

struct look_ahead;

/* cache_bytes is the team's last-level cache, or 0 if that is not known. Returns NULL if memory
 * runs out. */
struct look_ahead *look_ahead_create(const struct moed_model_info *model, size_t cache_bytes,
                                     struct moed_workspace *workspace, struct stats *stats);
void look_ahead_destroy(struct look_ahead *ahead);

/* Call these just before and just after every batch. The first copies the tokens of a small one,
 * which its outputs may overwrite. The second scores the guess that was made for its layer. */
void look_ahead_before(struct look_ahead *ahead, const struct layer_batch *batch, double now);
void look_ahead_after(struct look_ahead *ahead, const struct layer_batch *batch, double now);

/* Call this when there is nothing to run. If the last batch was a small one that ended its layer,
 * it may warm the next layer's experts, until they are read or stop returns true. */
void look_ahead_use_pause(struct look_ahead *ahead, moed_stop *stop, void *context);
