/* function_names.h - the names that configs give to activation and scoring functions. */
#pragma once

#include "experts/moed.h"
#include "router/router.h"

/* A GGUF's expert_gating_func. */
enum gating {
    GATING_UNSTATED,
    GATING_SOFTMAX,
    GATING_SIGMOID,
    GATING_SOFTMAX_OF_CHOSEN, /* over the chosen experts alone */
    GATING_SQRT_SOFTPLUS,
};

/* Sets the function and its beta from transformers' name for it, such as "silu". Returns false, and
 * changes nothing, if the name is unknown. */
bool activation_by_name(const char *name, struct moed_activation *activation);

/* Sets the router's scoring function from a name such as "sigmoid". Returns false, and changes
 * nothing, if the name is unknown. */
bool score_by_name(const char *name, enum score *score);
