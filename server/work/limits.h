/* limits.h - shares out the memory that the weights leave, and refuses a model that leaves none. */
#pragma once

#include "base/resources.h"
#include "config/options.h"

/* For a connection's headers and its socket buffer. It is outside the budget. */
enum { CONNECTION_BYTES = 64 << 10 };

struct limits {
    size_t buffer_bytes; /* the budget */
    size_t body_bytes;
    size_t request_tokens; /* so few that an unused budget holds them in any format */
    size_t connections;
    size_t batch_tokens;
};

/* The model as the options would serve it, with these of its layers. */
struct moed_scenario scenario_for(const struct options *options, const struct moed_model *model,
                                  size_t first_layer, size_t layer_count);

/* The least memory in which a daemon can serve, if the engine takes this much. */
size_t memory_needed(const struct options *options, struct moed_memory engine);

/* The most tokens * top_k in a request whose reply has each expert's output, and not their sum. */
size_t limits_unmerged_pairs(const struct limits *limits, const struct moed_layer_info *layer);

/* If the model cannot fit, the message names the options with which it would. */
MUST_CHECK enum status limits_choose(const struct options *options, const struct moed_model *model,
                                     struct memory_limit memory, struct limits *limits,
                                     struct error *err);
