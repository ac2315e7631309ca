/* target.h - the daemon under test: what it serves. */
#pragma once

#include "base/error.h"
#include "load/options.h"

struct target_layer {
    unsigned index, experts, top_k;
    char forward_path[32];
};

struct target {
    const struct load_options *options;
    char *url; /* without a final slash */

    char *name;
    size_t d_model;
    struct target_layer *layers; /* the layers under test; at least one */
    size_t layer_count;
};

/* Fills in the target: asks /v1/model about the model, then /v1/layers/{n} about each layer under
 * test. Asking layer by layer lets the URL be a proxy, behind which each daemon knows only its own
 * layers. It waits up to --timeout for a daemon that is loading, and refuses a --tokens above the
 * daemon's limit. Call target_release afterwards, whatever the result. */
MUST_CHECK enum status target_discover(const struct load_options *options, struct target *target,
                                       struct error *err);
void target_release(struct target *target);

/* Fails, saying why, unless every layer under test is still served. */
MUST_CHECK enum status target_check_alive(const struct target *target, struct error *err);
