/* known_keys.h - the guard against a routing or activation key that a family's row does not read.
 *
 * Models borrow each other's code, so a key such as swiglu_limit turns up in families that never
 * had it. Ignoring it would silently give wrong results. But published configs also restate what
 * their family always does, as in "scoring_func": "sigmoid", and those configs must load. So each
 * key that any family is known to use is compared with the finished model config.
 *
 * Keys for widths, expert counts and biases need no guard, because the tensors must match them.
 */
#pragma once

#include "experts/checkpoint/model_config.h"

/* Refuses, by name, the first known key whose value contradicts config: in r's object, or in an
 * entry of its per_layer_config or block_configs. overridden is NULL, or the keys to skip,
 * separated by spaces. */
void refuse_unapplied_keys(struct reader *r, const struct model_config *config,
                           const char *overridden);
