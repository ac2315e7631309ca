/* limits.h - divides the memory that the weights leave among buffers and connections, and refuses a
 * model that leaves too little. */
#pragma once

#include "base/resources.h"
#include "config/options.h"

/* The memory for one connection's headers and socket buffer. It is outside the budget. */
enum { CONNECTION_BYTES = 64 << 10 };

struct limits {
    size_t buffer_bytes; /* the size of the budget of budget.h */
    size_t body_bytes;
    /* The most tokens in a request; an idle budget can hold them in any format. */
    size_t request_tokens;
    size_t connections;
    size_t batch_tokens;
};

/* The engine's scenario for serving layer_count of the model's layers under these options. Without
 * --max-batch-tokens, it chooses a batch size to suit those layers. */
struct moed_scenario scenario_for(const struct options *options, const struct moed_model *model,
                                  size_t first_layer, size_t layer_count);

/* The least memory in which a daemon can serve: the engine's, the program's own, and that of the
 * smallest buffers and fewest connections that the options allow. */
size_t memory_needed(const struct options *options, struct moed_memory engine);

/* The most tokens * top_k in a request whose reply has each expert's output, and not their sum. */
size_t limits_unmerged_pairs(const struct limits *limits, const struct moed_layer_info *layer);

/* Sets the limits from the options and from the memory that the model leaves. If the model does not
 * fit, it fails with a message that names the options with which it would. */
MUST_CHECK enum status limits_choose(const struct options *options, const struct moed_model *model,
                                     struct memory_limit memory, struct limits *limits,
                                     struct error *err);

/* The most tokens in a request to this layer whose reply also holds the router's logits. */
size_t limits_tokens_with_logits(const struct limits *limits, const struct moed_layer_info *layer);
