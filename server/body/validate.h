/* validate.h - checks a request's keys, types, shapes and size, whatever its body's format. The
 * values in its arrays are checked later, as prepare.c converts them. */
#pragma once

#include <math.h>

#include "server/body/request.h"

/* Fails if the request needs a router or an activation that moed does not know for its layer. */
MUST_CHECK enum status request_check_operation(const struct request *request, struct error *err);

/* Call this before allocating an input of that many values. It fails with ERR_TOO_LARGE if no
 * request may have so many. For tokens and router_tokens, it also fails with ERR_BUSY if the queue
 * has no room for them now. */
MUST_CHECK enum status request_check_size(const struct request *request,
                                          const struct array_view *input, size_t values,
                                          struct error *err);

/* Checks the decoded inputs against each other, the layer and the limits. Sets the span's tokens,
 * top_k and routed. Too much work is ERR_TOO_LARGE, and a full queue is ERR_BUSY. */
MUST_CHECK enum status request_validate(struct request *request, struct error *err);

/* Whether value is a whole number from least to most, inclusive. */
static inline bool is_whole(double value, double least, double most)
{
    return value >= least && value <= most && value == floor(value);
}
