/* target.h - the daemon under test: what it serves. */
#pragma once

#include "base/error.h"
#include "load/options.h"

struct target_layer {
    unsigned index, experts, top_k;
    char *forward_url;
};

struct target {
    const struct load_options *options;
    char *url; /* without a final slash */

    char *name;
    size_t d_model;
    struct target_layer *layers; /* those to be tested; at least one */
    size_t layer_count;
};

/* Asks the daemon about itself, and each layer's own daemon about that layer, so the URL may be a
 * proxy that shards by layer. Call target_release afterwards, whatever the result. */
MUST_CHECK enum status target_discover(const struct load_options *options, struct target *target,
                                       struct error *err);
void target_release(struct target *target);
