/* states.h - the hidden states that requests take their tokens from: a file's, or random ones. */
#pragma once

#include <stdint.h>

#include "load/target.h"

/* What one layer under test gets for each token. */
struct layer_states {
    const float *tokens;        /* [token_count][d_model] */
    const float *router_tokens; /* the same shape; may be NULL unless the layer needs them */

    /* The daemon's own routing of those tokens, [token_count][top_k]. NULL unless routes_fetch
     * has asked for it. */
    int32_t *experts;
    float *weights;
};

/* Row t of every layer belongs to the same token. */
struct hidden_states {
    size_t token_count;
    struct layer_states *layers; /* one for each of target->layers */
    size_t layer_count;
    int32_t *token_ids;  /* [token_count]; may be NULL unless a layer needs them */
    bool same_in_layers; /* whether a file gave one set of states to all the layers */

    float *values, *router_values; /* the memory that the layers point into */
};

/* Allocates states->layers, all NULL. Call states_release afterwards, whatever the result. */
MUST_CHECK enum status states_start(struct hidden_states *states, const struct target *target,
                                    struct error *err);
void states_release(struct hidden_states *states);

/* Fills started states with token_count tokens of seeded normal values, and random token ids. A
 * token's state in one layer is unrelated to its state in the next. */
MUST_CHECK enum status states_draw(struct hidden_states *states, const struct target *target,
                                   size_t token_count, uint64_t seed, struct error *err);

/* The id in the vocabulary of a seed's nth random token; 0 if no layer routes by ids. */
int32_t random_token_id(const struct target *target, uint64_t seed, size_t nth);
