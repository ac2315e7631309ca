/* service.h - what all calls share. Handlers may use it from any thread. */
#pragma once

#include <stdatomic.h>

#include "base/workers.h"
#include "server/http/access.h"
#include "server/work/batcher.h"
#include "server/work/budget.h"
#include "server/work/limits.h"
#include "server/work/stats.h"

struct service {
    const struct options *options;
    const struct route *routes;
    struct moed_model *engine;
    const struct moed_model_info *model; /* its ETags and fingerprints come with the weights */
    const char *name;                    /* --name, or else the model's own */
    char *description;                   /* the reply to /v1/model, once the weights are loaded */
    struct limits limits;
    struct access access;

    struct budget *budget;
    struct batcher *batcher;
    struct workers *workers;
    struct stats *stats;

    atomic_size_t loaded_bytes;
    atomic_bool loaded, draining;
    atomic_size_t open_calls;   /* from a call's headers to the end of its reply */
    atomic_size_t active_calls; /* the open calls that have gone on to compute */
};

/* Fails with ERR_BUSY while the weights are loading, or once a drain has begun. */
MUST_CHECK enum status service_check_ready(const struct service *service, struct error *err);

/* Finds the loaded layer whose number is at digits, up to a slash or the end. If there is none, it
 * fails with ERR_NOT_FOUND, and a message that lists the loaded layers. */
MUST_CHECK enum status service_find_layer(const struct service *service, const char *digits,
                                          const struct moed_layer_info **layer, struct error *err);
