/* check.h - refuses the spans that a layer cannot run, before any of them runs. */
#pragma once

#include "experts/api/handles.h"

/* Whether a span is MOED_FORWARD or MOED_ROUTE, and does not bring its own routing. */
static inline bool uses_router(const struct moed_span *span)
{
    return span->operation <= MOED_ROUTE && !span->routed;
}

/* Fails with ERR_USAGE if the layer is NULL, or its model has not been loaded. */
MUST_CHECK enum status check_layer(const struct moed_layer *layer, struct error *err);

/* Fails with ERR_USAGE unless each of the `pairs` expert numbers is from 0 to count - 1. */
MUST_CHECK enum status check_experts(const int32_t *experts, size_t pairs, unsigned count,
                                     struct error *err);

/* Checks a whole span against a layer: its operation and options and, unless it has no tokens, that
 * its buffers are there and that the router's inputs or the given experts are valid. */
MUST_CHECK enum status check_arguments(const struct moed_layer *handle,
                                       const struct moed_span *span, struct error *err);
