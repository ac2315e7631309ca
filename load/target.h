/* target.h - the daemon under test: what it serves. */
#pragma once

#include "base/error.h"
#include "load/options.h"

/* What a layer's router reads besides the tokens. */
enum router_input { ROUTER_NEEDS_NOTHING, ROUTER_NEEDS_IDS, ROUTER_NEEDS_TOKENS };

struct target_layer {
    unsigned index, experts, top_k;
    size_t position;                /* among all the model's layers, from 0 */
    enum router_input router_input; /* ROUTER_NEEDS_NOTHING with --skew */
    char path[32];                  /* of --call */
};

struct target {
    const struct load_options *options;
    char *url; /* without a final slash */

    char *name;
    size_t d_model, max_request_tokens;
    size_t vocab_size;           /* 0 unless a layer under test routes by token ids */
    size_t model_layers;         /* how many layers the checkpoint offers */
    struct target_layer *layers; /* the layers under test; at least one */
    size_t layer_count;
};

/* Fills in the target: asks /v1/model about the model, then /v1/layers/{n} about each layer under
 * test. Asking layer by layer lets the URL be a proxy, behind which each daemon knows only its own
 * layers. It waits up to --timeout for a daemon that is loading, and refuses requests above the
 * daemon's limit. Call target_release afterwards, whatever the result. */
MUST_CHECK enum status target_discover(const struct load_options *options, struct target *target,
                                       struct error *err);
void target_release(struct target *target);

/* Fails, saying why, unless every layer under test is still served. */
MUST_CHECK enum status target_check_alive(const struct target *target, struct error *err);

/* How many batches the daemon has run, and how many requests they held in all. */
struct batch_counts {
    double batches, requests;
};

/* Reads the counts from /v1/stats. They are NaN if it does not give them within two seconds. */
struct batch_counts target_batch_counts(const struct target *target);
