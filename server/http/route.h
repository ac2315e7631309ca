/* route.h - finds the handler for a request, in the table that the service was given. */
#pragma once

#include "server/http/call.h"

enum {
    ROUTE_OPEN = 1,          /* needs no key, and takes any Host and query */
    ROUTE_TAKES_BODY = 2,    /* any other route's body is discarded */
    ROUTE_NEEDS_WEIGHTS = 4, /* gets 503 while loading or draining */
    ROUTE_RUNS_NO_EXPERTS = 8,
};

struct route {
    const char *method;  /* GET stands for HEAD too */
    const char *pattern; /* "{n}" is a loaded layer's index, "*" the rest; "[...]" is optional */
    unsigned flags;
    handler *handle;
    const char *parameters; /* the query parameters that it takes, with spaces between */
};

/* Sets call->route and call->layer from the path, and the request's operation to MOED_ROUTE or
 * MOED_FORWARD. Fails if there is no such route or layer, if the Host or the key is refused, or if
 * the method or the query does not suit the route. Of an open route, only the method is checked. */
MUST_CHECK enum status route_find(struct call *call, struct error *err);
