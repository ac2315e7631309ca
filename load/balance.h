/* balance.h - the tokens that each expert of a layer got, and how even that load is. */
#pragma once

#include <stdint.h>

#include "load/target.h"

/* With a capacity factor f, an expert accepts f times an even share of the tokens, rounded up, and
 * drops the rest. moed drops nothing; the report says what a system with such a cap would lose. */
enum { CAPACITY_FACTORS = 3 };
extern const double capacity_factors[CAPACITY_FACTORS];

struct expert_load {
    const struct target_layer *layer;
    uint64_t *expert_tokens;                        /* [experts]; the owner frees it */
    uint64_t dropped_in_requests[CAPACITY_FACTORS]; /* if each request were one batch */
};

MUST_CHECK enum status expert_load_start(struct expert_load *load, const struct target_layer *layer,
                                         struct error *err);

/* Counts one request, whose tokens went to experts[tokens][top_k]. */
void expert_load_add(struct expert_load *load, const int32_t *experts, size_t tokens);

/* The expert with the most tokens; of several, the first. */
unsigned hottest_expert(const uint64_t *expert_tokens, unsigned experts);

/* How evenly one layer's tokens fell on its experts. An assignment is one token sent to one expert.
 * If the layer had no assignments, the ratios are NaN. */
struct balance {
    uint64_t assignments;
    unsigned hottest; /* the expert with the most tokens */
    unsigned idle;    /* how many experts had none */
    double imbalance; /* the hottest expert's tokens over the mean */
    double entropy_bits;
    double skew; /* the exponent of the Zipf law that fits best */

    /* For each capacity factor, the share of the assignments that would be dropped. */
    double dropped_in_run[CAPACITY_FACTORS];      /* if the whole run were one batch */
    double dropped_in_requests[CAPACITY_FACTORS]; /* if each request were one batch */
};

struct balance balance_of(const struct expert_load *load);
