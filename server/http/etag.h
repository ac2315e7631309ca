/* etag.h - a layer's entity tag, by which a client makes sure that it is still talking to the model
 * that it began with. The headers are those of RFC 9110, sections 8.8.3 and 13.1.1. */
#pragma once

#include "server/http/call.h"

struct etag {
    char text[80]; /* as in a header: hex digits within double quotes */
};

/* The layer's tag, as it stands in a header. The layer must be loaded. */
struct etag etag_of(const struct moed_layer_info *layer);

/* Fails if the request has an If-Match header, and call->layer does not satisfy it. */
MUST_CHECK enum status etag_check_if_match(const struct call *call, struct error *err);
