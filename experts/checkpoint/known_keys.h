/* known_keys.h - the guard against a routing or activation key that a family's row does not read.
 *
 * Models borrow each other's code, so a key such as swiglu_limit turns up in families that never
 * had it. Ignoring it would give wrong results without a word. Published configs also restate what
 * their family always does, as in "scoring_func": "sigmoid", and those must load. So each key that
 * any family is known to use is compared with the finished model config.
 *
 * Keys for widths, expert counts and bias tensors need no guard: the tensors must match those.
 */
#pragma once

#include "experts/checkpoint/model_config.h"

/* Refuses, by name, the first known key that says something else than b does. overridden is NULL,
 * or the keys to pass over. */
void refuse_unapplied_keys(struct reader *r, const struct model_config *config,
                           const char *overridden);
